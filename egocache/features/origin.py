"""Going back from a cache to the recordings that it was made from."""

from dataclasses import replace
from functools import partial

from egocache.datasets import BOX_KINDS, Inputs, read_dataset
from egocache.errors import EgocacheError
from egocache.features.detected import detected_by, with_known_tracks
from egocache.recordings import Dataset, Recording
from egocache.settings import DETECT
from egocache.store.folders import open_folder
from egocache.store.metadata import differences, read_record
from egocache.store.reader import Cache
from egocache.store.sources import boxes_id, describe_recording


def find_origin(inputs: Inputs, cache: Cache) -> tuple[Inputs, Dataset]:
    """The inputs with the cache's channel and kind of box, and their recordings. Detected tracks are the cache's."""
    read = partial(read_dataset, labels_only=not cache.streams)
    own = {key: value for stream in cache.streams.values() for key, value in stream.settings.items()}
    # Only the streams that depend on a choice name it. Otherwise it shows in the recordings.
    channels = {recording.channel for recording in cache.recordings.values()}
    channel = own.get("channel", channels.pop() if len(channels) == 1 else inputs.channel)
    if own.get("boxes", detected_by(cache.recordings.values()) and DETECT) == DETECT:
        inputs = replace(inputs, channel=channel, boxes=DETECT, _tracks_in=cache.path)
        return inputs, with_known_tracks(read(inputs), inputs)
    inputs = replace(inputs, boxes=None if inputs.boxes == DETECT else inputs.boxes, face_model=None)
    kind = own.get("boxes") or inputs.boxes
    tried = []
    for each in [kind] if kind else BOX_KINDS.get(inputs.dataset, [None]):
        tried.append((guess := replace(inputs, channel=channel, boxes=each), dataset := read(guess)))
        known = (recording for recording in dataset.recordings if recording.id in cache.recordings)
        if all(boxes_id(recording) == cache.recordings[recording.id].boxes_id for recording in known):
            return guess, dataset
    return tried[0]


def require_same_media(cache: Cache, recording: Recording) -> None:
    """Refuse other media than the cache's."""
    record = read_record(open_folder(cache.path), recording.id, cache.streams) or {}
    now = describe_recording(recording, record.get("sources", []))
    used = {key for stream in cache.streams.values() for key in stream.settings}
    fields = ["media_id", *["channel"] * ("channel" in used), *["boxes_id"] * ("boxes" in used)]
    if differing := differences(record, now, fields):
        raise EgocacheError(f"{cache.path}: {recording.id} was made from other {differing} than these")

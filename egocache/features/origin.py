"""Going back from a cache to the recordings that it was made from."""

from dataclasses import replace
from functools import partial

from egocache.channels import count_channels, from_stored, in_stored_order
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
    stored = {key: value for stream in cache.streams.values() for key, value in stream.settings.items()}
    # Only the streams that depend on a choice name it. Otherwise it shows in the recordings.
    channels = {recording.channel for recording in cache.recordings.values()}
    count = max(map(count_channels, channels), default=1)
    shown_channel = channels.pop() if len(channels) == 1 else inputs.channel or in_stored_order(count)
    channel = from_stored(stored.get("channel", shown_channel))
    is_detected = stored["boxes"] == DETECT if "boxes" in stored else detected_by(cache.recordings.values())
    if is_detected:
        inputs = replace(inputs, channel=channel, boxes=DETECT, _tracks_in=cache.path)
        return inputs, with_known_tracks(read(inputs), inputs)
    inputs = replace(inputs, boxes=None if inputs.boxes == DETECT else inputs.boxes, face_model=None)
    kind = stored.get("boxes") or inputs.boxes
    tried = []
    for boxes in [kind] if kind else BOX_KINDS.get(inputs.dataset, [None]):
        guess = replace(inputs, channel=channel, boxes=boxes)
        dataset = read(guess)
        tried.append((guess, dataset))
        known = (recording for recording in dataset.recordings if recording.id in cache.recordings)
        if all(boxes_id(recording) == cache.recordings[recording.id].boxes_id for recording in known):
            return guess, dataset
    return tried[0]


def require_same_media(cache: Cache, recording: Recording) -> None:
    """Refuse other media than the cache's."""
    record = read_record(open_folder(cache.path), recording.id, cache.streams) or {}
    now = describe_recording(recording, record.get("sources", []))
    used = {key for stream in cache.streams.values() for key in stream.settings}
    fields = ["media_id"]
    if "channel" in used:
        fields.append("channel")
    if "boxes" in used:
        fields.append("boxes_id")
    differing = differences(record, now, fields)
    if differing:
        raise EgocacheError(f"{cache.path}: {recording.id} was made from other {differing} than these")

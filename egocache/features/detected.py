"""The tracks of `--boxes detect`. Finding them is slow, so those that a cache or the user's memory holds are reused."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tqdm import tqdm

from egocache.datasets import Inputs
from egocache.datasets.people import number_tracks, with_tracks
from egocache.errors import EgocacheError, log
from egocache.files import remembered
from egocache.recordings import BOX_FIELDS, Annotations, Box, Dataset, MediaError, Recording
from egocache.settings import DETECT, Execution
from egocache.store import metadata
from egocache.store.folders import DamageError, open_folder
from egocache.store.format import CACHE_FILE
from egocache.store.reader import CachedRecording, open_cache
from egocache.store.sources import describe_recording, glance_at, hash_media
from egocache.terminal.progress import progress_bar
from egocache.terminal.wording import counted, some_of

MARK = f" (--boxes {DETECT})"  # tells these tracks from a box file of the same tracker, which a user may have edited
MEMORY = "tracks"


def detected_by(recordings: Iterable[CachedRecording]) -> str | None:
    """What found these recordings' tracks, if they come from `--boxes detect`."""
    for recording in recordings:
        if recording.boxes_by and recording.boxes_by.endswith(MARK):
            return recording.boxes_by
    return None


def with_known_tracks(dataset: Dataset, inputs: Inputs, roots: Iterable[Path] = ()) -> Dataset:
    """Add the tracks that were found before. Nothing is detected, so other recordings await theirs."""
    if inputs.boxes != DETECT:
        return dataset
    from egocache.faces.offline import MADE_BY

    caches: list[str | Path] = [root for root in roots if (root / CACHE_FILE).is_file()]
    tracker = MADE_BY + MARK
    if inputs._tracks_in:  # they may be an earlier tracker's
        caches.insert(0, inputs._tracks_in)
        tracker = detected_by(open_cache(inputs._tracks_in).recordings.values()) or tracker

    def known(recording: Recording) -> Recording:
        if not recording.video:
            return recording
        stored = filter(None, (_stored(cache, recording, tracker) for cache in caches))
        tracks = next(stored, None) or _recalled(recording, tracker) or Annotations()
        return _tracked(recording, tracks, tracker)

    return replace(dataset, tracker=tracker, recordings=list(map(known, dataset.recordings)))


def check_detector(dataset: Dataset, inputs: Inputs, download: bool = False) -> None:
    """Refuse now what would stop the detection later. No frame is looked at."""
    if inputs.face_model is not None and inputs.boxes != DETECT:
        raise EgocacheError(f"--face-model goes with --boxes {DETECT}")
    if inputs.boxes == DETECT and dataset.recordings and not any(recording.video for recording in dataset.recordings):
        raise EgocacheError(f"--boxes {DETECT}: no recording of {inputs.manifest or inputs.name} has video")
    needed = any(recording.annotations.awaits_tracks for recording in dataset.recordings)
    if inputs.face_model is not None or (needed and (download or not find_spec("onnxruntime"))):
        from egocache.faces.tracker import FaceTracker

        FaceTracker(inputs.face_model)


def detect_tracks(dataset: Dataset, inputs: Inputs, execution: Execution) -> Dataset:
    """Find the tracks that are awaited. Each recording's are remembered as soon as it is done."""
    waiting = [recording for recording in dataset.recordings if recording.annotations.awaits_tracks]
    if not waiting:
        return dataset
    # Every share must list every recording's boxes. Each starts elsewhere, and recalls what the others have found.
    first = execution.shard[0] * len(waiting) // execution.shard[1]
    recordings = {recording.id: recording for recording in dataset.recordings}
    faults = dict(dataset.faults)
    seconds = sum(math.ceil(recording.duration) for recording in waiting)
    with progress_bar("finding faces", "s of video", total=seconds, shown=execution.progress) as bar:
        for number, recording in enumerate([*waiting[first:], *waiting[:first]], 1):
            if execution.progress and bar.disable:
                log.info(f"finding faces in {recording.id}, {number} of {len(waiting)}")
            tracker = str(dataset.tracker)
            end = bar.n + math.ceil(recording.duration)
            try:
                tracks = _recalled(recording, tracker) or _detected(recording, tracker, inputs, bar)
                recordings[recording.id] = _tracked(recording, tracks, tracker)
            except MediaError as error:
                del recordings[recording.id]
                faults[recording.id] = str(error)
            bar.update(end - bar.n)
    empty = [name for name, recording in recordings.items() if recording.video and not recording.annotations.tracks]
    if empty:
        log.warning(f"no face was found in {counted(len(empty), 'recording')}, so nobody is in view: {some_of(empty)}")
    return replace(dataset, recordings=list(recordings.values()), faults=faults)


def _tracked(recording: Recording, tracks: Annotations, tracker: str) -> Recording:
    """Tracks are called 1, 2 and so on, by their numbers in the cache."""
    numbered = replace(tracks, names=tuple(map(str, range(1, tracks.tracks + 1))))
    return replace(recording, annotations=with_tracks(recording.annotations, numbered, tracker))


def _stored(cache: str | Path, recording: Recording, tracker: str) -> Annotations | None:
    root = open_folder(cache)
    with suppress(DamageError, MediaError):  # the extraction mends the one, and reports the other
        record = metadata.read_record(root, recording.id, {})
        if not (record and record.get("boxes_by") == tracker and metadata.is_finished(record)):
            return None
        columns = CachedRecording(metadata.recording_folder(root, recording.id), record, {}).boxes()
        if columns and describe_recording(recording, record["sources"])["media_id"] == record["media_id"]:
            boxes = np.rec.fromarrays(list(columns.values()), BOX_FIELDS).view(np.ndarray)
            return Annotations(boxes=boxes, tracks=int(boxes["person"].max(initial=-1)) + 1)
    return None


def _key(recording: Recording, tracker: str) -> list[object]:
    files = [source for source in glance_at(recording)["sources"] if source["kind"] == "video"]
    return [tracker, files, [repr(replace(source, path=source.path.resolve())) for source in recording.video]]


def _recalled(recording: Recording, tracker: str) -> Annotations | None:
    """The videos are hashed only once a glance has found something, so that a first dry run stays quick."""
    found = remembered.recall(MEMORY, _key(recording, tracker))
    if found is None or found["videos"] != _hashes(recording):
        return None
    return _as_tracks(found["boxes"], recording)


def _hashes(recording: Recording) -> list[str]:
    return [hash_media(source.path) for source in recording.video]


def _as_tracks(rows: Sequence[Sequence], recording: Recording) -> Annotations:
    return number_tracks(map(Box._make, rows), recording.video[0].path)


def _check_upright(recording: Recording, inputs: Inputs) -> None:
    """It is a fault where the user could have set `rotate` and has not. A published dataset has no such column."""
    from egocache.faces.upright import better_rotate, explain_rotate

    better = better_rotate(recording, inputs.face_model)
    if better is None:
        return
    first = recording.video[0]
    found = f"{first.path}: {explain_rotate(recording, better)}"
    if first.rotate is None and not inputs.dataset:
        raise MediaError(
            f"{found}. Put {better} in the manifest's `rotate`, or give `heads predict` --rotate {better}. "
            "To keep the picture as it is, use 0"
        )
    log.warning(f"{found}. It is used as it is, so most faces will be missed")


def _detected(recording: Recording, tracker: str, inputs: Inputs, bar: tqdm) -> Annotations:
    from egocache.faces.offline import MADE_BY, find_boxes

    if tracker != MADE_BY + MARK:
        raise MediaError(f"{recording.video[0].path}: the cache lacks its tracks by {tracker}; extract a new cache")
    key = _key(recording, tracker)
    hashes = _hashes(recording)
    _check_upright(recording, inputs)
    rows = find_boxes(recording, inputs.face_model, bar)
    if _hashes(recording) != hashes:
        raise MediaError(f"{recording.video[0].path}: changed while its faces were found; run the same command again")
    remembered.remember(MEMORY, key, {"videos": hashes, "boxes": rows})
    return _as_tracks(rows, recording)

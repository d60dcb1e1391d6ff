"""Opening a recording's writer with the streams that its cache has now."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from egocache.backbones.choice import architecture_of
from egocache.backbones.rows import Grid, Picture
from egocache.errors import EgocacheError
from egocache.features.identity import layouts
from egocache.recordings import Recording
from egocache.store.folders import DamageError, LocalFolder
from egocache.store.format import CACHE_FILE, Stream
from egocache.store.metadata import read_index, read_record
from egocache.store.writer import RecordingWriter

GridOf = Callable[[Picture], Grid | None]  # the grid of tokens that a model gives for a picture's size


def _current_streams(root: Path) -> Mapping[str, Stream]:
    """Another command may add a stream meanwhile. cache.json is long, so it is parsed only when it has changed."""
    with (root / CACHE_FILE).open("rb") as file:  # NFS may answer from memory about a file that isn't open
        stat = os.fstat(file.fileno())
    return _parsed_streams(root.absolute(), (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(maxsize=64)
def _parsed_streams(root: Path, _version: tuple[int, ...]) -> Mapping[str, Stream]:
    return read_index(LocalFolder(root)).streams


def open_writer(
    root: Path,
    recording: Recording,
    wanted: Sequence[str] = (),
    remade: Sequence[str] = (),
    grid_of: GridOf | None = None,
) -> RecordingWriter:
    """Opening it brings the labels up to date. `grid_of` asks the model that makes `visual` in this pass, if any."""
    streams = _current_streams(root)
    grid = _grid(root, recording, streams, grid_of)
    arrays = {
        name: layouts(name, stream.backbone, stream.settings, stream.width, recording, grid)
        for name, stream in streams.items()
    }
    return RecordingWriter(root, recording, streams, arrays, wanted, remade, grid)


def _grid(root: Path, recording: Recording, streams: Mapping[str, Stream], grid_of: GridOf | None) -> Grid | None:
    """The grid of a custom encoder's `visual` stream: as measured in its own pass, and else as it was stored."""
    if not ("visual" in streams and recording.picture and architecture_of(streams["visual"]).is_measured):
        return None
    record = None
    with suppress(DamageError):
        record = read_record(LocalFolder(root), recording.id, streams)
    stored = record["streams"].get("visual", {}).get("grid") if record else None
    if grid_of is None:
        return (stored[0], stored[1]) if stored else None
    grid = grid_of(recording.picture)
    same_picture = record and record["picture"] == list(recording.picture)
    if stored and same_picture and tuple(stored) != grid:
        raise EgocacheError(
            f"{root}: holds a grid of {stored[0]} x {stored[1]} for {recording.id}, and "
            f"{streams['visual'].backbone} now gives another; choose another folder for the cache"
        )
    return grid

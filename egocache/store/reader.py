"""Reading a cache. Nothing missing or damaged is ever returned as data."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from egocache.errors import EgocacheError
from egocache.recordings import Speech
from egocache.store import format
from egocache.store.format import Stream
from egocache.store.shards import ShardedArray


@contextmanager
def _well_formed(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise EgocacheError(f"{path}: is not as egocache writes it ({error!r})") from None


class CachedRecording:
    """One recording's arrays and labels. Get one from `Cache.recordings`."""

    def __init__(self, folder: Path, record: Mapping[str, Any]) -> None:
        self._folder = folder
        self._files = {name: (int(file["size"]), str(file["sha256"])) for name, file in record["files"].items()}
        self._streams = {name: dict(entry["arrays"]) for name, entry in record["streams"].items()}
        self._opened: dict[str, ShardedArray] = {}
        self.id: str = str(record["id"])
        self.split: str = str(record["split"])
        self.group: str = str(record["group"])
        self.cutoffs: int = int(record["cutoffs"])
        self.media_id: str = str(record["media_id"])  # equal where the source files and their placing are
        self.wearer: int | None = None if record["wearer"] is None else int(record["wearer"])  # None: unlabelled
        self.pooling: str | None = record["pooling"]  # "boxes", "whole-frame", or None without video

    @property
    def arrays(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(array for arrays in self._streams.values() for array in arrays))

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return sum(size for size, _ in self._files.values())

    def is_finished(self, stream: str) -> bool:
        return stream in self._streams and all(
            format.shard_file(array, shard, dimensions) in self._files
            for array, dimensions in self._streams[stream].items()
            for shard in range(format.count_shards(self.cutoffs))
        )

    def shape(self, array: str) -> tuple[int, ...]:
        return self._open(array).shape

    def read(self, array: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows [start:stop] of an array, in its stored dtype. Every chunk's checksum is checked."""
        opened = self._open(array)
        start, stop, _ = slice(start, stop).indices(opened.shape[0])
        if start >= stop:
            return np.empty((0, *opened.shape[1:]), opened.dtype)
        return opened.read(start, stop, self._locate, lambda path: _damaged(path, "fails its checksum"))

    def verify(self, arrays: Iterable[str]) -> None:
        """Hash the arrays' files. Unlike a chunk's checksum, this also catches a whole file in the wrong place."""
        for opened in map(self._open, arrays):
            for shard in opened.shards(0, opened.shape[0]):
                self._verified(opened.file(shard))

    def speech(self) -> tuple[Speech, ...]:
        """Who spoke when. An unlabelled recording, whose `wearer` is None, has none."""
        if self.wearer is None:
            return ()
        path = self._verified(format.SPEECH_FILE)
        with _well_formed(path):
            return tuple(
                Speech(**row | {"addressees": None if row["addressees"] is None else tuple(row["addressees"])})
                for row in pq.read_table(path).to_pylist()
            )

    def boxes(self) -> dict[str, np.ndarray] | None:
        """The columns time_us, person, x1, y1, x2 and y2; None where no box file was given."""
        if self.pooling != "boxes":
            return None
        path = self._verified(format.BOXES_FILE)
        with _well_formed(path):
            table = pq.read_table(path)
            return {name: table[name].to_numpy() for name in table.column_names}

    def _open(self, array: str) -> ShardedArray:
        if array not in self._opened:
            if array not in self.arrays:
                raise EgocacheError(f"{self._folder}: has no array {array!r}; it has {', '.join(self.arrays)}")
            path = self._verified(format.metadata_file(array))
            with _well_formed(path):
                self._opened[array] = ShardedArray.parse(array, path.read_bytes())
        return self._opened[array]

    def _locate(self, name: str) -> Path:
        path = self._folder / name
        if name not in self._files:
            raise EgocacheError(f"{path}: was never finished; run the same `egocache extract` again")
        if not path.is_file():
            raise _damaged(path, "is missing")
        if path.stat().st_size != self._files[name][0]:
            raise _damaged(path, f"has {path.stat().st_size} bytes, not {self._files[name][0]}")
        return path

    def _verified(self, name: str) -> Path:
        path = self._locate(name)
        if format.hash_file(path) != self._files[name][1]:
            raise _damaged(path, "doesn't match its recorded hash")
        return path


def _damaged(path: Path, cause: str) -> EgocacheError:
    return EgocacheError(f"{path}: {cause}. Copy it again, or delete it and run the same `egocache extract` again")


@dataclass(frozen=True)
class Cache:
    """A cache as it stood when it was opened. Get one from `open_cache`."""

    path: Path
    dataset: str  # "easycom" or "manifest"
    synthetic: bool  # made from `egocache sample`
    licence: str | None  # of the media, where known
    streams: Mapping[str, Stream]
    expected: tuple[str, ...]  # the ids of all its recordings
    recordings: Mapping[str, CachedRecording]  # those that have been started, by id

    def unfinished(self, streams: Iterable[str] | None = None) -> tuple[str, ...]:
        """The ids of the recordings that lack part of the streams (default: all of the cache's)."""
        streams = list(self.streams if streams is None else streams)
        started = self.recordings
        return tuple(
            name for name in self.expected if name not in started or not all(map(started[name].is_finished, streams))
        )


def open_recording(root: Path, recording_id: str, streams: Mapping[str, Stream]) -> CachedRecording | None:
    path = root / "recordings" / format.folder_name(recording_id) / format.RECORDING_FILE
    if not path.is_file():
        return None
    record = format.read_json(path)
    with _well_formed(path):
        ids = {name: entry["id"] for name, entry in record["streams"].items()}
        if record["id"] != recording_id or any(name in ids and ids[name] != streams[name].id for name in streams):
            raise EgocacheError(f"{path}: belongs to another cache: its id, or a stream's, differs from cache.json's")
        return CachedRecording(path.parent, record)


def read_index(root: Path) -> Cache:
    """What cache.json says, with no recording opened."""
    index = root / format.CACHE_FILE
    if not index.is_file():
        raise EgocacheError(
            f"{root}: is not a cache: " + ("it has no cache.json" if root.exists() else "no such folder")
        )
    content = format.read_json(index)
    with _well_formed(index):
        streams = {name: Stream(name, **entry) for name, entry in content["streams"].items()}
        expected = tuple(str(entry["id"]) for entry in content["recordings"])
        origin = content["origin"]
        return Cache(root, origin["dataset"], origin["synthetic"], origin["licence"], streams, expected, {})


def open_cache(path: str | Path) -> Cache:
    """Open a cache for reading. It needs no media, weights or network, and may be read-only."""
    cache = read_index(Path(path))
    opened = {name: open_recording(cache.path, name, cache.streams) for name in cache.expected}
    return replace(cache, recordings={name: recording for name, recording in opened.items() if recording})

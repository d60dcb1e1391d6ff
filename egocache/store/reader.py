"""Reading a cache. Nothing missing or damaged is ever returned as data."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from egocache import plan
from egocache.channels import Channel, from_stored
from egocache.errors import EgocacheError, log
from egocache.files.parquet import open_parquet
from egocache.files.validation import Malformed
from egocache.recordings import MAX_TRACKS, Speech, ami_series
from egocache.store import format, integrity, metadata
from egocache.store.folders import DamageError, Folder, LocalFolder, open_folder
from egocache.store.format import Stream
from egocache.store.metadata import Record, well_formed, within
from egocache.store.pooling import sightings
from egocache.store.shards import ShardedArray

MAX_SPEECH_VALUES = 10**7
MAX_BOX_VALUES = 2 * 10**8
OPTIONAL_COLUMNS = ("addressees", "to_group")
READING_THREADS = 8


class CachedRecording:
    """One recording's arrays and labels. Get one from `Cache.recordings`."""

    def __init__(self, folder: Folder, record: Record, streams: Mapping[str, Stream], current: bool = True) -> None:
        self._folder = folder
        self._record = record
        self._current = current
        self._entries = {name: entry for name, entry in record["streams"].items() if name in streams}
        self._stream_of = {array: streams[name] for name, entry in self._entries.items() for array in entry["arrays"]}
        self._opened: dict[str, ShardedArray] = {}
        self.id: str = record["id"]
        self.split: str = record["split"]
        self.group: str = record["group"]
        self.cutoffs: int = record["cutoffs"]
        self.media_id: str = record["media_id"]  # equal where the source files and their placing are
        self.channel: Channel = from_stored(record["channel"])  # from 1, or a tuple of several; None: the mean
        # The hash of each source file. Two recordings that share one hold the same sound or picture.
        self.sources: tuple[str, ...] = tuple(dict.fromkeys(source["sha256"] for source in record["sources"]))
        self.has_sound: bool = any(source.get("kind") == "audio" for source in record["sources"])
        self.track: int = _audio_track(record)  # among its files' audio streams, from 1
        self.banner_cut: bool | None = record.get("banner_cut")  # None where the cache doesn't say
        self.rotate: int = _rotate(record)  # degrees clockwise
        self.boxes_id: str | None = record["boxes_id"]  # equal where the boxes are
        self.signals_id: str | None = record.get("signals_id")  # equal where the table of signals is
        self.wearer: int | None = record["wearer"]  # None: unlabelled, or nobody wore the device
        self.labelled: bool = metadata.is_labelled(record)  # its speech is known
        self.labels_by: str | None = record.get("labels_by") or None  # what made the speech labels, if a machine did
        self.boxes_by: str | None = record.get("boxes_by") or None  # what detected its tracks, which are no speakers
        self.pooling: str | None = record["pooling"]  # "boxes", "whole-frame", or None without video

    @property
    def arrays(self) -> tuple[str, ...]:
        return tuple(self._stream_of)

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return sum(file["size"] for file in self._record["files"].values())

    @property
    def audits(self) -> frozenset[str]:
        """How the short audit went in each extraction that wrote here: passed, skipped, incomplete or unrecorded."""
        extractions = (extraction for entry in self._entries.values() for extraction in entry["provenance"])
        return frozenset(str(extraction.get("audit", "unrecorded")) for extraction in extractions)

    def is_finished(self, stream: str | None = None) -> bool:
        """Whether its labels are written and up to date, and that stream too if one is named."""
        return self._current and metadata.is_finished(self._record, stream)

    def shape(self, array: str) -> tuple[int, ...]:
        return self._open(array).shape

    def read(self, array: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows [start:stop] of an array, in its stored dtype. Every chunk's checksum is checked."""
        opened = self._open(array)
        start, stop, _ = slice(start, stop).indices(opened.shape[0])
        if start >= stop:
            return np.empty((0, *opened.shape[1:]), opened.dtype)
        if isinstance(self._folder, LocalFolder):
            # Opening a shard checks its size, so that memory is set aside only for rows that are really there.
            for shard in opened.shards(start, stop)[1:]:
                with self._open_shard(opened.file(shard)):
                    pass
        rows = opened.read(start, stop, self._open_shard)
        if array == "slots" and not np.array_equal(rows, format.slot_rows(range(start + 1, stop + 1))):
            raise DamageError(self._folder / f"{format.FEATURES}/slots", "names slots that its cutoffs may not see")
        return rows

    def verify(self, arrays: Iterable[str]) -> None:
        """Hash the arrays' files. Unlike a chunk's checksum, this also catches a whole file in the wrong place."""
        for opened in map(self._open, arrays):
            for shard in opened.shards(0, opened.shape[0]):
                integrity.check_listed(self._folder, self._record, opened.file(shard))

    def stored_as(self, array: str) -> tuple[str, ...]:
        """Where the array is, and the recorded hashes of its files. It is the same each time the cache is opened."""
        opened = self._open(array)
        files = [opened.file(shard) for shard in opened.shards(0, opened.shape[0])]
        listed = self._record["files"]
        return str(self._folder), array, *(listed[name]["sha256"] for name in files if name in listed)

    def speech(self) -> tuple[Speech, ...]:
        """Who spoke when. A recording that is not `labelled` has none."""
        if not self.labelled:
            return ()
        rows = self._table(format.SPEECH_FILE, format.SPEECH_SCHEMA, MAX_SPEECH_VALUES).to_pylist()
        for row in rows:
            if row["addressees"] is not None:
                row["addressees"] = tuple(row["addressees"])
        return tuple(Speech(**row) for row in rows)

    def boxes(self) -> dict[str, np.ndarray] | None:
        """The columns time_us, person, x1, y1, x2 and y2; None where no box file was given."""
        if self.pooling != "boxes":
            return None
        table = self._table(format.BOXES_FILE, format.BOXES_SCHEMA, MAX_BOX_VALUES)
        columns = {name: table[name].to_numpy() for name in table.column_names}
        with well_formed(self._folder / format.BOXES_FILE):
            for person in np.unique(columns["person"]).tolist():
                within("a box's person", person, 0, MAX_TRACKS - 1)
        return columns

    def sightings(self) -> dict[str, np.ndarray] | None:
        """The box that each slot uses for each visible person; None where no box file was given.

        The columns are slot, person, and x1, y1, x2 and y2 as fractions of the picture, cut to its edges.
        """
        boxes = self.boxes()
        if boxes is None:
            return None
        return sightings(boxes, self._record["picture"], self.cutoffs)

    def latest_slots(self) -> np.ndarray:
        """The last frame slot that each cutoff may see. Unlike the array `slots`, it needs no stream."""
        return np.array([plan.count_slots(cutoff) - 1 for cutoff in range(1, self.cutoffs + 1)], np.int32)

    def _table(self, name: str, schema: pa.Schema, limit: int) -> pa.Table:
        data = integrity.read_listed(self._folder, self._record, name)
        with well_formed(self._folder / name):
            try:
                file = open_parquet(data)
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                chunks = [group.column(column) for group in groups for column in range(group.num_columns)]
                within("the number of values", sum(chunk.num_values for chunk in chunks), 0, limit)
                within("the unpacked size", sum(chunk.total_uncompressed_size for chunk in chunks), 0, 10 * limit)
                table = file.read() if file.schema_arrow == schema else None
            except (OSError, pa.ArrowException) as error:
                raise Malformed(error) from None
            required = [column for column in schema.names if column not in OPTIONAL_COLUMNS]
            if table is None or any(table[column].null_count for column in required):
                raise Malformed("it has other columns than it should, or empty cells")
            return table

    def _open(self, array: str) -> ShardedArray:
        if array not in self._opened:
            if array not in self.arrays:
                raise EgocacheError(f"{self._folder}: has no array {array!r}; it has {', '.join(self.arrays)}")
            name = format.metadata_file(array)
            data = integrity.read_listed(self._folder, self._record, name)
            with well_formed(self._folder / name):
                self._opened[array] = self._checked(ShardedArray.parse(array, data))
        return self._opened[array]

    def _checked(self, array: ShardedArray) -> ShardedArray:
        """Check that the shape follows from the recording and the stream, and that the files can hold it."""
        stream = self._stream_of[array.name]
        row_shape = (*array.shape[1:], 1, 1)  # padded, since a damaged array may have too few dimensions
        grid = (row_shape[0], row_shape[1]) if array.name == "visual" else (1, 1)
        tracks = row_shape[0] if array.name.startswith("person") else 1
        within("the number of tokens a frame", grid[0] * grid[1], 1, metadata.MAX_GRID_TOKENS)
        within("the number of tracks", tracks, 1, MAX_TRACKS)
        layers = stream.settings["layers"] if stream.name == "global" else 0
        layout = format.array_layouts(stream.name, stream.width, self.cutoffs, layers, grid, tracks)[array.name]
        expected = layout.shape, np.dtype(layout.dtype).kind, format.SHARD_ROWS[layout.dimensions[0]]
        if (array.shape, array.dtype.kind, array.shard_rows) != expected:
            raise Malformed(f"it is {array.dtype} {array.shape}, where {layout.dtype} {layout.shape} is due")
        for shard in array.shards(0, array.shape[0]):
            rows = min(array.shard_rows, array.shape[0] - shard * array.shard_rows)
            file = self._record["files"].get(array.file(shard))
            if file and file["size"] < rows * array.row_bytes:
                raise Malformed(f"{array.file(shard)} is too small for its rows")
        return array

    @contextmanager
    def _open_shard(self, name: str) -> Iterator[BinaryIO]:
        size = integrity.listed_size(self._folder, self._record, name)
        try:
            with self._open_seekable(name) as file:
                integrity.check_size(self._folder / name, file.seek(0, io.SEEK_END), size)
                yield file
        except FileNotFoundError:
            raise DamageError(self._folder / name, "is missing") from None
        except Malformed as error:
            raise DamageError(self._folder / name, str(error)) from None

    def _open_seekable(self, name: str) -> BinaryIO:
        if isinstance(self._folder, LocalFolder):
            return self._folder.open(name)
        return io.BytesIO(integrity.read_listed(self._folder, self._record, name))


def _audio_track(record: Record) -> int:
    """Which audio stream of its files a recording heard, counted from 1."""
    named = (re.fullmatch(r"track ([1-9][0-9]{0,3})", treatment) for treatment in record.get("treatments", ()))
    return max((int(match[1]) for match in named if match), default=1)


def _rotate(record: Record) -> int:
    """The degrees clockwise by which a manifest turned a recording's picture."""
    treatments = record.get("treatments", ())
    return next((degrees for degrees in (90, 180, 270) if f"rotate {degrees}" in treatments), 0)


@dataclass(frozen=True)
class Cache:
    """A cache as it stood when it was opened. Get one from `open_cache`."""

    path: Path | str  # a string only for a URL
    dataset: str  # such as "easycom" or "manifest"
    synthetic: bool  # made from `egocache sample`
    licence: str | None  # of the media, where known
    streams: Mapping[str, Stream]
    expected: tuple[str, ...]  # the ids of all its recordings
    recordings: Mapping[str, CachedRecording]  # those that have been started, by id
    commands: tuple[str, ...] = ()  # the `egocache extract` commands that began it or added to it

    def unfinished(self, streams: Iterable[str] | None = None) -> tuple[str, ...]:
        """The ids of the recordings that lack their labels, or part of the streams (default: all of the cache's)."""
        parts = [None, *(self.streams if streams is None else streams)]
        finished = {name for name, recording in self.recordings.items() if all(map(recording.is_finished, parts))}
        return tuple(name for name in self.expected if name not in finished)


def array_metadata(folder: Folder, record: Record, streams: Iterable[str]) -> dict[str, Record]:
    """What goes into the group's zarr.json for these streams. zarr would act on it, so it must pass our own check."""
    found = {}
    arrays = dict.fromkeys(array for stream in streams for array in record["streams"][stream]["arrays"])
    for array in arrays:
        name = format.metadata_file(array)
        if name in record["files"]:
            data = integrity.read_listed(folder, record, name)
            with well_formed(folder / name):
                ShardedArray.parse(array, data)
            found[array] = json.loads(data)
    return found


def read_records(root: Folder, index: metadata.Index) -> dict[str, Record]:
    """The content of recording.json for each recording that has been started."""
    with ThreadPoolExecutor(READING_THREADS) as pool:
        found = pool.map(lambda name: metadata.read_record(root, name, index.streams), index.expected)
        return {record["id"]: record for record in found if record}


def open_cache(path: str | Path) -> Cache:
    """Open a folder or an fsspec URL for reading. It needs no media or weights, and may be read-only."""
    root = open_folder(path)
    index = metadata.read_index(root)
    if index.unknown:
        log.warning(f"{root}: also holds {', '.join(index.unknown)}, which only a later egocache can read")
    recordings = {}
    for name, record in read_records(root, index).items():
        folder = metadata.recording_folder(root, name)
        recordings[name] = CachedRecording(folder, record, index.streams, index.is_current(record))
    if index.dataset == "ami":  # its caches may name each meeting as a group
        for recording in recordings.values():
            recording.group = ami_series(recording.group)
    return Cache(
        root.location,
        index.dataset,
        index.synthetic,
        index.licence,
        index.streams,
        index.expected,
        recordings,
        index.commands,
    )

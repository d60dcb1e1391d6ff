"""One recording's folder. A file is renamed into place first, and counts only once recording.json lists it."""

import copy
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore

from egocache import plan
from egocache.errors import EgocacheError, log
from egocache.files.writing import write_atomically
from egocache.recordings import MediaError, Recording
from egocache.store import format, metadata, ownership
from egocache.store.folders import DamageError, LocalFolder
from egocache.store.format import ArrayLayout, Stream
from egocache.store.reader import CachedRecording, array_metadata
from egocache.store.shards import FILL_VALUES, ShardedArray
from egocache.store.sources import change_times, check_unchanged, describe_recording


class RecordingWriter:
    """Writes one recording, under its lock. Opening it drops what the input has outdated, and keeps the rest."""

    def __init__(
        self,
        root: Path,
        recording: Recording,
        streams: Mapping[str, Stream],
        layouts: Mapping[str, Mapping[str, ArrayLayout]],
        wanted: Collection[str],
        remade: Collection[str] = (),
        grid: tuple[int, int] | None = None,
    ) -> None:
        """`streams` and `layouts` cover every stream of the cache that this release knows.

        `wanted` are those to begin if absent, and `remade` any others that the same command makes in another pass.
        A custom encoder's `grid` is recorded, so that a later command can add a stream without running that encoder.
        """
        self.recording, self.streams = recording, streams
        self._folder = root / "recordings" / format.folder_name(recording.id)
        self._folder.mkdir(parents=True, exist_ok=True)
        folder, damage = LocalFolder(self._folder), None
        try:
            self._committed = metadata.read_record(LocalFolder(root), recording.id, streams)
        except DamageError as error:
            self._committed, damage = None, error.problem
        self._suspect = (self._folder / format.SUSPECT_MARK).exists()
        old = self._committed or {"sources": [], "streams": {}, "files": {}}
        self._change_times = change_times(recording)  # from before the media is hashed
        self._record = record = describe_recording(recording, old["sources"])

        if self._committed:
            stale, cause = metadata.stale_streams(self._committed, record)
            if not stale and "banner_cut" not in self._committed:
                del record["banner_cut"]  # a finished cache is not written to, even if it is an earlier release's
        else:
            stale = set(format.STREAMS)
            cause = damage or f"its {format.RECORDING_FILE} is missing"
        kept = {name: entry for name, entry in old["streams"].items() if name not in stale}
        # What this release doesn't know, or cache.json doesn't list, is passed on untouched.
        foreign = {name: entry for name, entry in kept.items() if name not in streams}
        record["streams"] = {
            name: kept.get(name) or {"id": streams[name].id, "arrays": metadata.ranks(layouts[name]), "provenance": []}
            for name in streams
            if name in kept or name in wanted
        }
        if grid and "visual" in record["streams"]:
            record["streams"]["visual"] = record["streams"]["visual"] | {"grid": list(grid)}
        self._layouts = {array: layout for name in record["streams"] for array, layout in layouts[name].items()}
        record["streams"] |= foreign
        valid = {array for entry in kept.values() for array in entry["arrays"]}
        record["files"] = self._sound_files(old, kept, foreign)

        ownership.check_replaceable(folder, self._committed, record)
        if stale and (old["streams"] if self._committed else ownership.is_our_recording(folder)):
            self._check_loss(root, stale, cause, {*wanted, *remade})
        foreign_metadata = array_metadata(folder, old, foreign)

        # Delete a file while a record still claims it, and forget it before altering it. Then no kill does harm.
        ours = ownership.claimed_files(self._committed) if self._committed else self._unrecorded_files()
        self._delete(ours - ownership.claimed_files(record))
        self._commit()
        (self._folder / format.SUSPECT_MARK).unlink(missing_ok=True)
        self._delete(name for name in ours if _array_of(name) not in (None, *valid) and name not in record["files"])
        self._write_annotations()
        self._arrays = self._write_metadata(foreign_metadata)
        self._commit()

    def _sound_files(self, old: metadata.Record, kept: metadata.Record, foreign: Collection[str]) -> metadata.Record:
        """The listed files that still hold. `kept` are the entries of the streams that do."""
        valid = {array for entry in kept.values() for array in entry["arrays"]}
        still_true = {
            format.SPEECH_FILE: old.get("speech_id") == self._record["speech_id"],
            format.BOXES_FILE: old.get("boxes_id") == self._record["boxes_id"],
            format.GROUP_FILE: kept.keys() == old["streams"].keys() == self._record["streams"].keys(),
        }
        theirs = {name for stream in foreign for name in metadata.stream_files(old, stream)}
        return {
            name: file
            for name, file in old["files"].items()
            if (name in theirs and _array_of(name) not in self._layouts)
            or (still_true.get(name, _array_of(name) in valid) and self._is_whole(old, name))
        }

    def _check_loss(self, root: Path, stale: set[str], cause: str, remade: set[str]) -> None:
        """Refuse to give up features that this command won't make again."""
        old, folder = self._committed, LocalFolder(self._folder)
        if old is None:
            doomed = ownership.stored_streams(folder, None, metadata.read_index(LocalFolder(root)).unknown)
        else:
            doomed = ownership.stored_streams(folder, old) & stale
        had = {source.get("kind") for source in old["sources"]} if old else {"video"} if "visual" in doomed else set()
        if gone := sorted({"audio", "video"} & had - {source["kind"] for source in self._record["sources"]}):
            raise MediaError(f"{folder}: was extracted with {gone[0]}, and has none now; restore that, or delete this")
        if lost := doomed - remade:
            needed = ",".join(name for name in format.STREAMS if name in doomed | remade)
            cure = f"give --streams {needed}" if lost <= set(format.STREAMS) else "upgrade egocache"
            raise MediaError(
                f"{cause}, and this command would not make {', '.join(sorted(lost))} again, so nothing was deleted. "
                f"To go on, {cure}, or delete {folder}"
            )
        if doomed - {"people"}:
            log.warning(f"{cause}, so {self.recording.id} is extracted again")

    def _unrecorded_files(self) -> set[str]:
        """The files of our own arrays in a folder of ours whose recording.json is lost."""
        if not ownership.is_our_recording(LocalFolder(self._folder)):
            return set()
        paths = (path for array in format.KNOWN_ARRAYS for path in (self._folder / format.FEATURES / array).rglob("*"))
        names = (path.relative_to(self._folder).as_posix() for path in paths if path.is_file())
        return set(filter(metadata.FILE_NAME.fullmatch, names))

    def _delete(self, names: Iterable[str]) -> None:
        """Delete files, and the folders that they leave empty."""
        for path in (self._folder / name for name in names):
            path.unlink(missing_ok=True)
            for parent in path.relative_to(self._folder).parents[:-1]:
                with suppress(OSError):
                    (self._folder / parent).rmdir()

    def missing_shards(self, stream: str) -> list[int]:
        arrays = self._record["streams"][stream]["arrays"]
        return [
            shard
            for shard in range(format.count_shards(self.recording.cutoffs))
            if any(format.shard_file(name, shard, rank) not in self._record["files"] for name, rank in arrays.items())
        ]

    def check_sources(self) -> None:
        self._change_times = check_unchanged(self.recording, self._record["sources"], self._change_times)

    def is_begun(self, stream: str) -> bool:
        return bool(self._record["streams"][stream]["provenance"])

    def write_shard(
        self, shard: int, rows: Mapping[str, np.ndarray], streams: Collection[str], provenance: Mapping[str, Any] | None
    ) -> None:
        """Store one shard of the streams' arrays, except what is there already, and commit it."""
        cutoffs = format.shard_cutoffs(shard, self.recording.cutoffs)
        slots = np.arange(plan.count_slots(cutoffs.start - 1), plan.count_slots(cutoffs[-1]))
        rows = {
            "time": np.array(cutoffs) / plan.STEPS_PER_SECOND,
            "frame_time": slots / plan.SLOTS_PER_SECOND,
            "slots": format.slot_rows(cutoffs),
            **rows,
        }
        for entry in (self._record["streams"][stream] for stream in streams):
            for array, rank in entry["arrays"].items():
                if (name := format.shard_file(array, shard, rank)) not in self._record["files"]:
                    self._write(name, self._encode(array, shard, rows[array], name))
                    if provenance and provenance not in entry["provenance"]:
                        entry["provenance"].append(dict(provenance))
        self._commit()

    def _encode(self, array: str, shard: int, rows: np.ndarray, name: str) -> memoryview:
        layout = self._layouts[array]
        with np.errstate(over="ignore"):
            rows = rows.astype(layout.dtype, copy=False)
        if not _all_finite(rows):
            raise EgocacheError(
                f"{self._folder / name}: the model gave a value that is NaN or too large for {rows.dtype}"
            )
        return self._arrays[array].encode(shard, rows)

    def _write_metadata(self, foreign: Mapping[str, metadata.Record]) -> dict[str, ShardedArray]:
        own = {array: _zarr_metadata(array, layout) for array, layout in self._layouts.items()}
        # The group repeats each array's metadata, which lets xarray open a cache without listing it.
        repeated = metadata.group_metadata({**foreign, **{array: json.loads(data) for array, data in own.items()}})
        files = {format.metadata_file(array): data for array, data in own.items()}
        for name, data in (files | {format.GROUP_FILE: json.dumps(repeated).encode()}).items():
            if name not in self._record["files"]:
                self._write(name, data)
        return {array: ShardedArray.parse(array, data) for array, data in own.items()}

    def _write_annotations(self) -> None:
        speech, boxes = self.recording.annotations.speech, self.recording.annotations.boxes
        if speech is not None and format.SPEECH_FILE not in self._record["files"]:
            self._write_table(format.SPEECH_FILE, pa.Table.from_pylist(list(map(vars, speech)), format.SPEECH_SCHEMA))
        if boxes is not None and format.BOXES_FILE not in self._record["files"]:
            self._write_table(format.BOXES_FILE, pa.table({name: boxes[name] for name in format.BOXES_SCHEMA.names}))

    def _write_table(self, name: str, table: pa.Table) -> None:
        pq.write_table(table, sink := pa.BufferOutputStream())
        self._write(name, sink.getvalue().to_pybytes())

    def _write(self, name: str, data: bytes | memoryview) -> None:
        write_atomically(self._folder / name, data, self._folder)
        self._record["files"][name] = metadata.file_entry(data)

    def _is_whole(self, record: metadata.Record, name: str) -> bool:
        """Judge a file by its size, which is quick, or by its hash where `verify` has found damage."""
        path = self._folder / name
        if self._suspect and metadata.damage_to(LocalFolder(self._folder), record, name):
            return False
        return path.is_file() and path.stat().st_size == record["files"][name]["size"]

    def stored(self) -> CachedRecording:
        return CachedRecording(LocalFolder(self._folder), self._record, self.streams)

    def _commit(self) -> None:
        if self._record != self._committed:
            write_atomically(self._folder / format.RECORDING_FILE, format.encode_json(self._record), self._folder)
            self._committed = copy.deepcopy(self._record)


@lru_cache
def _zarr_metadata(array: str, layout: ArrayLayout) -> bytes:
    """zarr describes the array in memory, and we place the files: it would neither sync nor hash them."""
    files: dict[str, Any] = {}
    shard_rows, others = format.SHARD_ROWS[layout.dimensions[0]], layout.shape[1:]
    zarr.create_array(
        MemoryStore(files),
        shape=layout.shape,
        dtype=layout.dtype,
        shards=(shard_rows, *others),
        chunks=(format.CHUNK_ROWS.get(array, shard_rows), *others),
        compressors=Crc32cCodec(),
        fill_value=FILL_VALUES[np.dtype(layout.dtype).kind],
        dimension_names=layout.dimensions,
        zarr_format=3,
    )
    return files["zarr.json"].to_bytes()


def _array_of(file: str) -> str | None:
    parts = file.split("/")
    return parts[1] if len(parts) > 2 and parts[0] == format.FEATURES else None


def _all_finite(rows: np.ndarray) -> bool:
    # NumPy has no fast float16 arithmetic. Infinity and NaN are the patterns from 0x7C00 up.
    return bool((rows.view(np.uint16) & 0x7FFF).max() < 0x7C00 if rows.dtype == np.float16 else np.isfinite(rows).all())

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
from egocache.store import format, integrity, metadata, ownership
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
        self.recording = recording
        self.streams = streams
        self._folder = root / "recordings" / format.folder_name(recording.id)
        self._folder.mkdir(parents=True, exist_ok=True)
        folder = LocalFolder(self._folder)

        # Read what is stored, and describe the input as it is now.
        self._committed, loss = _read_committed(root, recording, streams)
        self._suspect = (self._folder / format.SUSPECT_MARK).exists()
        old = self._committed or {"sources": [], "streams": {}, "files": {}}
        self._change_times = change_times(recording)  # from before the media is hashed
        self._record = describe_recording(recording, old["sources"])

        # Work out the new record.
        stale, cause = self._stale_streams(loss)
        kept = {name: entry for name, entry in old["streams"].items() if name not in stale}
        # What this release doesn't know, or cache.json doesn't list, is passed on untouched.
        foreign = {name: entry for name, entry in kept.items() if name not in streams}
        entries = self._stream_entries(kept, wanted, layouts, grid)
        self._layouts = {array: layout for name in entries for array, layout in layouts[name].items()}
        self._record["streams"] = entries | foreign
        kept_arrays = {array for entry in kept.values() for array in entry["arrays"]}
        self._record["files"] = self._intact_files(old, kept, kept_arrays, foreign)

        # Refuse, before anything is changed, if something would be lost.
        ownership.check_replaceable(folder, self._committed, self._record)
        if stale and self._holds_features():
            self._check_loss(root, stale, cause, {*wanted, *remade})
        foreign_metadata = array_metadata(folder, old, foreign)

        self._drop_outdated(kept_arrays)
        self._write_annotations()
        self._arrays = self._write_metadata(foreign_metadata)
        self._commit()

    def _stale_streams(self, loss: str) -> tuple[set[str], str]:
        """The streams whose stored features can't be kept, and why. `loss` says why there is no stored record."""
        if not self._committed:
            return set(format.KNOWN_STREAMS), loss
        stale, cause = metadata.stale_streams(self._committed, self._record)
        if not stale and "banner_cut" not in self._committed:
            del self._record["banner_cut"]  # a finished cache is not written to, even if it is an earlier release's
        return stale, cause

    def _stream_entries(
        self,
        kept: metadata.Record,
        wanted: Collection[str],
        layouts: Mapping[str, Mapping[str, ArrayLayout]],
        grid: tuple[int, int] | None,
    ) -> metadata.Record:
        """What recording.json will say of each stream that this release knows."""
        entries = {}
        for name, stream in self.streams.items():
            if name in kept:
                entries[name] = kept[name]
            elif name in wanted:
                entries[name] = {"id": stream.id, "arrays": metadata.ranks(layouts[name]), "provenance": []}
        if grid and "visual" in entries:
            entries["visual"] = entries["visual"] | {"grid": list(grid)}
        return entries

    def _intact_files(
        self, old: metadata.Record, kept: Collection[str], kept_arrays: Collection[str], foreign: Collection[str]
    ) -> metadata.Record:
        """The listed files that are whole and still follow from the input."""
        still_true = {
            format.SPEECH_FILE: old.get("speech_id") == self._record["speech_id"],
            format.BOXES_FILE: old.get("boxes_id") == self._record["boxes_id"],
            format.GROUP_FILE: set(kept) == set(old["streams"]) == set(self._record["streams"]),
        }
        foreign_files = {name for stream in foreign for name in metadata.stream_files(old, stream)}
        intact = {}
        for name, file in old["files"].items():
            array = _array_of(name)
            is_passed_on = name in foreign_files and array not in self._layouts
            is_current = still_true.get(name, array in kept_arrays)
            if is_passed_on or (is_current and self._is_whole(old, name)):
                intact[name] = file
        return intact

    def _holds_features(self) -> bool:
        if self._committed:
            return bool(self._committed["streams"])
        return ownership.is_our_recording(LocalFolder(self._folder))

    def _check_loss(self, root: Path, stale: set[str], cause: str, remade: set[str]) -> None:
        """Refuse to give up features that this command won't make again."""
        folder = LocalFolder(self._folder)
        if self._committed is None:
            unknown = metadata.read_index(LocalFolder(root)).unknown
            doomed = ownership.stored_streams(folder, None, unknown)
            media_then = {"video"} if "visual" in doomed else set()
        else:
            doomed = ownership.stored_streams(folder, self._committed) & stale
            media_then = {source.get("kind") for source in self._committed["sources"]}
        media_now = {source["kind"] for source in self._record["sources"]}
        for kind in ("audio", "video"):
            if kind in media_then and kind not in media_now:
                raise MediaError(f"{folder}: was extracted with {kind}, and has none now; restore that, or delete this")
        lost = doomed - remade
        if lost:
            needed = ",".join(name for name in format.KNOWN_STREAMS if name in doomed | remade)
            cure = f"give --streams {needed}" if lost <= set(format.KNOWN_STREAMS) else "upgrade egocache"
            raise MediaError(
                f"{cause}, and this command would not make {', '.join(sorted(lost))} again, so nothing was deleted. "
                f"To go on, {cure}, or delete {folder}"
            )
        if doomed - {"people"}:
            log.warning(f"{cause}, so {self.recording.id} is extracted again")

    def _drop_outdated(self, kept_arrays: Collection[str]) -> None:
        """Delete a file while a record still claims it, and forget it before altering it. Then no kill does harm."""
        ours = ownership.claimed_files(self._committed) if self._committed else self._unrecorded_files()
        self._delete(ours - ownership.claimed_files(self._record))
        self._commit()
        (self._folder / format.SUSPECT_MARK).unlink(missing_ok=True)
        unlisted = ours - self._record["files"].keys()
        self._delete(name for name in unlisted if _array_of(name) not in (None, *kept_arrays))

    def _unrecorded_files(self) -> set[str]:
        """The files of our own arrays in a folder of ours whose recording.json is lost."""
        if not ownership.is_our_recording(LocalFolder(self._folder)):
            return set()
        paths = (path for array in format.KNOWN_ARRAYS for path in (self._folder / format.FEATURES / array).rglob("*"))
        names = (path.relative_to(self._folder).as_posix() for path in paths if path.is_file())
        return set(filter(metadata.FILE_NAME.fullmatch, names))

    def _delete(self, names: Iterable[str]) -> None:
        """Delete files, and the folders that they leave empty."""
        for name in names:
            path = self._folder / name
            path.unlink(missing_ok=True)
            for parent in path.relative_to(self._folder).parents[:-1]:
                with suppress(OSError):
                    (self._folder / parent).rmdir()

    def missing_shards(self, stream: str) -> list[int]:
        arrays = self._record["streams"][stream]["arrays"]
        missing = []
        for shard in range(format.count_shards(self.recording.cutoffs)):
            files = (format.shard_file(array, shard, rank) for array, rank in arrays.items())
            if not all(file in self._record["files"] for file in files):
                missing.append(shard)
        return missing

    def check_sources(self) -> None:
        self._change_times = check_unchanged(self.recording, self._record["sources"], self._change_times)

    def is_begun(self, stream: str) -> bool:
        return bool(self._record["streams"][stream]["provenance"])

    def write_shard(
        self, shard: int, rows: Mapping[str, np.ndarray], streams: Collection[str], provenance: Mapping[str, Any] | None
    ) -> None:
        """Store one shard of the streams' arrays, except what is there already, and commit it."""
        cutoffs = format.shard_cutoffs(shard, self.recording.cutoffs)
        slots = np.array(plan.new_slots(cutoffs), np.int64)
        rows = {
            "time": np.array(cutoffs) / plan.STEPS_PER_SECOND,
            "frame_time": slots / plan.SLOTS_PER_SECOND,
            "slots": format.slot_rows(cutoffs),
            **rows,
        }
        for stream in streams:
            entry = self._record["streams"][stream]
            for array, rank in entry["arrays"].items():
                name = format.shard_file(array, shard, rank)
                if name in self._record["files"]:
                    continue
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
        encoded = {array: _zarr_metadata(array, layout) for array, layout in self._layouts.items()}
        parsed = {array: json.loads(data) for array, data in encoded.items()}
        files = {format.metadata_file(array): data for array, data in encoded.items()}
        # The group repeats each array's metadata, which lets xarray open a cache without listing it.
        files[format.GROUP_FILE] = json.dumps(metadata.group_metadata({**foreign, **parsed})).encode()
        for name, data in files.items():
            if name not in self._record["files"]:
                self._write(name, data)
        return {array: ShardedArray.parse(array, data) for array, data in encoded.items()}

    def _write_annotations(self) -> None:
        speech = self.recording.annotations.speech
        if speech is not None and format.SPEECH_FILE not in self._record["files"]:
            rows = [vars(said) for said in speech]
            self._write_table(format.SPEECH_FILE, pa.Table.from_pylist(rows, format.SPEECH_SCHEMA))
        boxes = self.recording.annotations.boxes
        if boxes is not None and format.BOXES_FILE not in self._record["files"]:
            columns = {name: boxes[name] for name in format.BOXES_SCHEMA.names}
            self._write_table(format.BOXES_FILE, pa.table(columns))

    def _write_table(self, name: str, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink)
        self._write(name, sink.getvalue().to_pybytes())

    def _write(self, name: str, data: bytes | memoryview) -> None:
        write_atomically(self._folder / name, data, self._folder)
        self._record["files"][name] = integrity.file_entry(data)

    def _is_whole(self, record: metadata.Record, name: str) -> bool:
        """Judge a file by its size, which is quick, or by its hash where `verify` has found damage."""
        path = self._folder / name
        if self._suspect and integrity.damage_to(LocalFolder(self._folder), record, name):
            return False
        return path.is_file() and path.stat().st_size == record["files"][name]["size"]

    def stored(self) -> CachedRecording:
        return CachedRecording(LocalFolder(self._folder), self._record, self.streams)

    def _commit(self) -> None:
        if self._record != self._committed:
            write_atomically(self._folder / format.RECORDING_FILE, format.encode_json(self._record), self._folder)
            self._committed = copy.deepcopy(self._record)


def _read_committed(
    root: Path, recording: Recording, streams: Mapping[str, Stream]
) -> tuple[metadata.Record | None, str]:
    """The stored record, and what to say if there is none."""
    try:
        return metadata.read_record(LocalFolder(root), recording.id, streams), f"its {format.RECORDING_FILE} is missing"
    except DamageError as error:
        return None, error.problem


@lru_cache
def _zarr_metadata(array: str, layout: ArrayLayout) -> bytes:
    """zarr describes the array in memory, and we place the files: it would neither sync nor hash them."""
    files: dict[str, Any] = {}
    shard_rows = format.SHARD_ROWS[layout.dimensions[0]]
    row_shape = layout.shape[1:]
    zarr.create_array(
        MemoryStore(files),
        shape=layout.shape,
        dtype=layout.dtype,
        shards=(shard_rows, *row_shape),
        chunks=(format.CHUNK_ROWS.get(array, shard_rows), *row_shape),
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
    if rows.dtype != np.float16:
        return bool(np.isfinite(rows).all())
    # NumPy has no fast float16 arithmetic. Infinity and NaN are the patterns from 0x7C00 up.
    return bool((rows.view(np.uint16) & 0x7FFF).max() < 0x7C00)

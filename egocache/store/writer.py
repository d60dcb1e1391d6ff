"""One recording's folder. A file is renamed into place first, and counts only once recording.json lists it."""

import copy
import shutil
import warnings
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore

from egocache import plan
from egocache.errors import EgocacheError
from egocache.recordings import MediaError, Recording, log
from egocache.store import format, records
from egocache.store.files import write_atomically
from egocache.store.folders import DamageError, LocalFolder
from egocache.store.format import ArrayLayout, Stream
from egocache.store.reader import CachedRecording
from egocache.store.sources import check_unchanged, describe_recording

# zarr says that consolidated metadata is not yet in its specification. It lets xarray open a cache without listing.
warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")


class RecordingWriter:
    """Opening one, under the recording's lock, brings the folder in line with the input and keeps what still holds."""

    def __init__(
        self,
        root: Path,
        recording: Recording,
        streams: Mapping[str, Stream],
        layouts: Mapping[str, Mapping[str, ArrayLayout]],
        wanted: Collection[str],
    ) -> None:
        """`streams` and `layouts` cover every stream of the cache; `wanted` are those to begin if absent."""
        self.recording, self._streams = recording, streams
        self._folder = root / "recordings" / format.folder_name(recording.id)
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._committed = records.read_record(LocalFolder(root), recording.id, streams)
        except DamageError as error:
            log.warning(f"{error.problem}, so {recording.id} is extracted again")
            self._committed = None
        self._suspect = (self._folder / format.SUSPECT_MARK).exists()
        old = self._committed or {"sources": [], "streams": {}, "files": {}}
        self._record = record = describe_recording(recording, old["sources"])

        kept = {name: entry for name, entry in old["streams"].items() if name in streams}
        if kept and old["pooling"] and not record["pooling"]:
            raise MediaError(
                f"{self._folder}: was extracted with video, and has none now; restore that, or delete this"
            )
        if self._committed and old["media_id"] != record["media_id"]:
            log.warning(f"{recording.id}: its media changed, so it is extracted again")
            kept = {}
        elif self._committed:
            stale = {"global", "audio"} if old["channel"] != record["channel"] else set()
            stale |= {"people"} if old["boxes_id"] != record["boxes_id"] else set()
            kept = {name: entry for name, entry in kept.items() if name not in stale}
        record["streams"] = {
            name: kept.get(name) or {"id": streams[name].id, "arrays": records.ranks(layouts[name]), "provenance": []}
            for name in streams
            if name in kept or name in wanted
        }
        self._layouts = {array: layout for name in record["streams"] for array, layout in layouts[name].items()}
        valid = {array for entry in kept.values() for array in entry["arrays"]}
        still_true = {
            format.SPEECH_FILE: old.get("speech_id") == record["speech_id"],
            format.BOXES_FILE: old.get("boxes_id") == record["boxes_id"],
            format.GROUP_FILE: valid == set(self._layouts) and kept.keys() == old["streams"].keys(),
        }
        record["files"] = {
            name: file
            for name, file in old["files"].items()
            if (still_true[name] if name in still_true else name.split("/")[1] in valid) and self._is_whole(old, name)
        }
        # Forget what is stale before touching it, so that no kill leaves a listed file altered.
        self._commit()
        (self._folder / format.SUSPECT_MARK).unlink(missing_ok=True)
        for folder in (self._folder / format.FEATURES).glob("*/"):
            if folder.name not in valid:
                shutil.rmtree(folder)
        self._write_annotations()
        self._encoded: dict[str, Any] = {}
        self._arrays = self._write_metadata()
        self._commit()

    def missing_shards(self, stream: str) -> list[int]:
        arrays = self._record["streams"][stream]["arrays"]
        return [
            shard
            for shard in range(format.count_shards(self.recording.cutoffs))
            if any(format.shard_file(name, shard, rank) not in self._record["files"] for name, rank in arrays.items())
        ]

    def check_sources(self) -> None:
        check_unchanged(self.recording, self._record["sources"])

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
        size = format.SHARD_ROWS[layout.dimensions[0]]
        self._arrays[array][shard * size : (shard + 1) * size] = rows
        return self._encoded.pop(name.removeprefix(f"{format.FEATURES}/")).as_numpy_array().data

    def _write_metadata(self) -> dict[str, zarr.Array]:
        """zarr encodes into memory, and we place the files: it would neither sync nor hash them."""
        store = MemoryStore(self._encoded)
        group = zarr.create_group(store, zarr_format=3)
        arrays = {}
        for name, layout in self._layouts.items():
            shard_rows, others = format.SHARD_ROWS[layout.dimensions[0]], layout.shape[1:]
            arrays[name] = group.create_array(
                name,
                shape=layout.shape,
                dtype=layout.dtype,
                shards=(shard_rows, *others),
                chunks=(format.CHUNK_ROWS.get(name, shard_rows), *others),
                compressors=Crc32cCodec(),
                # Plain zarr reads a missing shard as this, so it must not look like data.
                fill_value={"f": np.nan, "i": -1, "b": False}[np.dtype(layout.dtype).kind],
                dimension_names=layout.dimensions,
                config={"write_empty_chunks": True},
            )
        zarr.consolidate_metadata(store)
        for key, data in self._encoded.items():
            if (name := f"{format.FEATURES}/{key}") not in self._record["files"]:
                self._write(name, data.to_bytes())
        return arrays

    def _write_annotations(self) -> None:
        speech, boxes = self.recording.annotations.speech, self.recording.annotations.boxes
        for name, content in ((format.SPEECH_FILE, speech), (format.BOXES_FILE, boxes)):
            if content is None:
                (self._folder / name).unlink(missing_ok=True)
        if speech is not None and format.SPEECH_FILE not in self._record["files"]:
            self._write_table(format.SPEECH_FILE, pa.Table.from_pylist(list(map(asdict, speech)), format.SPEECH_SCHEMA))
        if boxes is not None and format.BOXES_FILE not in self._record["files"]:
            self._write_table(format.BOXES_FILE, pa.table({name: boxes[name] for name in format.BOXES_SCHEMA.names}))

    def _write_table(self, name: str, table: pa.Table) -> None:
        pq.write_table(table, sink := pa.BufferOutputStream())
        self._write(name, sink.getvalue().to_pybytes())

    def _write(self, name: str, data: bytes | memoryview) -> None:
        write_atomically(self._folder / name, data, self._folder)
        self._record["files"][name] = records.file_entry(data)

    def _is_whole(self, record: records.Record, name: str) -> bool:
        """By its size, which keeps a finished cache a quick no-op, or by its hash where `verify` found damage."""
        path = self._folder / name
        try:
            if self._suspect:
                records.check_listed(LocalFolder(self._folder), record, name)
        except DamageError:
            return False
        return path.is_file() and path.stat().st_size == record["files"][name]["size"]

    def stored(self) -> CachedRecording:
        return CachedRecording(LocalFolder(self._folder), self._record, self._streams)

    def _commit(self) -> None:
        if self._record != self._committed:
            write_atomically(self._folder / format.RECORDING_FILE, format.encode_json(self._record), self._folder)
            self._committed = copy.deepcopy(self._record)


def _all_finite(rows: np.ndarray) -> bool:
    # NumPy has no fast float16 arithmetic. Infinity and NaN are the patterns from 0x7C00 up.
    return bool((rows.view(np.uint16) & 0x7FFF).max() < 0x7C00 if rows.dtype == np.float16 else np.isfinite(rows).all())

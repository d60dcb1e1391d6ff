"""One recording's folder. A file is renamed into place first, and counts only once recording.json lists it."""

import copy
import hashlib
import shutil
import warnings
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple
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
from egocache.store import format
from egocache.store.files import write_atomically
from egocache.store.format import ArrayLayout, Stream

SPEECH_SCHEMA = pa.schema(
    {
        "person": pa.int32(),
        "start_us": pa.int64(),
        "end_us": pa.int64(),
        "addressees": pa.list_(pa.int32()),
        "to_group": pa.bool_(),
    }
)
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
        self.recording = recording
        self._folder = root / "recordings" / format.folder_name(recording.id)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._committed = self._read_record()
        old = self._committed or {"sources": [], "streams": {}, "files": {}}
        self._record = record = _describe(recording, old["sources"])

        kept = {name: entry for name, entry in old["streams"].items() if name in streams}
        if any(entry["id"] != streams[name].id for name, entry in kept.items()):
            raise EgocacheError(f"{self._folder}: was made with other settings; move it away or choose another --out")
        if self._committed and old["media_id"] != record["media_id"]:
            log.warning(f"{recording.id}: its media changed, so it is extracted again")
            kept = {}
        elif self._committed:
            stale = {"global", "audio"} if old["channel"] != record["channel"] else set()
            stale |= {"people"} if old["boxes_id"] != record["boxes_id"] else set()
            kept = {name: entry for name, entry in kept.items() if name not in stale}
        record["streams"] = {
            name: kept.get(name)
            or {"id": streams[name].id, "arrays": {a: len(x.shape) for a, x in layouts[name].items()}, "provenance": []}
            for name in streams
            if name in kept or name in wanted
        }
        self._layouts = {array: layout for name in record["streams"] for array, layout in layouts[name].items()}
        valid = {array for entry in kept.values() for array in entry["arrays"]}
        still_true = {
            format.SPEECH_FILE: old.get("speech_id") == record["speech_id"],
            format.BOXES_FILE: old.get("boxes_id") == record["boxes_id"],
            f"{format.FEATURES}/zarr.json": valid == set(self._layouts) and kept.keys() == old["streams"].keys(),
        }
        record["files"] = {
            name: file
            for name, file in old["files"].items()
            if (still_true[name] if name in still_true else name.split("/")[1] in valid) and self._is_whole(name, file)
        }
        # Forget what is stale before touching it, so that no kill leaves a listed file altered.
        self._commit()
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
            "slots": np.array([plan.recent_slots(cutoff) for cutoff in cutoffs]),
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
        tables = {
            format.SPEECH_FILE: None
            if speech is None
            else pa.Table.from_pylist(list(map(asdict, speech)), SPEECH_SCHEMA),
            format.BOXES_FILE: None
            if boxes is None
            else pa.table({name: boxes[name] for name in boxes.dtype.names or ()}),
        }
        for name, table in tables.items():
            if table is None:
                (self._folder / name).unlink(missing_ok=True)
            elif name not in self._record["files"]:
                pq.write_table(table, sink := pa.BufferOutputStream())
                self._write(name, sink.getvalue().to_pybytes())

    def _write(self, name: str, data: bytes | memoryview) -> None:
        write_atomically(self._folder / name, data, self._folder)
        self._record["files"][name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def _is_whole(self, name: str, file: Mapping[str, Any]) -> bool:
        path = self._folder / name
        return path.is_file() and path.stat().st_size == file["size"]

    def _read_record(self) -> dict[str, Any] | None:
        path = self._folder / format.RECORDING_FILE
        return format.read_json(path) if path.is_file() else None

    def _commit(self) -> None:
        if self._record != self._committed:
            write_atomically(self._folder / format.RECORDING_FILE, format.encode_json(self._record), self._folder)
            self._committed = copy.deepcopy(self._record)


def _all_finite(rows: np.ndarray) -> bool:
    # NumPy has no fast float16 arithmetic. Infinity and NaN are the patterns from 0x7C00 up.
    return bool((rows.view(np.uint16) & 0x7FFF).max() < 0x7C00 if rows.dtype == np.float16 else np.isfinite(rows).all())


def _describe(recording: Recording, known_sources: list[dict[str, Any]]) -> dict[str, Any]:
    """Everything in recording.json but the streams and files."""
    known = {(s["kind"], s["name"], s["size"], s["mtime_ns"]): s["sha256"] for s in known_sources}
    placed = [("audio", source) for source in recording.audio] + [("video", source) for source in recording.video]
    try:
        stats = [source.path.stat() for _, source in placed]
        keys = [
            (kind, s.path.name, stat.st_size, stat.st_mtime_ns) for (kind, s), stat in zip(placed, stats, strict=True)
        ]
        unknown = list({source.path for key, (_, source) in zip(keys, placed, strict=True) if key not in known})
        with ThreadPoolExecutor(8) as pool:
            hashes = dict(zip(unknown, pool.map(format.hash_file, unknown), strict=True))
    except OSError as error:
        raise MediaError(f"{error.filename}: {error.strerror}") from None
    sources = [
        dict(zip(("kind", "name", "size", "mtime_ns"), key, strict=True), sha256=known.get(key) or hashes[source.path])
        for key, (_, source) in zip(keys, placed, strict=True)
    ]
    speech, boxes = recording.annotations.speech, recording.annotations.boxes
    return {
        "id": recording.id,
        "split": recording.split,
        "group": recording.group,
        "cutoffs": recording.cutoffs,
        "duration_us": int(recording.duration * plan.MICROSECONDS),
        "sources": sources,
        "media_id": format.digest([recording.cutoffs, recording.picture, [(s["kind"], s["sha256"]) for s in sources]]),
        "channel": recording.channel,
        "picture": recording.picture and list(recording.picture),
        "wearer": recording.annotations.wearer,
        "speech_id": None if speech is None else format.digest(list(map(astuple, speech))),
        "boxes_id": None if boxes is None else hashlib.sha256(boxes.tobytes()).hexdigest(),
        "pooling": None if not recording.video else "whole-frame" if boxes is None else "boxes",
    }

"""New caches from parts of others. Every file is checked against its hash on the way."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from egocache.errors import EgocacheError
from egocache.recordings import SPLITS, log
from egocache.store import format, records
from egocache.store.files import INDEX_LOCK, NOT_CONTENT
from egocache.store.folders import DamageError, Folder, open_folder
from egocache.store.reader import Cache, CachedRecording, open_cache, read_records
from egocache.store.records import Index, Record


@dataclass(frozen=True)
class Origin:
    root: Folder
    index: Index
    records: Mapping[str, Record]

    @classmethod
    def open(cls, location: str | Path) -> "Origin":
        index = records.read_index(root := open_folder(location))
        found = read_records(root, index)
        return cls(root, index, {name: record for name, record in found.items() if index.is_current(record)})


def copy(
    source: str | Path,
    destination: str | Path,
    *,
    streams: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
    progress: bool = True,
) -> Cache:
    """Copy a cache, or some streams and splits of it, as a cache in its own right. Run it again to resume or mend."""
    origin = Origin.open(source)
    index = origin.index
    for flag, given, known in (("streams", streams, list(index.streams)), ("split", splits, SPLITS)):
        if given is not None and (not given or set(given) - set(known)):
            raise EgocacheError(f"--{flag} {','.join(given)}: choose from {', '.join(known)}")
    kept = {name: stream for name, stream in index.streams.items() if streams is None or name in streams}
    left_out = {name for name, record in origin.records.items() if record["split"] not in (splits or SPLITS)}
    index = replace(index, streams=kept, inputs={name: id for name, id in index.inputs.items() if name not in left_out})
    if not index.expected:
        raise EgocacheError(f"{origin.root}: has no recording in {' or '.join(splits or ())}")
    for name in index.expected:
        if not all(records.is_finished(origin.records.get(name), stream) for stream in kept):
            raise EgocacheError(f"{origin.root}: is unfinished or damaged in {name}; `egocache verify` says more")
    return _assemble([origin], index, destination, progress)


def merge(caches: Sequence[str | Path], out: str | Path, *, progress: bool = True) -> Cache:
    """Join the recordings and streams of caches that agree on all that they share."""
    if len(caches) < 2:
        raise EgocacheError("give at least two caches to merge")
    origins = list(map(Origin.open, caches))
    for number, later in enumerate(origins):
        for earlier in origins[:number]:
            if conflicts := _conflicts(earlier, later):
                raise EgocacheError("\n  ".join([f"{earlier.root} and {later.root} can't be merged:", *conflicts[:20]]))
    indices = [origin.index for origin in origins]
    licences = dict.fromkeys(index.licence for index in indices)
    index = Index(
        " + ".join(dict.fromkeys(index.dataset for index in indices)),
        any(index.synthetic for index in indices),
        "; ".join(licence or "unknown for some" for licence in licences) if any(licences) else None,
        {name: stream for index in reversed(indices) for name, stream in index.streams.items()},
        dict.fromkeys(sorted({name for index in indices for name in index.expected}))
        | {name: record["inputs_id"] for origin in reversed(origins) for name, record in origin.records.items()},
    )
    merged = _assemble(origins, index, out, progress)
    if unfinished := merged.unfinished():
        log.warning(f"{merged.path}: {len(unfinished)} recording(s) lack a stream, first {unfinished[0]}")
    return merged


def _conflicts(first: Origin, second: Origin) -> list[str]:
    conflicts = []
    for name in sorted(first.index.streams.keys() & second.index.streams.keys()):
        ours, theirs = first.index.streams[name], second.index.streams[name]
        if (ours.id, ours.width) != (theirs.id, theirs.width):
            keys = [
                key
                for key in {**ours.settings, **theirs.settings}
                if ours.settings.get(key) != theirs.settings.get(key)
            ]
            shown = (f"{key}: {ours.settings.get(key)!r} against {theirs.settings.get(key)!r}" for key in keys)
            conflicts.append(f"the ids of {name} differ ({', '.join(shown)})")
    for name in sorted(first.records.keys() & second.records.keys()):
        if differing := records.differences(first.records[name], second.records[name]):
            conflicts.append(f"{name} differs in its {differing}")

    def groups(origin: Origin, other: Origin, tested: bool) -> set[str]:
        own = (record for name, record in origin.records.items() if name not in other.records)
        return {record["group"] for record in own if (record["split"] == "test") == tested}

    split = {group for side in (True, False) for group in groups(first, second, side) & groups(second, first, not side)}
    # A dataset's published split may itself cross groups. Merging must not add a crossing.
    if not first.index.dataset == second.index.dataset != "manifest":
        conflicts += [f"group {group!r} would be on both sides of the split" for group in sorted(split)]
    return conflicts


def _assemble(origins: Sequence[Origin], index: Index, destination: str | Path, progress: bool) -> Cache:
    target = open_folder(destination)

    def assemble(name: str) -> None:
        with target.locked(format.folder_name(name)):
            _assemble_recording(origins, index, name, target)

    _check_target(target, index)  # also before the lock, which leaves a file
    with target.locked(INDEX_LOCK):
        _check_target(target, index)
        target.write(format.CACHE_FILE, index.encode())
    pool = ThreadPoolExecutor(4)
    try:
        done = pool.map(assemble, index.expected)
        list(tqdm(done, "copying", len(index.expected), unit=" recordings", disable=not progress))
    finally:
        pool.shutdown(cancel_futures=True)
    return open_cache(destination)


def _check_target(target: Folder, index: Index) -> None:
    """It must be empty or an earlier copy, whose cache.json may be damaged: that is what a second copy is for."""
    names = target.names() - NOT_CONTENT
    try:
        same = not names or (records.read_index(target) == index if format.CACHE_FILE in names else None)
    except DamageError:
        same = None
    if same is None and names - {format.CACHE_FILE} == {"recordings"}:
        same = (target / "recordings").names() <= set(map(format.folder_name, index.expected))
    if not same:
        raise EgocacheError(f"{target}: holds other files or another cache; choose a new folder")


def _assemble_recording(origins: Sequence[Origin], index: Index, name: str, target: Folder) -> None:
    giver = {
        stream: origin
        for stream in index.streams
        for origin in reversed(origins)
        if stream in origin.index.streams and records.is_finished(origin.records.get(name), stream)
    }
    if not giver:
        return
    first = next(iter(giver.values()))
    source_of = dict.fromkeys(records.label_files(first.records[name]), first)
    for stream, origin in giver.items():
        source_of |= dict.fromkeys(records.stream_files(origin.records[name], stream), origin)
    record: Record = first.records[name] | {
        "inputs_id": index.inputs[name],
        "streams": {
            stream: giver[stream].records[name]["streams"][stream] for stream in format.STREAMS if stream in giver
        },
        "files": {file: origin.records[name]["files"][file] for file, origin in source_of.items()},
    }
    folder = records.recording_folder(target, name)
    try:
        there = records.read_record(target, name, index.streams)
    except DamageError:
        there = None
    if there and (differing := records.differences(there, record) or "streams" * bool(there["streams"].keys() - giver)):
        raise EgocacheError(f"{folder}: is there already, and differs in its {differing}; choose a new folder")

    metadata = {}
    for file, origin in source_of.items():
        try:
            data = records.read_listed(folder, record, file)
        except DamageError:
            folder.write(file, data := records.read_listed(records.recording_folder(origin.root, name), record, file))
        if file.endswith("/zarr.json"):
            # zarr would act on whatever is copied into the group's metadata, so it must pass our reader first.
            CachedRecording(folder, record, index.streams).shape(array := file.split("/")[1])
            metadata[array] = json.loads(data)
    group = json.dumps(records.group_metadata(metadata)).encode()
    folder.write(format.GROUP_FILE, group)
    record["files"][format.GROUP_FILE] = records.file_entry(group)
    folder.write(format.RECORDING_FILE, format.encode_json(record))

"""New caches from parts of others. Every file is checked against its hash on the way."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from egocache.errors import EgocacheError, log
from egocache.files.locks import INDEX_LOCK
from egocache.recordings import SPLITS
from egocache.store import format, integrity, metadata, ownership
from egocache.store.folders import Folder, open_destination, open_folder
from egocache.store.metadata import Index, Record
from egocache.store.reader import Cache, CachedRecording, array_metadata, open_cache, read_records
from egocache.terminal.progress import for_each_recording
from egocache.terminal.wording import changes, counted

COPYING_THREADS = 4
MAX_CONFLICTS_SHOWN = 20


@dataclass(frozen=True)
class SourceCache:
    root: Folder
    index: Index
    records: Mapping[str, Record]

    @classmethod
    def open(cls, location: str | Path) -> "SourceCache":
        root = open_folder(location)
        index = metadata.read_index(root)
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
    origin = SourceCache.open(source)
    index = origin.index
    if streams is not None and not (index.streams or index.unknown):
        raise EgocacheError(f"{origin.root}: holds only labels, so leave out --streams")
    _check_choice("--streams", streams, [*index.streams, *index.unknown])
    _check_choice("--split", splits, SPLITS)
    kept = {name: stream for name, stream in index.streams.items() if streams is None or name in streams}
    left_out = {name for name, record in origin.records.items() if record["split"] not in (splits or SPLITS)}
    unknown = {name: fields for name, fields in index.unknown.items() if streams is None or name in streams}
    inputs = {name: id for name, id in index.inputs.items() if name not in left_out}
    index = replace(index, streams=kept, inputs=inputs, unknown=unknown)
    if not index.expected:
        raise EgocacheError(f"{origin.root}: has no recording in {' or '.join(splits or ())}")
    for name in index.expected:
        if not all(metadata.is_finished(origin.records.get(name), stream) for stream in (None, *kept)):
            raise EgocacheError(f"{origin.root}: is unfinished or damaged in {name}; `egocache verify` says more")
    return _assemble([origin], index, destination, progress)


def _check_choice(flag: str, given: Sequence[str] | None, known: Sequence[str]) -> None:
    if given is not None and (not given or set(given) - set(known)):
        raise EgocacheError(f"{flag} {','.join(given)}: choose from {', '.join(known)}")


def merge(caches: Sequence[str | Path], out: str | Path, *, progress: bool = True) -> Cache:
    """Join the recordings and streams of caches that agree on all that they share."""
    if len(caches) < 2:
        raise EgocacheError("give at least two caches to merge")
    origins = list(map(SourceCache.open, caches))
    for number, later in enumerate(origins):
        for earlier in origins[:number]:
            conflicts = _conflicts(earlier, later)
            if conflicts:
                heading = f"{earlier.root} and {later.root} can't be merged:"
                raise EgocacheError("\n  ".join([heading, *conflicts[:MAX_CONFLICTS_SHOWN]]))
    for name in format.KNOWN_STREAMS:
        held = [origin.index.streams[name] for origin in origins if name in origin.index.streams]
        if len(held) > 1 and "code" in held[0].settings and held[0].behaviour is None:
            log.warning(f"an earlier release made the {name} streams, so only their hash shows that one function did")
    merged = _assemble(origins, _merged_index(origins), out, progress)
    unfinished = merged.unfinished()
    if unfinished:
        how_many = counted(len(unfinished), "recording")
        log.warning(f"{merged.path}: a stream is missing in {how_many}, first {unfinished[0]}")
    return merged


def _merged_index(origins: Sequence[SourceCache]) -> Index:
    """Where several caches describe one stream or recording, the first one's description is taken."""
    indices = [origin.index for origin in origins]
    licences = dict.fromkeys(index.licence for index in indices)
    inputs: dict[str, str | None] = dict.fromkeys(sorted({name for index in indices for name in index.expected}))
    for origin in reversed(origins):
        inputs |= {name: record["inputs_id"] for name, record in origin.records.items()}
    return Index(
        dataset=" + ".join(dict.fromkeys(index.dataset for index in indices)),
        synthetic=any(index.synthetic for index in indices),
        licence="; ".join(licence or "unknown for some" for licence in licences) if any(licences) else None,
        streams={name: stream for index in reversed(indices) for name, stream in index.streams.items()},
        inputs=inputs,
        unknown={name: fields for index in reversed(indices) for name, fields in index.unknown.items()},
        commands=tuple(dict.fromkeys(command for index in indices for command in index.commands)),
    )


def _conflicts(first: SourceCache, second: SourceCache) -> list[str]:
    conflicts = []
    for name in sorted(first.index.streams.keys() & second.index.streams.keys()):
        conflicts += _stream_conflicts(first.index.streams[name], second.index.streams[name])
    for name in sorted(first.index.unknown.keys() & second.index.unknown.keys()):
        if first.index.unknown[name]["id"] != second.index.unknown[name]["id"]:
            conflicts.append(f"the ids of {name} differ")
    for name in sorted(first.records.keys() & second.records.keys()):
        differing = metadata.differences(first.records[name], second.records[name])
        if differing:
            conflicts.append(f"{name} differs in its {differing}")
    # A dataset's published split may itself cross groups. Merging must not add a crossing.
    one_published_split = first.index.dataset == second.index.dataset != "manifest"
    if not one_published_split:
        crossing = _tested_and_trained(first, second) | _tested_and_trained(second, first)
        conflicts += [f"group {group!r} would be on both sides of the split" for group in sorted(crossing)]
    return conflicts


def _stream_conflicts(first: format.Stream, second: format.Stream) -> list[str]:
    if first.id == second.id:
        return [f"the {first.name} stream's {cause}" for cause in first.differences(second).values()]
    shown = [
        f"{key}: {first.settings.get(key)!r} against {second.settings.get(key)!r}"
        for key in changes(first.settings, second.settings)
    ]
    return [f"the ids of {first.name} differ ({', '.join(shown)})"]


def _tested_and_trained(testing: SourceCache, training: SourceCache) -> set[str]:
    """The groups that are in test in one cache and outside it in the other. Recordings that both hold don't count."""
    only_testing = [record for name, record in testing.records.items() if name not in training.records]
    only_training = [record for name, record in training.records.items() if name not in testing.records]
    tested = {record["group"] for record in only_testing if record["split"] == "test"}
    trained = {record["group"] for record in only_training if record["split"] != "test"}
    return tested & trained


def _assemble(origins: Sequence[SourceCache], index: Index, destination: str | Path, progress: bool) -> Cache:
    target = open_destination(destination)

    def assemble(name: str) -> None:
        with target.locked(format.folder_name(name)):
            _assemble_recording(origins, index, name, target)

    _check_target(target, index)  # also before the lock, which leaves a file
    with target.locked(INDEX_LOCK):
        _check_target(target, index)
        target.write(format.CACHE_FILE, index.encode())
    for_each_recording("copying", assemble, index.expected, COPYING_THREADS, progress)
    return open_cache(destination)


def _check_target(target: Folder, index: Index) -> None:
    """Accept only an empty folder or an earlier copy. Its cache.json may be damaged, since copying repairs it."""
    there = ownership.existing_index(target)
    if there is not None:
        same = there == index
    else:
        ours = {str(folder) for folder in ownership.recording_folders(target) if ownership.is_our_recording(folder)}
        begun = [name for name in index.expected if str(metadata.recording_folder(target, name)) in ours]
        streams = {*index.streams, *index.unknown}
        same = len(begun) == len(ours) and all(ownership.found_at(target, name, index)[1] <= streams for name in begun)
    if not same:
        raise EgocacheError(f"{target}: holds other files or another cache; choose a new folder")


def _givers(origins: Sequence[SourceCache], index: Index, name: str) -> dict[str, SourceCache]:
    """For each stream that some cache has finished in this recording, the cache to take it from."""
    givers = {}
    known = [stream for stream in format.KNOWN_STREAMS if stream in index.streams]
    for stream in (*known, *index.unknown):
        holders = [origin for origin in origins if stream in origin.index.streams or stream in origin.index.unknown]
        finished = [origin for origin in holders if metadata.is_finished(origin.records.get(name), stream)]
        if finished:
            # We can't tell when a later release's stream is finished, so the fullest one is taken.
            givers[stream] = max(finished, key=lambda origin: len(metadata.stream_files(origin.records[name], stream)))
    return givers


def _assemble_recording(origins: Sequence[SourceCache], index: Index, name: str, target: Folder) -> None:
    givers = _givers(origins, index, name)
    whole = [origin for origin in origins if metadata.is_finished(origin.records.get(name))]
    labels_alone = [origin for origin in whole if not origin.records[name]["streams"]]
    candidates = [*givers.values(), *labels_alone]
    if not candidates:
        return
    first = candidates[0]  # it gives the labels
    source_of = dict.fromkeys(metadata.label_files(first.records[name]), first)
    if not givers:
        source_of[format.GROUP_FILE] = first
    for stream, origin in reversed(givers.items()):
        source_of |= dict.fromkeys(metadata.stream_files(origin.records[name], stream), origin)
    record: Record = first.records[name] | {
        "inputs_id": index.inputs[name],
        "streams": {stream: origin.records[name]["streams"][stream] for stream, origin in givers.items()},
        "files": {file: origin.records[name]["files"][file] for file, origin in source_of.items()},
    }
    if format.SIGNALS in givers:
        record.pop("signals_id", None)
        record |= {key: id for key, id in givers[format.SIGNALS].records[name].items() if key == "signals_id"}
    folder = metadata.recording_folder(target, name)
    there, streams = ownership.found_at(target, name, index)
    differing = metadata.differences(there, record) if there else ""
    if not differing and streams - givers.keys():
        differing = "streams"
    if differing:
        raise EgocacheError(f"{folder}: is there already, and differs in its {differing}; choose a new folder")
    ownership.check_replaceable(folder, there, record)

    for file in sorted(source_of, key=lambda file: file not in ownership.FIRST_FILES):
        if integrity.damage_to(folder, record, file):
            source = metadata.recording_folder(source_of[file].root, name)
            folder.write(file, integrity.read_listed(source, record, file))
    copied = CachedRecording(folder, record, index.streams)
    for array in copied.arrays:
        copied.shape(array)  # which checks its metadata
    group = json.dumps(metadata.group_metadata(array_metadata(folder, record, givers))).encode()
    folder.write(format.GROUP_FILE, group)
    record["files"][format.GROUP_FILE] = integrity.file_entry(group)
    folder.write(format.RECORDING_FILE, format.encode_json(record))

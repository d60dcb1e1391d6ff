"""Entering an extraction's streams and recordings in cache.json."""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from egocache.channels import as_stored
from egocache.errors import EgocacheError, log
from egocache.files.locks import INDEX_LOCK, lock
from egocache.recordings import Dataset, MediaError, Recording
from egocache.store import format
from egocache.store.folders import DamageError, LocalFolder
from egocache.store.format import UNSTATED_SETTINGS, Stream
from egocache.store.matching import mismatches
from egocache.store.metadata import Index, Record, read_index, read_record, stale_streams
from egocache.store.ownership import existing_index, found_at
from egocache.store.sources import HASHING_THREADS, SourceFacts, describe_recording, inputs_id
from egocache.terminal.wording import some_of


def check_destination(root: Path, dataset: Dataset, settings: Mapping[str, Mapping[str, object]]) -> Index | None:
    """The cache already there, if any. Refuses one that differs in its origin, or in any of the given settings."""
    index = existing_index(LocalFolder(root))
    _refuse_links(root)
    if index is None:
        return None
    if (index.dataset, index.synthetic) != (dataset.name, dataset.synthetic):
        kind = f"synthetic {index.dataset}" if index.synthetic else index.dataset
        raise EgocacheError(f"{root}: holds {kind} recordings, and these are not; choose another folder for the cache")
    differences = []
    for name, stream in index.streams.items():
        for key, stored, wanted in mismatches(stream, _wanted_of(stream, dataset, settings.get(name, {}))):
            if key == "recipe":
                raise EgocacheError(
                    f"{root}: was made by a release that computed these features differently, so nothing can be added "
                    "to it. It still opens and trains heads; to extract again, choose another folder for the cache"
                )
            differences.append(f"  {name}.{key}: {stored!r:.80} in the cache, {wanted!r:.80} now")
    if differences:
        heading = f"{root}: was made with other settings; match them or choose another folder for the cache"
        raise EgocacheError("\n".join([heading, *differences]))
    return index


def _refuse_links(root: Path) -> None:
    for parent, folders, files in os.walk(root):
        for name in (*folders, *files):
            path = Path(parent, name)
            if path.is_symlink():
                raise EgocacheError(
                    f"{path}: is a link, and nothing is written through one; copy the cache with `cp -rL`"
                )


def _wanted_of(stream: Stream, dataset: Dataset, asked: Mapping[str, object]) -> dict[str, object]:
    """A stream that isn't asked for now still depends on the recordings' channels and their one kind of box."""
    channel = as_stored(dataset.channel)
    shared: dict[str, object] = {"channel": channel, "boxes": dataset.boxes, "tracker": dataset.tracker}
    wanted = {key: shared[key] for key in shared if key in stream.settings} | dict(asked)
    if asked:
        wanted = UNSTATED_SETTINGS | wanted
    if "channel" in stream.settings:
        wanted["channels"] = dataset.sides if stream.has_sides else dataset.channel_count
    if stream.name == "global" and "weights" in wanted:
        wanted.setdefault("adapter", None)
    return wanted


def require_same_code(root: Path, stored: Mapping[str, Stream], streams: Mapping[str, Stream]) -> None:
    """Refuse a function that is not the one behind the cache's streams, even if only a file that it reads differs."""
    for name, now in streams.items():
        if not now.behaviour:
            continue
        for then in stored.values():
            differing = then.differences(now)
            if then.name == name and "code" in differing:
                problem = "this is other code"
            elif "behaviour" in differing and same_sense(then.name, name):
                problem = f"that {differing['behaviour']}"
            else:
                continue
            raise other_code(root, then, problem)


def same_sense(first: str, second: str) -> bool:
    """Whether one function would make both streams."""
    return first == second or {first, second} == {"visual", "people"}


def other_code(root: Path, stream: Stream, problem: str) -> EgocacheError:
    return EgocacheError(
        f"{root}: its {stream.name} stream was made by {stream.backbone}, and {problem}. Give the function and the "
        "files that it reads as they were then, or choose another folder for the cache with --out"
    )


def unrecorded_notice(stream: Stream, given: str) -> str:
    return (
        f"an earlier release made the {stream.name} stream with {stream.backbone}, and kept no record of what that "
        f"function returned, so {given} is taken to be the same function"
    )


def streams_at(root: Path) -> Mapping[str, Stream]:
    """The streams of the cache there, if there is one."""
    try:
        return read_index(LocalFolder(root)).streams if (root / format.CACHE_FILE).is_file() else {}
    except DamageError:
        return {}


def begun_streams(root: Path, backbone: str, streams: Collection[str]) -> list[Stream]:
    """Those of these streams that a cache there began with this model."""
    return [stream for name, stream in streams_at(root).items() if name in streams and stream.backbone == backbone]


def update_index(root: Path, dataset: Dataset, streams: Mapping[str, Stream]) -> None:
    # Hashing media may take long, so it comes before the lock.
    inputs_ids = {
        recording.id: inputs_id(recording, _stored_sources(root, recording)) for recording in dataset.recordings
    }
    with lock(root, INDEX_LOCK):
        old = check_destination(root, dataset, {name: stream.settings for name, stream in streams.items()})
        stored = old.streams if old else {}
        require_same_code(root, stored, streams)
        _require_same_widths(root, stored, streams)
        inputs = dict.fromkeys(dataset.faults) | inputs_ids
        commands = list(old.commands) if old else []
        if root in dataset.commands:
            commands.append(dataset.commands[root])
        new = Index(
            dataset=dataset.name,
            synthetic=dataset.synthetic,
            licence=dataset.licence,
            streams={**streams, **stored},
            inputs=dict(sorted(inputs.items())),
            unknown=old.unknown if old else {},
            commands=tuple(dict.fromkeys(commands)),
        )
        if old is None:
            _check_orphans(LocalFolder(root), new)
        else:
            _note_dropped(sorted(set(old.expected) - set(inputs)))
        if new != old:  # a command that only resumes is not entered
            LocalFolder(root).write(format.CACHE_FILE, new.encode())


def _require_same_widths(root: Path, stored: Mapping[str, Stream], streams: Mapping[str, Stream]) -> None:
    for name in streams.keys() & stored.keys():
        for _, then, now in mismatches(stored[name], {"width": streams[name].width}):
            raise EgocacheError(f"{root}: its {name} stream has a width of {then}, and would now have {now}")


def _note_dropped(names: Collection[str]) -> None:
    if names:
        log.warning(f"no longer in the input, so taken off the cache's list (the files stay): {some_of(names)}")


def stored_record(root: Path, recording: Recording) -> Record | None:
    """The recording's recording.json, if it has a sound one. Mending a damaged one is the writer's job."""
    try:
        return read_record(LocalFolder(root), recording.id, {})
    except DamageError:
        return None


def _stored_sources(root: Path, recording: Recording) -> list[SourceFacts]:
    record = stored_record(root, recording)
    return record["sources"] if record else []


def outdated_recordings(root: Path, dataset: Dataset) -> dict[str, str]:
    """The cause, for each recording whose stored features no longer follow from the inputs."""

    def cause_for(recording: Recording) -> str | None:
        record = stored_record(root, recording)
        if not record:
            return None
        try:
            now = describe_recording(recording, record["sources"])
        except MediaError:
            return None  # the extraction reports it as this recording's fault
        if recording.annotations.awaits_tracks:
            now["boxes_id"] = record["boxes_id"]
        stale, cause = stale_streams(record, now)
        return cause if stale & record["streams"].keys() else None

    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        causes = zip(dataset.recordings, pool.map(cause_for, dataset.recordings), strict=True)
        return {recording.id: cause for recording, cause in causes if cause}


def _check_orphans(root: LocalFolder, index: Index) -> None:
    """A lost cache.json is written anew only by a command that accounts for all that the recordings hold."""
    for name in index.expected:
        _, held = found_at(root, name, index)
        unknown = sorted(held - set(format.KNOWN_STREAMS))
        if unknown:
            raise EgocacheError(
                f"{root}: lost its cache.json, and holds {unknown[0]} from a later egocache; upgrade to restore it"
            )
        if held - index.streams.keys():
            needed = ",".join(stream for stream in format.KNOWN_STREAMS if stream in held or stream in index.streams)
            raise EgocacheError(f"{root}: lost its cache.json; give --streams {needed} to restore it")

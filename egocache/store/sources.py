"""What a recording was made from."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from egocache import plan
from egocache.channels import as_stored
from egocache.files.hashes import digest, fingerprint, hash_bytes, hash_file
from egocache.files.remembered import once_for_file
from egocache.recordings import MediaError, Recording
from egocache.store import format

HASHING_THREADS = 8
SourceFacts = dict[str, Any]


def _files(recording: Recording) -> list[tuple[str, Path]]:
    audio = [("audio", source.path) for source in recording.audio]
    video = [("video", source.path) for source in recording.video]
    return audio + video


def _glimpse(kind: str, path: Path) -> SourceFacts:
    """What can be known of a file without reading it all. Clips from one archive can share name, size and time."""
    try:
        stat = path.stat()
        glimpse = fingerprint(path)
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None
    return {"kind": kind, "name": path.name, "size": stat.st_size, "mtime_ns": stat.st_mtime_ns, "glimpse": glimpse}


def hash_media(path: Path) -> str:
    """The SHA-256 of a file. It is read again only if it is new to this user, or its change time has moved."""
    try:
        return once_for_file("media", path, "sha256", lambda: hash_file(path))
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None


def boxes_id(recording: Recording) -> str | None:
    boxes = recording.annotations.boxes
    return None if boxes is None else hash_bytes(boxes.tobytes())


def _pooling(recording: Recording) -> str | None:
    if not recording.video:
        return None
    return "whole-frame" if recording.annotations.boxes is None else "boxes"


def glance_at(recording: Recording) -> dict[str, Any]:
    """The part of recording.json that needs no media hashed, with `inputs_id`, a hash of all of it."""
    speech = recording.annotations.speech
    facts = {
        "id": recording.id,
        "split": recording.split,
        "group": recording.group,
        "cutoffs": recording.cutoffs,
        "duration_us": int(recording.duration * plan.MICROSECONDS),
        "sources": [_glimpse(*file) for file in _files(recording)],
        "channel": as_stored(recording.channel),
        "picture": recording.picture and list(recording.picture),
        "wearer": recording.annotations.wearer,
        "speech_id": None if speech is None else digest([list(vars(said).values()) for said in speech]),
        "boxes_id": boxes_id(recording),
        "pooling": _pooling(recording),
    }
    if recording.treatments:
        facts["treatments"] = recording.treatments
    if recording.signals and recording.signals.id:
        facts["signals_id"] = recording.signals.id
    # These are absent where they are empty, so that an earlier release's cache keeps its `inputs_id`.
    for name in format.MAKERS:
        maker = getattr(recording.annotations, name)
        if maker:
            facts[name] = maker
    return facts | {"inputs_id": digest(facts)[:32]}


def describe_recording(recording: Recording, known_sources: list[SourceFacts]) -> dict[str, Any]:
    """Everything in recording.json but the streams and files. `known_sources` are those that it lists now."""
    facts = glance_at(recording)
    paths = [path for _, path in _files(recording)]
    distinct = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        hashes = dict(zip(distinct, pool.map(hash_media, distinct), strict=True))
    sources = []
    for glimpse, path in zip(facts["sources"], paths, strict=True):
        source = glimpse | {"sha256": hashes[path]}
        alike = [known for known in known_sources if glimpse.items() <= known.items()]
        if alike and source not in alike:
            source["edited"] = True
        sources.append(source)
    if any("edited" in source for source in sources):
        # An edit that no glance shows must change this too, or an interrupted update would pass for a finished one.
        facts["inputs_id"] = digest([facts["inputs_id"], list(hashes.values())])[:32]
    media = [recording.cutoffs, recording.picture, [(source["kind"], source["sha256"]) for source in sources]]
    named = [] if sources else [recording.id]  # or any two of one length that lack media would pass for the same
    return facts | {
        "sources": sources,
        "media_id": digest([*media, *recording.treatments, *named]),
        "banner_cut": any(source.banner for source in recording.video),
    }


def inputs_id(recording: Recording, known_sources: list[SourceFacts]) -> str | None:
    """The id that the recording's writer will give it, or None if its media can't be read. New media isn't hashed."""
    try:
        facts = describe_recording(recording, known_sources) if known_sources else glance_at(recording)
    except MediaError:
        return None
    return facts["inputs_id"]


def change_times(recording: Recording) -> dict[Path, int]:
    return {path: path.stat().st_ctime_ns for _, path in _files(recording) if path.exists()}


def check_unchanged(recording: Recording, sources: list[SourceFacts], before: Mapping[Path, int]) -> dict[Path, int]:
    """Returns the files' `change_times`. A new link or new permissions move those too, so the hash decides."""
    now = change_times(recording)
    for (_, path), source in zip(_files(recording), sources, strict=True):
        if path not in now or (now[path] != before.get(path) and hash_media(path) != source["sha256"]):
            raise MediaError(f"{path}: changed while it was being extracted; run the same command again")
    return now

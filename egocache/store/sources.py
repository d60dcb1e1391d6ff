"""What a recording was made from."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from egocache import plan
from egocache.recordings import MediaError, Recording
from egocache.store import format

GLIMPSE_BYTES = 2**16
SourceFacts = dict[str, Any]


def _files(recording: Recording) -> list[tuple[str, Path]]:
    return [("audio", each.path) for each in recording.audio] + [("video", each.path) for each in recording.video]


def _glimpse(kind: str, path: Path) -> SourceFacts:
    """What can be known of a file without reading it all. Clips from one archive can share name, size and time."""
    try:
        stat, digest = path.stat(), hashlib.sha256()
        with path.open("rb") as file:
            for quarter in range(4):
                file.seek(quarter * stat.st_size // 4)
                digest.update(file.read(GLIMPSE_BYTES))
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None
    facts = {"size": stat.st_size, "mtime_ns": stat.st_mtime_ns, "glimpse": digest.hexdigest()[:16]}
    return {"kind": kind, "name": path.name, **facts}


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None


def boxes_id(recording: Recording) -> str | None:
    boxes = recording.annotations.boxes
    return None if boxes is None else hashlib.sha256(boxes.tobytes()).hexdigest()


def glance_at(recording: Recording) -> dict[str, Any]:
    """The part of recording.json that needs no media hashed, with `inputs_id`, a hash of all of it."""
    speech, boxes = recording.annotations.speech, recording.annotations.boxes
    facts = {
        "id": recording.id,
        "split": recording.split,
        "group": recording.group,
        "cutoffs": recording.cutoffs,
        "duration_us": int(recording.duration * plan.MICROSECONDS),
        "sources": [_glimpse(*file) for file in _files(recording)],
        "channel": recording.channel,
        "picture": recording.picture and list(recording.picture),
        "wearer": recording.annotations.wearer,
        "speech_id": None if speech is None else format.digest([list(vars(said).values()) for said in speech]),
        "boxes_id": boxes_id(recording),
        "pooling": None if not recording.video else "whole-frame" if boxes is None else "boxes",
    }
    if recording.treatments:
        facts["treatments"] = recording.treatments
    # These are absent where they are empty, so that an earlier release's cache keeps its `inputs_id`.
    facts |= {name: maker for name in format.MAKERS if (maker := getattr(recording.annotations, name))}
    return facts | {"inputs_id": format.digest(facts)[:32]}


def describe_recording(recording: Recording, known_sources: list[SourceFacts]) -> dict[str, Any]:
    """Everything in recording.json but the streams and files."""
    facts = glance_at(recording)
    placed = list(zip(facts["sources"], (path for _, path in _files(recording)), strict=True))
    hashes = {path: old["sha256"] for new, path in placed for old in known_sources if new.items() <= old.items()}
    unknown = list({path for _, path in placed} - hashes.keys())
    with ThreadPoolExecutor(8) as pool:
        hashes |= zip(unknown, pool.map(_hash_file, unknown), strict=True)
    sources = [source | {"sha256": hashes[path]} for source, path in placed]
    media = [recording.cutoffs, recording.picture, [(source["kind"], source["sha256"]) for source in sources]]
    named = [] if sources else [recording.id]  # or any two of one length that lack media would pass for the same
    return facts | {
        "sources": sources,
        "media_id": format.digest([*media, *recording.treatments, *named]),
        "banner_cut": any(source.banner for source in recording.video),
    }


def check_unchanged(recording: Recording, sources: list[SourceFacts]) -> None:
    for (_, path), source in zip(_files(recording), sources, strict=True):
        stat = path.stat() if path.exists() else None
        if stat is None or (stat.st_size, stat.st_mtime_ns) != (source["size"], source["mtime_ns"]):
            raise MediaError(f"{path}: changed while it was being extracted; run the same command again")

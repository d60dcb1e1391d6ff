"""What a recording was made from, by content."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import Any

from egocache import plan
from egocache.recordings import MediaError, Recording
from egocache.store import format


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_recording(recording: Recording, known_sources: list[dict[str, Any]]) -> dict[str, Any]:
    """Everything in recording.json but the streams and files."""
    known = {tuple(map(s.get, ("kind", "name", "size", "mtime_ns"))): s["sha256"] for s in known_sources}
    placed = [("audio", source) for source in recording.audio] + [("video", source) for source in recording.video]
    try:
        stats = [source.path.stat() for _, source in placed]
        keys = [
            (kind, s.path.name, stat.st_size, stat.st_mtime_ns) for (kind, s), stat in zip(placed, stats, strict=True)
        ]
        unknown = list({source.path for key, (_, source) in zip(keys, placed, strict=True) if key not in known})
        with ThreadPoolExecutor(8) as pool:
            hashes = dict(zip(unknown, pool.map(_hash_file, unknown), strict=True))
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

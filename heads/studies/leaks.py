"""Describes a study's recordings for the check of leaks, before any of their media has been hashed."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from egocache import RecordingLabels
from heads.batches.leaks import Side

OPENING_BYTES = 2**16


def identities_before_extraction(recordings: Mapping[str, RecordingLabels]) -> Side:
    """Each recording's identity, with the path of a file's first copy in place of its hash."""
    originals = _originals(dict.fromkeys(path for recording in recordings.values() for path in recording.files))
    return {
        name: {
            "split": recording.split,
            "group": recording.group,
            "media": f"the media of {name}",
            "sources": [str(originals[path]) for path in recording.files],
        }
        for name, recording in recordings.items()
    }


def _originals(paths: Iterable[Path]) -> dict[Path, Path]:
    """The first of the files that have each one's content. Only those of one size and opening are read further."""
    alike: dict[tuple[int, int], list[Path]] = defaultdict(list)
    originals = {}
    for path in paths:
        with path.open("rb") as file:
            candidates = alike[path.stat().st_size, hash(file.read(OPENING_BYTES))]
        originals[path] = next((other for other in candidates if filecmp.cmp(other, path, shallow=False)), path)
        if originals[path] == path:
            candidates.append(path)
    return originals

"""Describes a study's recordings for the check of leaks, before any of their media has been hashed."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from egocache import RecordingLabels
from egocache.files.hashes import fingerprint
from heads.batches.leaks import Side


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
    """The first of the files that have each one's content. Only those of one size and fingerprint are read whole."""
    alike: dict[tuple[int, str], list[Path]] = defaultdict(list)
    originals = {}
    for path in paths:
        candidates = alike[path.stat().st_size, fingerprint(path)]
        original = next((other for other in candidates if filecmp.cmp(other, path, shallow=False)), path)
        if original == path:
            candidates.append(path)
        originals[path] = original
    return originals

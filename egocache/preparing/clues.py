"""What files' lengths and sound say about whether they were recorded together."""

from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from egocache.errors import EgocacheError
from egocache.media.probe import probe_audio, probe_video
from egocache.preparing.lags import SURE
from egocache.preparing.mixing import Microphone
from egocache.preparing.shared_sound import find_matches

# One conversation's files end within this many seconds of each other, or within this share of their length.
SAME_LENGTH = 1
SAME_LENGTH_SHARE = 0.005
LEAST_SPREAD = 0.25  # of the shorter file; two episodes may share a jingle


class Clues:
    """Without `listens`, no sound is decoded and no files are found to share any."""

    def __init__(self, listens: bool) -> None:
        self._listens = listens
        self._length_of = cache(_length_of)
        self._hear_each_other = cache(_hear_each_other)

    def are_equally_long(self, paths: Iterable[Path]) -> bool:
        """A damaged file counts as any length, so that it stays with the others and is reported with them."""
        lengths = (length for length in map(self._length_of, paths) if length is not None)
        first = next(lengths, 0)
        allowed = max(SAME_LENGTH, SAME_LENGTH_SHARE * first)
        return all(abs(length - first) <= allowed for length in lengths)

    def share_sound(self, paths: Iterable[Path]) -> bool:
        first, *others = paths
        return self._listens and all(self._hear_each_other(first, other) for other in others)

    def are_of_one_time(self, paths: Collection[Path]) -> bool:
        return self.are_equally_long(paths) or self.share_sound(paths)


def _length_of(path: Path) -> float | None:
    """The second at which the file ends by its own clock."""
    try:
        source = (probe_audio(path, 1) or probe_video(path)) if path.is_file() else None
    except EgocacheError:
        return None  # it is reported with its recording
    return float(source.offset + source.end) if source else None


def _hear_each_other(one: Path, other: Path) -> bool:
    try:
        sources = [probe_audio(path, 1) for path in (one, other) if path.is_file()]
        microphones = [Microphone("", (source,), None) for source in sources if source]
        matches = find_matches(microphones)[0, 1] if len(microphones) == 2 else []
    except EgocacheError:
        return False
    if sum(match.strength for match in matches) < SURE:
        return False
    times = [match.time for match in matches]
    return max(times) - min(times) >= LEAST_SPREAD * min(microphone.end for microphone in microphones)

"""Speech intervals to what is forecast: who is active in each of the next ten 200-ms bins."""

from collections.abc import Iterable, Sequence

import numpy as np

from egocache import Speech

CLASSES = ("background", "wearer", "others")
WEARER = CLASSES.index("wearer")
HORIZONS = 10
BINS_PER_SECOND = 5
ROWS_PER_MINUTE = 60 * BINS_PER_SECOND
BIN_MICROSECONDS = 1_000_000 // BINS_PER_SECOND


def activity(speech: Sequence[Speech], wearer: int, bins: int, rule: str) -> np.ndarray:
    """[bins, classes]. Bin b is [0.2 b, 0.2 (b + 1)) s."""
    needed = BIN_MICROSECONDS // 2 if rule == "half" else 1
    own = _spoken((said for said in speech if said.person == wearer), bins) >= needed
    others = _spoken((said for said in speech if said.person != wearer), bins) >= needed
    return np.stack([~own & ~others, own, others], axis=1)


def forecasts(active: np.ndarray) -> np.ndarray:
    """[cutoffs, horizons, classes]. A pair whose bin lies past the end has no class, and doesn't count."""
    ahead = np.arange(1, len(active) + 1)[:, None] + np.arange(HORIZONS)
    return np.pad(active, ((0, HORIZONS), (0, 0)))[ahead]


def _spoken(speech: Iterable[Speech], bins: int) -> np.ndarray:
    """The microseconds of each bin in which at least one of the utterances goes on."""
    covered = np.zeros(bins, np.int64)
    reached = 0
    for said in sorted(speech, key=lambda said: said.start_us):
        start, end = max(reached, said.start_us), min(said.end_us, bins * BIN_MICROSECONDS)
        if start < end:
            first, stop = start // BIN_MICROSECONDS, -(-end // BIN_MICROSECONDS)
            covered[first:stop] += np.diff((np.arange(first, stop + 1) * BIN_MICROSECONDS).clip(start, end))
            reached = end
    return covered

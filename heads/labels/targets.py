"""Turns speech intervals into the targets: who is active in each of the next ten 200-ms bins."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from egocache import Speech
from egocache.constants import CLASSES, HORIZONS, MICROSECONDS, STEPS_PER_SECOND

BACKGROUND = CLASSES.index("background")
WEARER = CLASSES.index("wearer")
OTHERS = CLASSES.index("others")
ROWS_PER_MINUTE = 60 * STEPS_PER_SECOND
BIN_MICROSECONDS = MICROSECONDS // STEPS_PER_SECOND


def activity(speech: Sequence[Speech], wearer: int, bins: int, rule: str) -> np.ndarray:
    """Who is active in each bin, as [bins, classes]. Bin b runs from 0.2 b to 0.2 (b + 1) seconds.

    With the rule "half", speech must fill at least half of a bin. Otherwise any speech in it counts.
    """
    needed = BIN_MICROSECONDS // 2 if rule == "half" else 1
    wearer_speaks = spoken((said for said in speech if said.person == wearer), bins) >= needed
    others_speak = spoken((said for said in speech if said.person != wearer), bins) >= needed
    background = ~wearer_speaks & ~others_speak
    return np.stack([background, wearer_speaks, others_speak], axis=1)


def bins_ahead(active: np.ndarray) -> np.ndarray:
    """The targets, as [cutoffs, horizons, classes]. A bin past the recording's end has no class, and isn't scored.

    Row r is cutoff r + 1, so it gets bins r + 1 to r + 10.
    It is a read-only view in which the rows overlap, so it takes a tenth of the memory of a copy.
    """
    ahead = np.pad(active, ((0, HORIZONS), (0, 0)))[1:]
    return np.lib.stride_tricks.sliding_window_view(ahead, HORIZONS, axis=0).swapaxes(1, 2)


def has_target(targets: Any) -> Any:
    """Which bins lie inside their recording, for an array or a tensor of targets, [..., classes]."""
    return targets.any(-1)


def spoken(speech: Iterable[Speech], bins: int) -> np.ndarray:
    """The microseconds of each bin in which at least one of the utterances goes on."""
    spans = np.array([(0, 0), *((said.start_us, said.end_us) for said in speech)], np.int64).clip(0)
    starts, ends = spans[spans[:, 0].argsort()].T
    reached = np.maximum.accumulate(ends)
    # Each utterance adds only what lies past all earlier ones.
    starts = np.maximum(starts, np.r_[0, reached[:-1]])
    lengths = (ends - starts).clip(0)

    edges = np.arange(bins + 1) * BIN_MICROSECONDS
    latest = starts.searchsorted(edges, "right") - 1  # the last utterance to start by each edge
    still_to_come = (starts[latest] + lengths[latest] - edges).clip(0)
    spoken_by_edge = lengths.cumsum()[latest] - still_to_come
    return np.diff(spoken_by_edge)

"""Finds the mutual pauses, and who speaks after each, as docs/events.md defines them. Times are whole ms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from heads.labels.events import STEP_MS, Span, bridge, others_speech
from heads.labels.targets import HORIZONS
from heads.labels.timelines import Timeline


@dataclass(frozen=True)
class PauseRules:
    """The limits that define a judged pause. Every run records them. A changed number or rule needs a new version."""

    version: int = 1
    wait: int = 200  # the least silence before the judged cutoff, so that the bin before it is empty
    alone: int = 1000  # how long before the pause only one side may have spoken


PAUSE_RULES = PauseRules()
SIDES = {"others": "others", "wearer": "the wearer"}  # who spoke before the pause, and their name in a sentence
PAUSE_EXCLUSIONS = ("pause_short", "pause_overlap", "pause_end", "pause_tie")
PAUSE = np.dtype([("row", int), ("after_wearer", bool), ("wearer_next", bool)])


def find_pauses(timeline: Timeline, segments: Mapping[int, Sequence[Span]]) -> tuple[np.ndarray, dict[str, int]]:
    """The judged pauses, of dtype PAUSE, and how many each rule left out."""
    wearer = segments.get(timeline.wearer, [])
    others = others_speech(segments, timeline.wearer)
    starts = np.array([span.stop for span in bridge([*wearer, *others], 0)], int)
    wearer_last, wearer_next = _around(wearer, starts)
    others_last, others_next = _around(others, starts)
    stops = np.minimum(wearer_next, others_next)
    cutoff = np.ceil((starts + PAUSE_RULES.wait) / STEP_MS).astype(int)  # the one that is judged

    broken = {
        "pause_short": cutoff * STEP_MS >= stops,
        "pause_overlap": np.minimum(wearer_last, others_last) > starts - PAUSE_RULES.alone,
        "pause_end": (cutoff + HORIZONS > timeline.cutoffs) | np.isinf(stops),
        "pause_tie": wearer_next == others_next,
    }
    kept = starts < timeline.cutoffs * STEP_MS
    excluded = {}
    for rule in PAUSE_EXCLUSIONS:  # a pause is counted under the first rule that it breaks
        excluded[rule] = int((kept & broken[rule]).sum())
        kept &= ~broken[rule]

    pauses = np.empty(len(starts), PAUSE)
    pauses["row"] = cutoff - 1
    pauses["after_wearer"] = wearer_last > others_last
    pauses["wearer_next"] = wearer_next < others_next
    return pauses[kept], excluded


def _around(spans: Sequence[Span], times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """When the last span before each of these silent times stopped, and when the next one starts."""
    starts, stops = np.array([(-np.inf, -np.inf), *spans, (np.inf, np.inf)]).T
    following = starts.searchsorted(times)
    return stops[following - 1], starts[following]

"""Wearer scores that need no model. Every table of events shows them, since a head has to beat them."""

import zlib
from collections.abc import Callable

import numpy as np

from heads.labels.events import STEP_MS, Span, others_speech, spans_by_person
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth


def random_scores(timeline: Timeline) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(timeline.id.encode())).random(timeline.cutoffs)


def recency(timeline: Timeline) -> np.ndarray:
    """Higher the more recently the wearer spoke."""
    wearer = spans_by_person(timeline, 0).get(timeline.wearer, [])
    return 1 / (1 + _seconds_since(wearer, timeline.cutoffs))


def silence_timeout(timeline: Timeline) -> np.ndarray:
    """The score is s / (1 + s) after s seconds in which nobody else spoke, so a threshold on it is a timeout."""
    others = others_speech(spans_by_person(timeline, 0), timeline.wearer)
    return 1 - 1 / (1 + _seconds_since(others, timeline.cutoffs))


def _seconds_since(spans: list[Span], cutoffs: int) -> np.ndarray:
    """The seconds since the last speech before each cutoff. The recording's start counts as speech."""
    starts, stops = np.array([(0, 0), *spans]).T
    now = STEP_MS * np.arange(1, cutoffs + 1)
    latest = starts.searchsorted(now) - 1
    return (now - stops[latest]).clip(0) / 1000


CONTROLS: dict[str, Callable[[Timeline], np.ndarray]] = {
    "random": random_scores,
    "recency": recency,
    "silence timeout": silence_timeout,
}
READ_LABELS = {"recency", "silence timeout"}


def control_scores(name: str, truth: Truth) -> np.ndarray:
    return np.concatenate([CONTROLS[name](timeline) for timeline in truth.timelines])

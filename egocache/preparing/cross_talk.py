"""Whose voice a frame holds, when every microphone hears everyone. Arrays are [microphones, frames]."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from egocache.voices.silero import FRAME_SECONDS

MARGIN_DB = 6  # by which a voice must exceed the cross-talk that is expected
RANGE_DB = 25  # a voice this far below a person's loud speech belongs to someone further off


class Echo(NamedTuple):
    """One microphone's sound, which returns in another."""

    source: int
    listener: int
    delay: float  # seconds


def without_cross_talk(levels: np.ndarray, voiced: np.ndarray, on: np.ndarray) -> np.ndarray:
    """Of the voiced frames, those that are louder than anyone else's voice can explain."""
    speaking = voiced.copy()
    loudest = levels.argmax(axis=0)
    for person, level in enumerate(levels):
        leading = voiced[person] & (loudest == person)
        if not leading.any():
            speaking[person] = False
            continue
        # How much fainter this person's voice usually is in each microphone.
        leak = np.array([[_usual(other - level, leading, is_on)] for other, is_on in zip(levels, on, strict=True)])
        unexplained = levels > level + np.minimum(leak + MARGIN_DB, leak / 2)
        unexplained[person] = level > np.percentile(level[leading], 90) - RANGE_DB
        speaking &= unexplained
    return speaking


def echoed_frames(levels: np.ndarray, voiced: np.ndarray, echo: Echo) -> np.ndarray:
    """The frames in which the listener's microphone holds no more than the echo."""
    delay = round(echo.delay / FRAME_SECONDS)
    source = np.pad(levels[echo.source], (delay, 0))[: levels.shape[1]]
    said = np.pad(voiced[echo.source], (delay, 0))[: levels.shape[1]]
    if not said.any():
        return said
    loud = said & (source >= np.median(source[said]))
    leak = np.median(levels[echo.listener, loud] - source[loud])
    return levels[echo.listener] < maximum_filter1d(source, 3) + leak + MARGIN_DB


def _usual(difference: np.ndarray, leading: np.ndarray, is_on: np.ndarray) -> float:
    """A muted microphone says nothing of how much it would hear."""
    heard = leading & is_on
    return float(np.median(difference[heard if heard.any() else leading]))

"""How loud each frame of a microphone is. A mute, a knock or a few other odd seconds don't move the rest."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from egocache.voices.silero import FRAME

STRETCH = 64  # frames, so 2 s; most hold both a syllable and a pause
LIVELY_DB = 6  # a stretch whose quartiles are closer holds no voice
MUTE_DB = 10  # this far under the usual pause, a microphone is off
KNOCK_DB = 10  # this far over the usual loud syllable, a sound is not speech
TIE_DB = 4  # the most by which the louder microphone is favoured
SILENCE = 1e-20


def frame_power(samples: np.ndarray) -> np.ndarray:
    return samples.reshape(-1, FRAME).var(axis=1)  # unlike the mean square, it ignores a recorder's constant offset


def decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(power, SILENCE))


def is_on(power: np.ndarray) -> np.ndarray:
    """The frames in which the microphone is not muted."""
    pauses, _ = _extremes(power)
    return power > np.median(pauses) / 10 ** (MUTE_DB / 10)


def loud_power(power: np.ndarray) -> float:
    _, syllables = _extremes(power)
    limit = np.percentile(syllables, 75) * 10 ** (KNOCK_DB / 10)
    return float(min(limit, np.percentile(power[is_on(power)], 99.5))) if is_on(power).any() else 1.0


def levels_over_noise(powers: Sequence[np.ndarray]) -> np.ndarray:
    """[microphones, frames] in dB over each microphone's own noise, which takes the gains out."""
    noise = np.array([[_noise(power)] for power in powers], np.float32)
    smooth = np.stack([sliding_window_view(np.pad(power, 1, "edge"), 3).mean(axis=1) for power in powers])
    # A microphone that hears only a fainter copy of another would tie with it, so a little of the gain is left in.
    handicap = np.minimum(decibels(noise.max() / noise), TIE_DB)
    return decibels(np.maximum(smooth / noise, 1)) - handicap


def _noise(power: np.ndarray) -> float:
    heard = power[is_on(power)]
    return float(np.percentile(heard, 5)) if len(heard) else SILENCE


def _extremes(power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest power of each stretch in which something is heard."""
    power = power[power > SILENCE]
    if not len(power):
        return np.array([SILENCE]), np.array([SILENCE])
    stretches = sliding_window_view(power, min(STRETCH, len(power)))[:: STRETCH // 8]
    least = stretches.min(axis=1)
    greatest = stretches.max(axis=1)
    lively = np.percentile(stretches, 75, axis=1) > np.percentile(stretches, 25, axis=1) * 10 ** (LIVELY_DB / 10)
    return (least[lively], greatest[lively]) if lively.any() else (least, greatest)

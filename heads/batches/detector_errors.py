"""Gives speech labels the lag and the mistakes of a voice detector, for `--detector-errors`.

A bin's errors depend only on the seed, its place, and the speech up to its end. Lengths are in bins.
"""

from typing import NamedTuple

import numpy as np

from heads.labels.targets import ROWS_PER_MINUTE

# The sizes below are near those that `tests/benchmarks/voices.py` measures for the voices encoder.
LATE_START = 0.4
LATE_STOP = 0.8
ALIKE_CHANCE = 0.02  # that a recording's channels hear alike, so that each side gets half of all speech


class Bursts(NamedTuple):
    """One kind of mistake, which comes at random times."""

    per_minute: float
    mean_length: float


GAPS = Bursts(per_minute=15, mean_length=1.7)  # a pause that the labels run through, or a quiet word
DIPS = Bursts(per_minute=45, mean_length=0.25)  # between two words
FALSE_ALARMS = Bursts(per_minute=5, mean_length=1.2)  # a breath, a laugh or a knock
CROSS_TALK = Bursts(per_minute=4, mean_length=1.5)  # the other side's voice is taken for this side's


def as_detected(shares: np.ndarray, seed: int) -> np.ndarray:
    """What a detector might make of the true shares, [bins, 2].

    Each kind of error gets a strength of its own for the whole recording, from none to twice the usual.
    So a head meets good detectors and bad ones.
    """
    alike, lag, gaps, dips, alarms, cross_talk = np.random.default_rng(seed).spawn(6)
    bins = len(shares)
    late = _delayed(shares, lag)
    heard = late * (1 - _covered(GAPS, bins, gaps)) * (1 - _covered(DIPS, bins, dips))
    if alike.random() < ALIKE_CHANCE:
        return heard.max(1, keepdims=True).repeat(2, axis=1) / 2
    leaked = late[:, ::-1] * _covered(CROSS_TALK, bins, cross_talk)
    return np.max([heard, leaked, _covered(FALSE_ALARMS, bins, alarms)], axis=0)


def _delayed(shares: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Where a share rises or falls, it gets only part of the way."""
    strength = random.uniform(0, 2, size=2)
    before = np.pad(shares, [(1, 0), (0, 0)])[:-1]
    lateness = random.random(shares.shape)
    rising = np.maximum(before, shares - lateness * strength[0] * LATE_START)
    falling = np.minimum(before, shares + lateness * strength[1] * LATE_STOP)
    return np.where(shares > before, rising, falling)


def _covered(kind: Bursts, bins: int, random: np.random.Generator) -> np.ndarray:
    """The share of each bin that lies within a burst, for each side."""
    chance = random.uniform(0, 2) * kind.per_minute / ROWS_PER_MINUTE
    # The draws go bin by bin, so a longer recording begins with the same ones.
    luck, offset, quantile = random.random((bins, 2, 3)).T
    length = np.where(luck < chance, -kind.mean_length * np.log1p(-quantile), 0)
    edges = np.arange(bins)
    ends = np.maximum.accumulate(edges + offset + length, axis=1)
    from_earlier = np.pad(ends, [(0, 0), (1, 0)])[:, :-1] - edges
    begun_here = np.minimum(length, 1 - offset)
    return (from_earlier.clip(0) + begun_here).clip(max=1).T

"""Resampling to 16 kHz that uses no later input."""

import math

import numpy as np
from scipy.signal import firwin, upfirdn

from egocache.plan import SAMPLE_RATE

DELAY_SECONDS = 0.004


class CausalResampler:
    """A linear-phase low-pass filter that is never centred: its whole length lies in the past."""

    def __init__(self, rate: int) -> None:
        common = math.gcd(rate, SAMPLE_RATE)
        self._up, self._down = SAMPLE_RATE // common, rate // common
        taps = 2 * round(DELAY_SECONDS * rate * self._up) + 1
        edge = 0.95 * min(rate, SAMPLE_RATE) / 2
        self._filter = self._up * firwin(taps, edge, window=("kaiser", 8.6), fs=rate * self._up)
        # A whole number of periods, so that every piece starts at phase zero.
        self._history = np.zeros(self._down * math.ceil(taps / (self._up * self._down)), np.float32)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Resample the next piece, which must give a whole number of samples."""
        if self._up == self._down:
            return samples
        joined = np.concatenate([self._history, samples])
        first, stop = (len(part) * self._up // self._down for part in (self._history, joined))
        self._history = joined[-len(self._history) :]
        return upfirdn(self._filter, joined, self._up, self._down)[first:stop].astype(np.float32)

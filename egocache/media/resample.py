"""Resampling that uses no later input."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from egocache.plan import SAMPLE_RATE

DELAY_SECONDS = 0.004


class CausalResampler:
    """A linear-phase low-pass filter that is never centred: its whole length lies in the past.

    It equals SciPy's `firwin` and `upfirdn`, which are slower to run and would add a second to every command's start.
    """

    def __init__(self, rate: int, new_rate: int = SAMPLE_RATE) -> None:
        common = math.gcd(rate, new_rate)
        self._up = new_rate // common
        self._down = rate // common
        taps = 2 * round(DELAY_SECONDS * rate * self._up) + 1
        edge = 0.95 * min(rate, new_rate) / (rate * self._up)  # as a share of the upsampled sound's band
        weights = np.sinc(edge * (np.arange(taps) - taps // 2)) * np.kaiser(taps, 8.6)
        weights = np.pad(self._up * weights / weights.sum(), (0, -taps % self._up))
        # Upsampling puts zeros between the samples, so an output meets only one row of these, oldest sample first.
        self._phases = np.ascontiguousarray(weights.reshape(-1, self._up)[::-1].T)
        self._histories: dict[int, np.ndarray] = {}  # by channel

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Resample the next piece, which must give a whole number of samples. Each channel is resampled alone."""
        if self._up == self._down:
            return samples
        if samples.ndim == 1:
            return self._resample(samples, 0)
        return np.column_stack([self._resample(plane, channel) for channel, plane in enumerate(samples.T)])

    def _resample(self, samples: np.ndarray, channel: int) -> np.ndarray:
        taps = self._phases.shape[1]
        joined = np.concatenate([self._histories.get(channel, np.zeros(taps)), samples])
        self._histories = {**self._histories, channel: joined[len(samples) :]}  # a copy of this object keeps its own
        windows = sliding_window_view(joined, taps)[1:]  # each ends at one of the new samples
        periods = np.empty((len(samples) // self._down, self._up), np.float32)
        for output in range(self._up):
            newest, phase = divmod(output * self._down, self._up)
            periods[:, output] = np.vecdot(windows[newest :: self._down], self._phases[phase])
        return periods.ravel()

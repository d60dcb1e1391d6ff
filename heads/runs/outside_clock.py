"""Places the times of another program's rows on our cutoffs, so that no cutoff gets a later row."""

import numpy as np

from egocache.constants import MICROSECONDS
from heads.labels.targets import BIN_MICROSECONDS

NEAR = 2000  # in microseconds: more than float32 is off by in a recording of four hours
FLOAT32_ERROR = 2e-7  # as a share of the time, after it was computed, rounded and printed


def as_microseconds(seconds: np.ndarray) -> np.ndarray:
    """Whole microseconds, in which a time that only rounding has moved from a cutoff is that cutoff.

    Late in a recording, float32 is off by as much as a clock might be. So its errors are forgiven only if they explain
    every time that is near a cutoff. A clock that really runs late shows that in its first rows.
    """
    times = np.rint(seconds.astype(float) * MICROSECONDS).astype(np.int64)
    error = (times + BIN_MICROSECONDS // 2) % BIN_MICROSECONDS - BIN_MICROSECONDS // 2
    near = np.flatnonzero((error != 0) & (abs(error) < NEAR))
    if (abs(error[near]) <= FLOAT32_ERROR * times[near] + 0.5).all():
        times[near] -= error[near]
    return times


def cutoff_served(times: np.ndarray) -> np.ndarray:
    """The first cutoff at or after each time, where 0.2 s is number 1. By the next one, the row is stale."""
    return -(-times // BIN_MICROSECONDS)

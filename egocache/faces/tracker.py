"""Frames in, one at a time, and the boxes of numbered faces out. Files and live use both go through here."""

import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import numpy as np

from egocache import plan
from egocache.errors import EgocacheError
from egocache.faces.detector import Detector
from egocache.faces.motion import likely_shifts, spectrum
from egocache.faces.tracks import Tracks

LOOKS_PER_SECOND = 3 * plan.SLOTS_PER_SECOND  # so every slot is one of the ticks
MAX_WAIT_US = 200_000  # between looks, when a frame that was waited for comes late
ROUNDING_US = 2
CLOCK_RESTART_US = plan.MICROSECONDS  # a clock that goes back by more starts a new recording, as in LiveFeatures

Boxes = dict[int, tuple[float, float, float, float]]


class FaceTracker:
    """Finds the faces in a recording's frames as they come, and gives each an id that follows it and no other.

    `model` is a copy of YuNet's file. Without it, the file is downloaded from the Hugging Face hub.
    """

    def __init__(self, model: str | Path | None = None) -> None:
        self._detector = Detector(model)
        self.reset()

    def reset(self) -> None:
        """Start a new recording, and forget every face."""
        self._tracks = Tracks()
        self._last_frame_us = self._last_look_us = -CLOCK_RESTART_US
        self._size: tuple[int, int] | None = None  # of the first frame; the model sees any other resized to it
        self._before: np.ndarray | None = None  # the last look's spectrum

    def add_frame(self, picture: np.ndarray | Callable[[], np.ndarray], time: float | Fraction) -> Boxes | None:
        """Each face's x1, y1, x2 and y2 in pixels, by id, or None if this frame is not one that is looked at.

        Give every frame, in order. `picture` is upright RGB bytes [height, width, 3], or a function that gives them
        when needed. `time` is in seconds from the recording's start.
        """
        if not math.isfinite(time):
            raise EgocacheError(f"{time} is not a time in seconds")
        time_us = round(float(time) * plan.MICROSECONDS)
        if not self._looks_at(time_us):
            return None
        picture = np.asarray(picture() if callable(picture) else picture)
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
            raise EgocacheError(f"a frame is {picture.dtype} {picture.shape}, and not uint8 (height, width, 3)")
        self._size = self._size or (picture.shape[0], picture.shape[1])
        small = self._detector.shrink(picture, self._size)
        corners, scores = self._detector.confirmed(small)
        now = spectrum(small)
        before = now if self._before is None else self._before
        shifts = likely_shifts(before, now)
        self._before = now
        # Whole pixels pass through a box file unchanged. Adding zero turns -0 into 0.
        edges = self._size[::-1] * 2  # width, height, width, height
        small_edges = small.shape[1::-1] * 2
        boxes = (corners * edges / small_edges).round().clip(0, edges) + 0.0
        inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
        found = self._tracks.update(time_us / plan.MICROSECONDS, small, corners[inside], scores[inside], shifts)
        return {id: tuple(boxes[inside][index].tolist()) for id, index in found.items()}

    def _looks_at(self, time_us: int) -> bool:
        """Look at the frame that should be the last by the next tick, going by the gap since the frame before.

        At a steady frame rate, that includes the very frame that each slot shows.
        """
        if time_us < self._last_frame_us - CLOCK_RESTART_US:
            self.reset()
        gap = time_us - self._last_frame_us
        if time_us < 0 or gap <= 0:
            return False
        self._last_frame_us = time_us
        tick = -(-(time_us - ROUNDING_US) * LOOKS_PER_SECOND // plan.MICROSECONDS)
        to_tick = tick * plan.MICROSECONDS // LOOKS_PER_SECOND - time_us
        is_last_by_tick = to_tick < gap - ROUNDING_US
        is_overdue = time_us - self._last_look_us > MAX_WAIT_US
        if not (is_last_by_tick or is_overdue):
            return False
        self._last_look_us = time_us
        return True

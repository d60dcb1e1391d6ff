"""Turns forecasts into actions, using a run's thresholds and the waiting times that define events."""

import math

from egocache import EgocacheError
from heads.labels.events import PROTOCOL, STEP_MS
from heads.notices import log
from heads.runs.run import Run


class Controller:
    """Says "enter" for as long as it has the floor, "yield" once when it gives the floor up, and else "listen"."""

    def __init__(self, run: Run, seed: int, recall: int) -> None:
        if recall not in PROTOCOL.recalls:
            raise EgocacheError(f"--recall {recall}: choose from {', '.join(map(str, PROTOCOL.recalls))}")
        self.enter_at: float | None = None
        self.yield_at: float | None = None
        if run.thresholds:
            thresholds = run.thresholds[str(seed)]
            self.enter_at = thresholds[f"entry_{recall}"]
            self.yield_at = self.enter_at if thresholds["yield"] is None else thresholds["yield"]
        if self.enter_at is None:
            cause = f"can't reach a recall of {recall}%" if run.thresholds else "was fitted without --calibrate"
            log.warning(f"{run.path} {cause}, so it gives forecasts and no actions")
        self.reset()

    def reset(self) -> None:
        self._has_floor = False
        self._changed_at = -math.inf  # the cutoff of the last entry or yield

    def act(self, cutoff: int, score: float) -> str | None:
        """`score` is the wearer's, for the 0.2 s after the cutoff with this number."""
        if self.enter_at is None or self.yield_at is None:
            return None
        waited_ms = STEP_MS * (cutoff - self._changed_at)
        # An entry may lead the speech by a second, and the score stays high for a moment after the speech.
        if self._has_floor and waited_ms >= PROTOCOL.lead and score < self.yield_at:
            self._has_floor = False
            self._changed_at = cutoff
            return "yield"
        if not self._has_floor and waited_ms >= PROTOCOL.settling and score >= self.enter_at:
            self._has_floor = True
            self._changed_at = cutoff
        return "enter" if self._has_floor else "listen"

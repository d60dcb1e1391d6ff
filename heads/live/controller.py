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
        self.enter_at = self.yield_at = None
        if run.thresholds:
            own = run.thresholds[str(seed)]
            self.enter_at = own[f"entry_{recall}"]
            self.yield_at = self.enter_at if own["yield"] is None else own["yield"]
        if self.enter_at is None:
            cause = f"can't reach a recall of {recall}%" if run.thresholds else "was fitted without --calibrate"
            log.warning(f"{run.path} {cause}, so it gives forecasts and no actions")
        self.reset()

    def reset(self) -> None:
        self._holding, self._changed = False, -math.inf

    def act(self, cutoff: int, q: float) -> str | None:
        if self.enter_at is None or self.yield_at is None:
            return None
        waited = STEP_MS * (cutoff - self._changed)
        # An entry may lead the speech by a second, and q stays high for a moment after the speech.
        if self._holding and waited >= PROTOCOL.lead and q < self.yield_at:
            self._holding, self._changed = False, cutoff
            return "yield"
        if not self._holding and waited >= PROTOCOL.settling and q >= self.enter_at:
            self._holding, self._changed = True, cutoff
        return "enter" if self._holding else "listen"

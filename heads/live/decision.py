"""What a head says at one cutoff."""

from dataclasses import dataclass

import numpy as np

from heads.labels.targets import BACKGROUND, OTHERS, WEARER

BY_SIDE = [WEARER, OTHERS]


@dataclass(frozen=True)
class Decision:
    """The forecast and the action at one cutoff."""

    time: float  # of the cutoff, on the caller's clock
    forecast: np.ndarray  # [10 horizons, 3]: background, wearer and others. With one microphone, the last two are NaN.
    action: str | None  # "listen", "enter" or "yield"; None unless the run is calibrated and knows the wearer

    @property
    def speech(self) -> np.ndarray:
        """For each horizon, the score that anyone speaks."""
        return 1 - self.forecast[:, BACKGROUND]

    @property
    def one_microphone(self) -> bool:
        """Whether the sound can't say who the wearer is, so that only `speech` is forecast."""
        return bool(np.isnan(self.forecast[0, WEARER]) and np.isfinite(self.forecast[0, BACKGROUND]))

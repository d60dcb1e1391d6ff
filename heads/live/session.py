"""Takes media as it arrives, and gives a decision every 200 ms."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch

import egocache
from egocache import Cutoff, choose_device
from egocache.constants import SAMPLE_RATE
from heads.labels.events import DEFAULT_RECALL
from heads.labels.targets import WEARER
from heads.live.agent import Agent
from heads.live.history import RecentCutoffs
from heads.runs.folder import Run

Time = float | Fraction


@dataclass(frozen=True)
class Decision:
    """The forecast and the action at one cutoff."""

    time: float  # of the cutoff, on the caller's clock
    forecast: np.ndarray  # [10 horizons, 3]: background, wearer and others
    action: str | None  # "listen", "enter" or "yield"; None unless the run is calibrated


class Live:
    """Runs a head on live media. Add each moment's frames and boxes before its sound. Times are in seconds."""

    def __init__(
        self,
        run: Run | str | Path,
        *,
        rate: int = SAMPLE_RATE,
        picture: tuple[int, int] | None = None,
        boxes: bool = False,
        seed: int | None = None,
        recall: int = DEFAULT_RECALL,
        weights: str | Path | None = None,
        adapter: str | Path | None = None,
        device: str | None = None,
    ) -> None:
        """`picture` is the frames' height and width; leave it out for sound alone."""
        self._agent = agent = Agent(run, seed, recall, adapter)
        agent.note_missing(picture is not None, boxes)
        self._device = choose_device(device)
        self._head, self._recent = agent.head.to(self._device), RecentCutoffs(agent.run.settings, agent.shapes)
        self._features = egocache.LiveFeatures(
            agent.streams,
            rate=rate,
            picture=picture,
            boxes=boxes,
            weights=weights,
            adapter=agent.adapter,
            execution=egocache.Execution(devices=[str(self._device)]),
        )

    def add_frame(self, picture: np.ndarray | Callable[[], np.ndarray], time: Time) -> None:
        """Add upright RGB bytes [height, width, 3], or a function that is called for them only if they are needed."""
        self._features.add_frame(picture, time)

    def add_boxes(self, boxes: Mapping[Hashable, Sequence[float]], time: Time) -> None:
        """Add each person's box: x1, y1, x2 and y2 in the picture's pixels."""
        self._features.add_boxes(boxes, time)

    def add_sound(self, samples: np.ndarray, time: Time | None = None, *, skip: bool = False) -> list[Decision]:
        """Add mono samples from `time`, or after the last ones. With `skip`, decide only at block boundaries."""
        return self._decide(self._features.add_sound(samples, time, skip=skip))

    def wait_until(self, time: Time, *, skip: bool = False) -> list[Decision]:
        """Move the clock on where there is no sound."""
        return self._decide(self._features.wait_until(time, skip=skip))

    def reset(self, time: Time = 0) -> None:
        """Start a new recording, whose zero is at this time. A gap of over a second does so by itself."""
        self._features.reset(time)

    @torch.inference_mode()
    def _decide(self, cutoffs: Iterable[Cutoff]) -> list[Decision]:
        decisions, controller = [], self._agent.controller
        for cutoff in cutoffs:
            self._recent.add(cutoff)
            if cutoff.number == 1:
                controller.reset()
            if not cutoff.skipped:
                logits = self._head(self._recent.batch(self._device)).logits
                forecast = self._head.probabilities(logits)[0].cpu().numpy()
                action = controller.act(cutoff.number, float(forecast[0, WEARER]))
                decisions.append(Decision(cutoff.time, forecast, action))
        return decisions

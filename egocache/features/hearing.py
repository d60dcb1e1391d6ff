"""How a model takes a recording's sound: which channels it hears together, and what it remembers."""

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Model
from egocache.errors import log
from egocache.settings import Settings, hears_channels_apart


def as_heard(samples: np.ndarray, settings: Settings) -> list[np.ndarray]:
    """Decoded sound to what one model hears. Where that is several sounds, their vectors stand side by side."""
    if samples.ndim == 1 or release_of(settings).architecture.takes_channels:
        return [samples]
    if hears_channels_apart(settings):
        return list(np.ascontiguousarray(samples.T))
    return [samples.mean(1)]


class Listening:
    """All that an encoder with state remembers of one recording, which is a listener for each sound that it hears."""

    def __init__(self, model: Model, settings: Settings, name: str) -> None:
        count = settings.channels if hears_channels_apart(settings) else 1
        self._listeners = [model.listen() for _ in range(count)]
        self._settings = settings
        self._model = model
        self._name = name
        self._steps_heard = 0
        self._has_warned = False

    def __call__(self, samples: np.ndarray, first_step: int) -> Tensor:
        """The next whole steps of decoded sound to their rows of `audio`."""
        if first_step != self._steps_heard:
            raise ValueError(f"an encoder with state has heard {self._steps_heard} steps, and was given {first_step}")
        self._steps_heard += len(samples) // plan.STEP_SAMPLES
        sounds = as_heard(samples, self._settings)
        rows = [listener(sound) for listener, sound in zip(self._listeners, sounds, strict=True)]
        for doubt in map(self._model.doubt, self._listeners):
            if doubt and not self._has_warned:
                log.warning(f"{self._name}: {doubt}")
                self._has_warned = True
        return torch.cat(rows, 1)

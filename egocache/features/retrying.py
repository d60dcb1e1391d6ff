"""A float16 model that does a call again in float32 if anything in it overflowed."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.interface import Model
from egocache.backbones.transformer.tree import Packer, pack
from egocache.errors import log
from egocache.plan import FramePair, Segment, Sound


def with_retries(model: Model, stateless: Model | None = None) -> Model:
    """Only a float16 model is wrapped, since the check waits for the device.

    `stateless` does the retries, if `model` replays graphs or keeps keys between calls.
    """
    if model.ops.dtype != torch.float16 or isinstance(model, _Retrying):
        return model
    return _Retrying(model, stateless or model)


class _Retrying(Model):
    """Only the results that overflowed are replaced, so a later overflow changes no bit of an earlier row.

    All results are float32, since one that was replaced may not fit float16.
    """

    def __init__(self, model: Model, stateless: Model) -> None:
        self.ops = model.ops
        self._model = model
        self._stateless = stateless
        self.hear = self._hear
        self.see = self._see
        self.think = self._think

    def _hear(self, samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> Sequence[Tensor]:
        lengths: list[int] = []

        def hear(model: Model) -> Tensor:
            heard = model.hear(samples, first_step, sounds)
            lengths[:] = map(len, heard)
            return torch.cat(list(heard))

        return self._finite(hear).split(lengths)

    def _see(self, frames: np.ndarray, first_slot: int, pairs: Sequence[FramePair]) -> Tensor:
        return self._finite(lambda model: model.see(frames, first_slot, pairs))

    def _think(
        self, windows: Sequence[Sequence[Segment]], media: Mapping[Segment, Tensor], layers: int, pack: Packer = pack
    ) -> Tensor:
        return self._finite(lambda model: model.think(windows, media, layers, pack))

    def summarise(self, heard: Sequence[Tensor]) -> Tensor:
        return self._finite(lambda model: model.summarise(heard))

    def _finite(self, call: Callable[[Model], Tensor]) -> Tensor:
        """`call` gives a result for each token, pair of frames or window. Each retry repeats its shapes."""
        results = call(self._model)
        if results.isfinite().all():
            return results.float()
        if not self.ops.has_overflowed:
            log.warning("the model overflowed float16; such rows are made again in float32, which takes longer")
            self.ops.has_overflowed = True
        if len(results) > 1:  # the NaN may have spread to results that don't depend on it
            with self.ops.isolating_overflows():
                results = call(self._stateless)
        with self.ops.in_float32():
            exact = call(self._stateless)
        fits = results.isfinite().flatten(1).all(1)
        return torch.where(fits.view(-1, *(1,) * (results.ndim - 1)), results, exact)

"""Mimi in stock transformers, with SciPy's resampling and no streaming state. It shares no code with the listener."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.stock_encoders import StockEncoder

FRAME_SAMPLES = 960
# A long recording would not fit in memory, so each half of the encoder gives at most so many frames in one pass.
CONVOLVED_FRAMES = 500
ATTENDED_FRAMES = 4000


class StockMimi(StockEncoder):
    @torch.inference_mode()
    def audio_from_start(self, samples: np.ndarray) -> Tensor:
        # Their names and places in the model differ between versions. The decoder's transformer comes later.
        convolutions, transformer = (
            next(module for module in self._model.modules() if type(module).__name__ == name)
            for name in ("MimiEncoder", "MimiTransformerModel")
        )

        def convolve(sound: Tensor) -> Tensor:
            return convolutions(sound.view(1, 1, -1))[0].T

        def attend(frames: Tensor) -> Tensor:
            return transformer(frames[None], use_cache=False)[0][0]

        sound = self._prepare(_at_24_khz(samples), sampling_rate=24_000, return_tensors="pt")["input_values"]
        sound = sound.view(-1, FRAME_SAMPLES).to(self._model.device)
        config = self._model.config
        frames = _in_passes(convolve, sound, CONVOLVED_FRAMES, reach=25)  # a second, of which they need 0.2
        frames = _in_passes(attend, frames, ATTENDED_FRAMES, reach=config.num_hidden_layers * config.sliding_window)
        return frames.reshape(len(samples) // 3200, -1).cpu()


def _at_24_khz(samples: np.ndarray) -> np.ndarray:
    """The filter is 8 ms long, and its delay is not taken out."""
    from scipy.signal import firwin, upfirdn  # it takes a second to import, which the other encoders are spared

    taps = 3 * firwin(385, 7600, window=("kaiser", 8.6), fs=48_000)
    return upfirdn(taps, samples, 3, 2)[: len(samples) * 3 // 2].astype(np.float32)


def _in_passes(run: Callable[[Tensor], Tensor], frames: Tensor, count: int, reach: int) -> Tensor:
    """Each pass begins `reach` frames early, which is further back than any of its outputs depends on."""
    outputs = []
    for start in range(0, len(frames), count):
        lead = min(start, reach)
        outputs.append(run(frames[start - lead : start + count])[lead:])
    return torch.cat(outputs)

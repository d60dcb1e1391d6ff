"""The audio tower, for many short clips at once, each as if alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.qwen.sizes import Sizes
from egocache.backbones.transformer import whisper
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import separate
from egocache.backbones.transformer.whisper import STEP_FRAMES
from egocache.plan import BLOCK_STEPS, Sound

STEP_TOKENS = STEP_FRAMES // 4  # halved by the second convolution, and again by pooling


class AudioTower:
    def __init__(self, load: Loader, sizes: Sizes) -> None:
        self._ops = load.ops
        self._stack = sizes.audio
        self._mels = whisper.Mels(load.ops, sizes.mels)
        self._convolve = whisper.Convolutions(load)
        half = sizes.audio.width // 2
        rates = torch.exp(-math.log(10_000) / (half - 1) * torch.arange(half).float())
        angles = torch.arange(BLOCK_STEPS * STEP_FRAMES // 2)[:, None] * rates
        self._positions = torch.cat([angles.sin(), angles.cos()], dim=1).to(load.ops.device)
        self._layers = whisper.load_layers(load)
        self._norm = load.norm("ln_post", whisper.EPSILON)
        self._projection = load.linear("proj")

    def __call__(self, samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> Sequence[Tensor]:
        """Each sound's tokens, [5 a step, width]. `samples` start at `first_step`."""
        ops = self._ops
        mels = self._mels(samples, first_step, sounds)
        steps = np.array([sound.stop - sound.start for sound in sounds])
        lengths = steps * STEP_FRAMES // 2  # after the convolutions
        is_real = np.arange(mels.shape[1] // 2) < lengths[:, None]
        clip, frame = map(ops.upload, np.nonzero(is_real))
        stream = Residual(self._positions[frame], self._convolve(mels, steps * STEP_FRAMES, clip, frame))
        attend = ops.attention(separate(lengths), self._stack)
        for layer in self._layers:
            stream = layer(ops, stream, attend)
        pooled = stream.total().unflatten(0, (-1, 2)).mean(1)
        tokens = self._projection(self._norm(pooled).to(ops.dtype))
        return tokens.split((steps * STEP_TOKENS).tolist())

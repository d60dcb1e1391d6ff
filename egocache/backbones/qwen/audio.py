"""Log-mel spectra and the audio tower, for many short clips at once, each as if alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.layers import Layer, Stream
from egocache.backbones.qwen.loader import Loader
from egocache.backbones.tree import separate
from egocache.plan import BLOCK_SAMPLES, SAMPLE_RATE, STEP_SAMPLES, Sound

FFT_SIZE, HOP = 400, 160
STEP_FRAMES = STEP_SAMPLES // HOP
STEP_TOKENS = STEP_FRAMES // 4  # halved by the second convolution, and again by pooling
EPSILON = 1e-5


def mel_filters(count: int) -> np.ndarray:
    """Slaney's triangles of equal area, [count, bins]: linear to 1 kHz, which is mel 15, and logarithmic above."""
    mels_per_log = 27 / math.log(6.4)
    mels = np.linspace(0, 15 + mels_per_log * math.log(SAMPLE_RATE / 2 / 1000), count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) / mels_per_log))
    bins = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners], np.float32)


class AudioTower:
    def __init__(self, load: Loader) -> None:
        ops, stack = load.ops, load.sizes.audio
        self._ops, self._head_width = ops, stack.head_width
        self._filters = ops.upload(mel_filters(load.sizes.mels))
        self._window = torch.hann_window(FFT_SIZE, device=ops.device)
        self._first, self._second = load.linear("conv1"), load.linear("conv2")
        half = stack.width // 2
        rates = torch.exp(-math.log(10_000) / (half - 1) * torch.arange(half).float())
        angles = torch.arange(BLOCK_SAMPLES // HOP // 2)[:, None] * rates
        self._positions = torch.cat([angles.sin(), angles.cos()], dim=1).to(ops.device)
        self._layers = load.layers(
            "layers",
            stack.layers,
            lambda layer: Layer(
                stack.heads,
                stack.kv_heads,
                load.norm(f"{layer}.self_attn_layer_norm", EPSILON),
                load.linear(*(f"{layer}.self_attn.{name}_proj" for name in "qkv")),
                load.linear(f"{layer}.self_attn.out_proj"),
                load.norm(f"{layer}.final_layer_norm", EPSILON),
                load.linear(f"{layer}.fc1"),
                load.linear(f"{layer}.fc2"),
            ),
        )
        self._norm, self._projection = load.norm("ln_post", EPSILON), load.linear("proj")

    def __call__(self, samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> Sequence[Tensor]:
        """Each sound's tokens, [5 a step, width]. `samples` start at `first_step`."""
        ops = self._ops
        starts = np.array([sound.start - first_step for sound in sounds])
        steps = np.array([sound.stop - sound.start for sound in sounds])
        longest, lengths = int(steps.max()), ops.upload(steps)[:, None]

        # Zeros after each clip: a frame looks 200 samples ahead, and the clip's maximum sets its floor.
        span = longest * STEP_SAMPLES + FFT_SIZE
        clips = functional.pad(ops.upload(samples), (0, span)).unfold(0, span, STEP_SAMPLES)[ops.upload(starts)]
        clips = torch.where(torch.arange(span, device=ops.device) < lengths * STEP_SAMPLES, clips, 0.0)
        mels = self._log_mels(clips)[:, : longest * STEP_FRAMES]

        inside = (torch.arange(mels.shape[1], device=ops.device) < lengths * STEP_FRAMES)[..., None]
        hidden = functional.gelu(self._first(_neighbours((mels * inside).to(ops.dtype), stride=1))) * inside
        clip, frame = (
            ops.upload(i) for i in np.nonzero(np.arange(mels.shape[1] // 2) < steps[:, None] * STEP_FRAMES // 2)
        )
        stream = Stream(self._positions[frame], functional.gelu(self._second(_neighbours(hidden, 2)[clip, frame])))
        attend = ops.attention(separate(steps * STEP_FRAMES // 2), self._head_width)
        for layer in self._layers:
            stream = layer(ops, stream, attend)
        pooled = stream.total().unflatten(0, (-1, 2)).mean(1)
        return self._projection(self._norm(pooled).to(ops.dtype)).split((steps * STEP_TOKENS).tolist())

    def _log_mels(self, clips: Tensor) -> Tensor:
        """[clips, frames, mels]"""
        spectrum = torch.stft(clips, FFT_SIZE, HOP, window=self._window, return_complex=True)[..., :-1]
        logs = (self._filters @ spectrum.abs().square()).clamp(min=1e-10).log10()
        return ((torch.maximum(logs, logs.amax((1, 2), keepdim=True) - 8) + 4) / 4).transpose(1, 2)


def _neighbours(frames: Tensor, stride: int) -> Tensor:
    """A width-3 convolution's inputs. A matrix product avoids cuDNN, which tunes by shape and rounds float32."""
    return functional.pad(frames, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)

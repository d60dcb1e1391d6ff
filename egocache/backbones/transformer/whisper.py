"""What both audio towers take from Whisper: log-mel spectra, two convolutions and the layers."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.transformer.loader import LayerKeys, Loader
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.residual import Residual
from egocache.plan import SAMPLE_RATE, STEP_SAMPLES, Sound

FFT_SIZE = 400
HOP = 160
STEP_FRAMES = STEP_SAMPLES // HOP
EPSILON = 1e-5
KEYS = LayerKeys("self_attn_layer_norm", "self_attn.{}_proj", "self_attn.out_proj", "final_layer_norm", "")


def mel_filters(count: int) -> np.ndarray:
    """Slaney's triangles of equal area, [count, bins]: linear to 1 kHz, which is mel 15, and logarithmic above."""
    mels_per_log = 27 / math.log(6.4)
    mels = np.linspace(0, 15 + mels_per_log * math.log(SAMPLE_RATE / 2 / 1000), count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) / mels_per_log))
    bins = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners], np.float32)


class Spectra:
    """Samples [..., samples] to the log10 of their mel energies [..., mels, frames]."""

    def __init__(self, ops: Ops, count: int) -> None:
        self._filters = ops.upload(mel_filters(count))
        self._window = torch.hann_window(FFT_SIZE, device=ops.device)

    def __call__(self, clips: Tensor, centred: bool) -> Tensor:
        spectrum = torch.stft(clips, FFT_SIZE, HOP, window=self._window, center=centred, return_complex=True)[..., :-1]
        return (self._filters @ spectrum.abs().square()).clamp(min=1e-10).log10()


class Mels:
    """Whisper's own, whose floor lies eight powers of ten below each clip's maximum."""

    def __init__(self, ops: Ops, count: int) -> None:
        self._ops = ops
        self._spectra = Spectra(ops, count)

    def __call__(self, samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> Tensor:
        """[sounds, frames of the longest, mels], each as if alone. `samples` start at `first_step`."""
        ops = self._ops
        starts = np.array([sound.start - first_step for sound in sounds])
        steps = np.array([sound.stop - sound.start for sound in sounds])
        longest = int(steps.max())
        lengths = ops.upload(steps)[:, None]
        # Zeros after each clip: a frame looks 200 samples ahead, and the clip's maximum sets its floor.
        size = longest * STEP_SAMPLES + FFT_SIZE
        clips = functional.pad(ops.upload(samples), (0, size)).unfold(0, size, STEP_SAMPLES)[ops.upload(starts)]
        clips = torch.where(torch.arange(size, device=ops.device) < lengths * STEP_SAMPLES, clips, 0.0)
        logs = self._spectra(clips, centred=True)
        floored = torch.maximum(logs, logs.amax((1, 2), keepdim=True) - 8)
        return ((floored + 4) / 4).transpose(1, 2)[:, : longest * STEP_FRAMES]


class Convolutions:
    def __init__(self, load: Loader) -> None:
        self._ops = load.ops
        self._first = load.linear("conv1")
        self._second = load.linear("conv2")

    def __call__(self, mels: Tensor, lengths: np.ndarray, clip: Tensor, frame: Tensor) -> Tensor:
        """The chosen frames, at half the rate, of clips [clips, frames, mels] that end at `lengths`."""
        ops = self._ops
        inside = (torch.arange(mels.shape[1], device=ops.device) < ops.upload(lengths)[:, None])[..., None]
        hidden = functional.gelu(self._first(_neighbours((mels * inside).to(ops.dtype), stride=1))) * inside
        return functional.gelu(self._second(_neighbours(hidden, 2)[clip, frame]))


def _neighbours(frames: Tensor, stride: int) -> Tensor:
    """A width-3 convolution's inputs. A matrix product avoids cuDNN, which tunes by shape and rounds float32."""
    return functional.pad(frames, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)


def load_layers(load: Loader) -> list[Callable[..., Residual]]:
    stack = load.sizes.audio
    return load.layers("layers", stack.layers, lambda name: load.layer(name, stack, KEYS, EPSILON))

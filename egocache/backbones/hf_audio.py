"""An audio encoder of transformers. A row is the mean of those of a layer's states that hold the window's sound."""

import inspect
import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.choice import ModelSettings
from egocache.backbones.hf import HubEncoder
from egocache.backbones.interface import Reference
from egocache.backbones.rows import Picture
from egocache.backbones.stock_encoders import StockHubAudio, seeded
from egocache.errors import EgocacheError
from egocache.files import remembered
from egocache.plan import SAMPLE_RATE, STEP_SAMPLES

CPU = torch.device("cpu")
LONG_SAMPLES = 40 * SAMPLE_RATE  # more than any processor pads to
# For a model whose rows once held padding, chance or the rest of their batch. All others still give recipe 1.
CORRECTED_RECIPE = 2


class HubAudio(HubEncoder):
    towers = ("audio_model", "audio_tower", "audio_encoder")

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._sounding: dict[int, Tensor | None] = {}  # the states to average, by the window's length

    def measure(self, pictures: Collection[Picture | None]) -> None:
        super().measure(pictures)
        conditions = self._conditions()
        self.recipe = remembered.recall("recipes", conditions) if conditions else None
        if self.recipe is None:
            self.recipe = CORRECTED_RECIPE if self._needs_correction() else 1
            if conditions:
                remembered.remember("recipes", conditions, self.recipe)

    def _try_on(self, pictures: Sequence[Picture | None]) -> None:
        if self._window > 1:
            self._require_whole_window()
        super()._try_on(pictures)
        self._require_independent(None)

    def _require_whole_window(self) -> None:
        """Some processors cut a long window short, and would drop the very sound before the cutoff."""
        window = _noise(round(self._window * SAMPLE_RATE), 0)
        whole = self._prepare([window])
        for end in (slice(STEP_SAMPLES), slice(-STEP_SAMPLES, None)):
            changed = window.copy()
            changed[end] = changed[end][::-1]
            if all(torch.equal(value, whole[name]) for name, value in self._prepare([changed]).items()):
                raise EgocacheError(
                    f"--audio-window {self._window}: is more than {self.name} takes, since its processor cuts off a "
                    "part of it. Give a shorter window"
                )

    def _needs_correction(self) -> bool:
        """Whether the plain mean, after a plain call of the processor on a batch, would give other rows than ours."""
        if self._options or self._states_with_sound(SAMPLE_RATE) is not None:
            return True
        windows = [_noise(SAMPLE_RATE, seed) for seed in (0, 1)]
        rate = self._processor.sampling_rate
        with self._files.blamed("prepare sound for it"), seeded(1):
            plain = self._processor(list(map(self._resample, windows)), sampling_rate=rate, return_tensors="pt")
        ours = self._prepare(windows)
        return not all(torch.allclose(ours[name].float(), plain[name].float(), 1e-4, 1e-4) for name in ours)

    @cached_property
    def _options(self) -> dict[str, Any]:
        """CLAP repeats a window to fill 10 s, but would fill what is left over with silence."""
        from transformers import ClapFeatureExtractor

        return {"padding": "repeat"} if isinstance(self._processor, ClapFeatureExtractor) else {}

    def _resample(self, window: np.ndarray) -> np.ndarray:
        from scipy.signal import resample_poly  # only here, so that a finished cache doesn't wait for it

        return resample_poly(window, self._processor.sampling_rate, SAMPLE_RATE).astype(np.float32)

    def _prepare(self, windows: list[np.ndarray]) -> dict[str, Tensor]:
        """The processor gets each window alone, because some treat a window by what else is in its batch."""
        rate = self._processor.sampling_rate
        prepared = []
        for window in map(self._resample, windows):
            with self._files.blamed("prepare sound for it"), seeded(0):
                prepared.append(self._processor(window, sampling_rate=rate, return_tensors="pt", **self._options))
        return {name: torch.cat([inputs[name] for inputs in prepared]) for name in prepared[0]}

    def _encode_alike(self, batch: list[np.ndarray], device: torch.device) -> Tensor:
        states = _as_sequence(self._states(self._prepare(batch), device, self._layer))
        # Whisper's processor pads every window to 30 s, and only the first frames hold the sound.
        padded = getattr(self._processor, "n_samples", None)
        if padded:
            heard = len(batch[0]) * self._processor.sampling_rate / SAMPLE_RATE
            return states[:, : math.ceil(states.shape[1] * heard / padded)].mean(1)
        kept = self._states_with_sound(len(batch[0]), device)
        if kept is None:
            return states.mean(1)
        if len(kept) != states.shape[1] or not kept.any():
            raise EgocacheError(
                f"{self.name}: its processor pads a window, and the states of the sound can't be told from those of "
                "the padding. You can call it from a function of your own"
            )
        return states[:, kept.to(device)].mean(1)

    def _states_with_sound(self, length: int, device: torch.device = CPU) -> Tensor | None:
        """A mask of the states that are made from sound alone. None where the processor adds no padding."""
        if length not in self._sounding:
            self._sounding[length] = self._find_states_with_sound(length, device)
        return self._sounding[length]

    def _find_states_with_sound(self, length: int, device: torch.device) -> Tensor | None:
        """A state of layer 0 counts if other sound changes it, and other padding doesn't."""
        if self._options or getattr(self._processor, "n_samples", None):
            return None
        taken = inspect.signature(self._encoder.forward).parameters
        first, second = (self._prepare([_noise(length, seed)]) for seed in (0, 1))
        name = next(name for name in first if name in taken and first[name].is_floating_point())
        shortest, longer = (self._prepare([_noise(size, 0)])[name] for size in (STEP_SAMPLES, SAMPLE_RATE))
        if shortest.shape != longer.shape:
            return None
        # Some values never change, such as an empty mel band. Padding is what only a longer sound would change.
        full, other_full = (self._prepare([_noise(LONG_SAMPLES, seed)])[name] for seed in (0, 1))
        padding = first[name] == second[name]
        if full.shape == padding.shape:
            padding &= full != other_full
        if not padding.any():
            return None
        other_padding = first | {name: first[name] + padding}
        states, other_sound, padded_otherwise = (
            _as_sequence(self._states(inputs, device, 0))[0].cpu() for inputs in (first, second, other_padding)
        )
        return (states != other_sound).any(1) & (states == padded_otherwise).all(1)

    def _reference(self, device: torch.device) -> Reference:
        def states_with_sound(length: int) -> Tensor | None:
            return self._states_with_sound(length, device)

        return StockHubAudio(self._processor, self._options, self._encoder.to(device), self._layer, states_with_sound)


def _as_sequence(states: Tensor) -> Tensor:
    """A map of [batch, width, bands, frames] becomes [batch, states, width], as a transformer's states are."""
    return states.flatten(2).mT if states.ndim == 4 else states


def _noise(length: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-0.5, 0.5, length).astype(np.float32)

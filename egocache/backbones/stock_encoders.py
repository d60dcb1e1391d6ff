"""The local encoders' references. They share no preprocessing, windowing or pooling with `encoders`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.interface import NO_PAST, Past, Reference
from egocache.backbones.rows import Picture


class StockEncoder(Reference):
    """It takes one window at a time, through the checkpoint's own processor."""

    processor = "AutoFeatureExtractor"

    def __init__(self, folder: Path, model: Any, window: float = 1) -> None:
        import transformers

        self._window = window  # in seconds
        self._model = model
        self._prepare = getattr(transformers, self.processor).from_pretrained(folder)


class StockWav2vec2Mean(StockEncoder):
    @torch.inference_mode()
    def audio(self, samples: np.ndarray, past: Past = NO_PAST) -> Tensor:
        sound = self._prepare(samples, sampling_rate=16_000, return_tensors="pt")["input_values"]
        return self._row(self._model.feature_extractor(sound.to(self._model.device))[0].T.cpu())

    def _row(self, frames: Tensor) -> Tensor:
        return frames.mean(0)


class StockWav2vec2(StockWav2vec2Mean):
    def _row(self, frames: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(frames[:1]), frames])[-10:].flatten()


class StockWhisper(StockEncoder):
    @torch.inference_mode()
    def audio(self, samples: np.ndarray, past: Past = NO_PAST) -> Tensor:
        """Whisper's forward pass insists on 30 s, so its parts are run on one window."""
        length = round(16_000 * self._window)
        mels = self._prepare(samples, sampling_rate=16_000, max_length=length, return_tensors="pt")["input_features"]
        encoder = self._model.encoder
        states = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(mels.to(self._model.device))))).mT
        states = states + encoder.embed_positions.weight[: round(50 * self._window)]
        for layer in encoder.layers:
            states = layer(states, None)
        return encoder.layer_norm(states)[0, : len(samples) // 320].mean(0).cpu()


class StockResnet(StockEncoder):
    """Its own processor would crop the picture, so it can't check our choice of frame size."""

    processor = "AutoImageProcessor"

    @torch.inference_mode()
    def visual(self, frame: np.ndarray) -> Tensor:
        pixels = self._prepare(frame, do_resize=False, input_data_format="channels_last", return_tensors="pt")
        return self._model(pixels["pixel_values"].to(self._model.device)).last_hidden_state[0].movedim(0, -1).cpu()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A processor may add dither, or choose a crop, with the global generators. They are restored afterwards."""
    before = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(before)


class StockHubAudio(Reference):
    """One window at a time, with no batch round it. It is told which states hold sound, for a window's length."""

    def __init__(
        self,
        processor: Any,
        options: dict[str, Any],
        model: Any,
        layer: int | None,
        states_with_sound: Callable[[int], Tensor | None],
    ) -> None:
        self._prepare = processor
        self._options = options
        self._model = model
        self._layer = layer
        self._states_with_sound = states_with_sound

    @torch.inference_mode()
    def audio(self, samples: np.ndarray, past: Past = NO_PAST) -> Tensor:
        from scipy.signal import resample_poly  # it takes a second to import, which the other encoders are spared

        rate = self._prepare.sampling_rate
        sound = samples if rate == 16_000 else resample_poly(samples, rate, 16_000).astype(np.float32)
        with seeded(0):
            inputs = self._prepare(sound, sampling_rate=rate, return_tensors="pt", **self._options)
        states = _alone(self._model, inputs, self._layer)
        if states.ndim == 3:
            states = states.flatten(1).T
        kept = self._states_with_sound(len(samples))
        if kept is not None:
            return states[kept].mean(0)
        share = len(sound) / (getattr(self._prepare, "n_samples", None) or len(sound))
        return states[torch.arange(len(states)) < share * len(states) - 1e-3].mean(0)


class StockHubVisual(Reference):
    """One frame at a time. It is told the grid, since transformers has no general way to say what that is."""

    def __init__(self, processor: Any, model: Any, layer: int | None, grid: Callable[[Picture], Any]) -> None:
        self._prepare = processor
        self._model = model
        self._layer = layer
        self._grid = grid

    @torch.inference_mode()
    def visual(self, frame: np.ndarray) -> Tensor:
        from transformers import ViTImageProcessor

        planes = torch.from_numpy(frame).movedim(-1, 0)
        options: dict[str, Any] = {"input_data_format": "channels_first"}
        height, width = self._prepare(planes, **options)["pixel_values"][0].shape[1:]
        resize = ViTImageProcessor(size={"height": height, "width": width}, do_rescale=False, do_normalize=False)
        resize.resample = getattr(self._prepare, "resample", None) or resize.resample
        small = resize(planes, **options)["pixel_values"][0]
        options |= dict.fromkeys(("do_resize", "do_center_crop", "do_pad"), False)
        states = _alone(self._model, self._prepare(small, return_tensors="pt", **options), self._layer)
        rows, columns = self._grid(frame.shape[:2])
        if states.ndim == 2:
            return states[len(states) - rows * columns :].reshape(rows, columns, -1)
        return states.permute(1, 2, 0) if states.shape[1:] == (rows, columns) else states


def _alone(model: Any, inputs: Any, layer: int | None) -> Tensor:
    taken = inspect.signature(model.forward).parameters
    arguments = {name: value.to(next(model.parameters()).device) for name, value in inputs.items() if name in taken}
    output = model(**arguments, output_hidden_states=True, return_dict=True)
    return (output.last_hidden_state if layer is None else output.hidden_states[layer])[0].cpu()

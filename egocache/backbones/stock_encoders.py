"""The local encoders' references. They share no preprocessing, windowing or pooling with `encoders`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.interface import NO_PAST, Past, Reference


class StockEncoder(Reference):
    """It takes one window at a time, through the checkpoint's own processor."""

    processor = "AutoFeatureExtractor"

    def __init__(self, folder: Path, model: Any) -> None:
        import transformers

        self._model, self._prepare = model, getattr(transformers, self.processor).from_pretrained(folder)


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
        """Whisper's forward pass insists on 30 s, so its parts are run on one second."""
        mels = self._prepare(samples, sampling_rate=16_000, max_length=16_000, return_tensors="pt")["input_features"]
        encoder = self._model.encoder
        states = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(mels.to(self._model.device))))).mT
        states = states + encoder.embed_positions.weight[:50]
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

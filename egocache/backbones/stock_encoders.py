"""The local encoders' reference: one window at a time, through each checkpoint's own processor."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.interface import NO_PAST, Past, Picture


class StockEncoder:
    """It shares no preprocessing, windowing or pooling with `encoders`."""

    def __init__(self, name: str, folder: Path, model: Any) -> None:
        from transformers import AutoFeatureExtractor, AutoImageProcessor

        self._name, self._model = name, model
        self._prepare = (AutoImageProcessor if name == "resnet50" else AutoFeatureExtractor).from_pretrained(folder)

    def at_cutoff(self, *_: Any, **__: Any) -> Tensor:
        raise NotImplementedError("a local encoder has no global stream")

    def frame_size(self, picture: Picture, frame_tokens: int) -> None:
        """Its own processor would crop the picture, so ours is a choice that it can't check."""

    @torch.inference_mode()
    def audio(self, samples: np.ndarray, past: Past = NO_PAST) -> Tensor:
        if self._name == "whisper":
            return self._whisper(samples).mean(0).cpu()
        sound = self._prepare(samples, sampling_rate=16_000, return_tensors="pt")["input_values"]
        frames = self._model.feature_extractor(sound.to(self._model.device))[0].T.cpu()
        if self._name == "wav2vec2-mean":
            return frames.mean(0)
        return torch.cat([torch.zeros_like(frames[:1]), frames])[-10:].flatten()

    def _whisper(self, samples: np.ndarray) -> Tensor:
        """Its forward pass insists on 30 s, so its parts are run on one second."""
        mels = self._prepare(samples, sampling_rate=16_000, max_length=16_000, return_tensors="pt")["input_features"]
        encoder = self._model.encoder
        states = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(mels.to(self._model.device))))).mT
        states = states + encoder.embed_positions.weight[:50]
        for layer in encoder.layers:
            states = layer(states, None)
        return encoder.layer_norm(states)[0, : len(samples) // 320]

    @torch.inference_mode()
    def visual(self, frame: np.ndarray) -> Tensor:
        pixels = self._prepare(frame, do_resize=False, input_data_format="channels_last", return_tensors="pt")
        return self._model(pixels["pixel_values"].to(self._model.device)).last_hidden_state[0].movedim(0, -1).cpu()

"""The `voices` encoder, which is the detector in `egocache/voices/` as a model. It always runs on the CPU."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.choice import ModelSettings, release_of
from egocache.backbones.interface import Model, Reference, Weights
from egocache.backbones.transformer.ops import Ops
from egocache.files.hashes import hash_file
from egocache.voices.detector import Detector
from egocache.voices.silero import Silero, StockSilero

NEEDED_BY = "the voices encoder"
ALIKE = (
    "the wearer's channel and another hold one signal, or hear every voice about equally, as a camera's two channels "
    "do. They can't tell who speaks, so half of that speech is given to each side. If this is one microphone, choose "
    "one channel"
)


class Voices(Weights):
    reference_name = "Silero"

    def __init__(self, settings: ModelSettings) -> None:
        self._silero = Silero(NEEDED_BY)
        self.width = settings.channels

    def origin(self, settings: ModelSettings) -> tuple[str | None, str | None]:
        return self._silero.name, release_of(settings).licence

    def identities(self, streams: Collection[str]) -> dict[str, dict[str, Any]]:
        return {stream: {"weights": hash_file(self._silero.file)[:32]} for stream in streams}

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        return _Model(self._silero, ops)

    def _reference(self, device: torch.device) -> Reference:
        return _FromTheStart()

    @contextmanager
    def reference(self, device: torch.device) -> Iterator[Reference]:
        yield self._reference(device)  # with no need to import transformers


class _Listener:
    def __init__(self, silero: Silero, ops: Ops) -> None:
        self.detector = Detector(silero)
        self._ops = ops

    def __call__(self, samples: np.ndarray, /) -> Tensor:
        return self._ops.upload(self.detector(samples))


class _Model(Model):
    def __init__(self, silero: Silero, ops: Ops) -> None:
        self.ops = ops
        self.listen = partial(_Listener, silero, ops)

    def doubt(self, listener: Any) -> str | None:
        return ALIKE if listener.detector.hears_alike else None


class _FromTheStart(Reference):
    """A new detector hears the sound at once, with Silero's own streaming model in place of the one that we run."""

    def __init__(self) -> None:
        self._silero = StockSilero(NEEDED_BY)

    def audio_from_start(self, samples: np.ndarray) -> Tensor:
        return torch.from_numpy(Detector(self._silero)(samples))

"""What an extraction asks of any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.transformer.ops import Ops
from egocache.plan import FramePair, Segment, Sound
from egocache.settings import Settings, release_of

if TYPE_CHECKING:
    from egocache.backbones.transformer.language import LanguageModel

Picture = tuple[int, int]  # height and width


class Model:
    """On one device. It holds only what its streams need."""

    ops: Ops
    # Samples from a step on, to each sound's tokens [tokens, width], as if it were alone.
    hear: Callable[[np.ndarray, int, Sequence[Sound]], Sequence[Tensor]]
    # Frames from a slot on, to each pair's tokens [pairs, rows, columns, width], as if it were alone.
    see: Callable[[np.ndarray, int, Sequence[FramePair]], Tensor]
    # Windows and their media's tokens, to the last so many states at each readout [windows, layers, width].
    think: Callable[[Sequence[Sequence[Segment]], Mapping[Segment, Tensor], int], Tensor]
    language: "LanguageModel"  # the one that it thinks with
    hears_by_the_clock = False  # whether `hear` depends on how far into the recording a sound lies

    def summarise(self, heard: Sequence[Tensor]) -> Tensor:
        """The rows of `audio`."""
        return torch.stack([tokens.mean(0, dtype=torch.float32) for tokens in heard])


class Past(NamedTuple):
    """What came before the media that a reference is given."""

    steps: int = 0  # since the recording's start
    sound: np.ndarray = np.zeros(0, np.float32)  # the last of it, as far back as the model hears


NO_PAST = Past()


class Reference(Protocol):
    """Stock transformers in float32, a pass a row. Media start at a block, and frames are resized."""

    def at_cutoff(
        self,
        samples: np.ndarray,
        frames: np.ndarray | None,
        cutoff: int,
        context: int,
        refresh: str,
        layers: int,
        query: Sequence[int],
        past: Past,
    ) -> Tensor: ...

    def audio(self, samples: np.ndarray, past: Past) -> Tensor: ...

    def frame_size(self, picture: Picture, frame_tokens: int) -> Picture | None:
        """What the model's own processor resizes a picture to. None where it has no rule for it."""

    def visual(self, frame: np.ndarray) -> Tensor: ...


class Weights(ABC):
    """Checked, but not yet read."""

    random = False
    width: int  # of its vectors
    depth = 0  # how many hidden states it has

    def tokenize(self, text: str) -> list[int]:
        return []

    def choose_ops(self, device: torch.device, dtype: torch.dtype, plain: bool) -> Ops:
        return Ops(device, dtype)

    @abstractmethod
    def identities(self, streams: Collection[str]) -> dict[str, dict[str, Any]]:
        """For each stream, the entries of its settings that hash the weights and arithmetic behind it."""

    @abstractmethod
    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model: ...

    @abstractmethod
    def reference(self, device: torch.device) -> AbstractContextManager[Reference]: ...


def open_weights(settings: Settings) -> Weights:
    """Of settings that name one model. It is downloaded unless they give a folder."""
    module = import_module(f"egocache.backbones.{release_of(settings).architecture.module}")
    weights: Weights = module.open_weights(settings)
    return weights

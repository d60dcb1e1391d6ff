"""What an extraction asks of any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.choice import ModelSettings, release_of
from egocache.backbones.rows import Grid, Picture
from egocache.backbones.transformer.language import LanguageModel
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.tree import Packer
from egocache.devices import without_cudnn
from egocache.plan import FramePair, Segment, Sound


class Think(Protocol):
    def __call__(
        self, windows: Sequence[Sequence[Segment]], media: Mapping[Segment, Tensor], layers: int, pack: Packer = ...
    ) -> Tensor:
        """The last so many states at each window's readout, [windows, layers, width]. `pack` lays out the prompts."""


class Listener(Protocol):
    """All that an encoder with state remembers of one recording. It shares nothing that changes with any other."""

    def __call__(self, samples: np.ndarray, /) -> Tensor:
        """The next whole steps of sound to their rows of `audio`, [steps, width], however the steps are grouped.

        The sound is [samples], or [samples, channels] where several are chosen and the model's row takes channels.
        """


class Model:
    """A model loaded on one device. It holds only the parts that its streams need."""

    ops: Ops
    # Samples from a step on, to each sound's tokens [tokens, width], as if it were alone.
    hear: Callable[[np.ndarray, int, Sequence[Sound]], Sequence[Tensor]]
    listen: Callable[[], Listener]  # in place of `hear`, where its row has state: a listener that has heard nothing
    # Frames from a slot on, to each pair's tokens [pairs, rows, columns, width], as if it were alone.
    see: Callable[[np.ndarray, int, Sequence[FramePair]], Tensor]
    think: Think
    language: LanguageModel  # the one that it thinks with
    hears_by_the_clock = False  # whether `hear` depends on how far into the recording a sound lies

    def doubt(self, listener: Any) -> str | None:
        """Why one of its listeners can't be trusted on the sound that it has heard, if there is a reason."""
        return None

    def summarise(self, heard: Sequence[Tensor]) -> Tensor:
        """Turn what `hear` gave for each cutoff's last second into the rows of `audio`."""
        return torch.stack([tokens.mean(0, dtype=torch.float32) for tokens in heard])


class Past(NamedTuple):
    """What came before the media that a reference is given."""

    steps: int = 0  # since the recording's start
    sound: np.ndarray = np.zeros(0, np.float32)  # the last of it, as far back as the model hears


NO_PAST = Past()


class Reference:
    """The model in stock transformers and float32, with one forward pass for each row.

    It has the methods that its streams need. Its media start at a block, and its frames are already resized.
    """

    at_cutoff: Callable[..., Tensor]  # a row of `global`; `StockThinker.at_cutoff` names the arguments
    audio: Callable[[np.ndarray, Past], Tensor]  # a row of `audio`, from its second of samples
    # In place of `audio`, where the model has state: sound from a recording's start, to all its rows [steps, width].
    audio_from_start: Callable[[np.ndarray], Tensor]
    visual: Callable[[np.ndarray], Tensor]  # a row of `visual`, from its frame

    def frame_size(self, picture: Picture, frame_tokens: int) -> Picture | None:
        """What the model's own processor resizes a picture to, or None where it has no rule for that."""
        return None


class Weights(ABC):
    """A model's weights, whose names and shapes have been checked but whose values are not yet read."""

    random = False
    folder: Path | None = None  # of its files
    width: int  # of its vectors
    depth = 0  # how many hidden states it has
    reference_name = "stock"  # in the names of the audit's checks
    behaviour: Mapping[str, Any] | None = None  # what a user's function returned for the fixed inputs
    recipe: int | None = None  # in place of its architecture's, where only some of those models' values have changed

    def measure(self, pictures: Collection[Picture | None]) -> None:  # noqa: B027
        """Find the width, and the grid for each size of picture, where the model's row doesn't give them."""

    def grid(self, picture: Picture) -> Grid | None:
        """The rows and columns of tokens that were measured. None where the model's row has a rule for them."""
        return None

    def require_unchanged(self) -> None:  # noqa: B027
        """Refuse an encoder that no longer gives what it gave before. It is called before any rows are stored."""

    def origin(self, settings: ModelSettings) -> tuple[str | None, str | None]:
        """The repository and revision that the weights came from, or None for a folder, and their licence."""
        release = release_of(settings)
        source = None if settings.weights else f"{release.repository}@{release.revision}"
        return source, release.licence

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
    def _reference(self, device: torch.device) -> Reference: ...

    @contextmanager
    def reference(self, device: torch.device) -> Iterator[Reference]:
        with without_cudnn(), quiet_transformers():
            yield self._reference(device)


def open_weights(settings: ModelSettings, pictures: Collection[Picture | None] = ()) -> Weights:
    """The weights of the one model that `settings` name. They are downloaded unless the settings give a folder.

    `pictures` are the sizes of the frames that it will see.
    """
    opener = resolve_name(release_of(settings).architecture.opener)
    weights: Weights = opener(settings)
    weights.measure(pictures)
    return weights


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Keep transformers' progress bars and advice out of our output."""
    from transformers.utils import logging  # it takes seconds, and a finished cache needs none of it

    logging.disable_progress_bar()
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)

"""What a row of the table of models holds, and what the rest of egocache may ask of it."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from egocache import plan
from egocache.backbones.weights.layout import Layout
from egocache.store.format import Stream

Picture = tuple[int, int]  # height and width
Grid = tuple[int, int]  # rows and columns of tokens


@dataclass(frozen=True)
class Architecture:
    """What all sizes of one model have in common. The rows of functions and `hf:` models are subclasses.

    It names its code as "module:name", because `--help` reads the table and must not import PyTorch.
    """

    name: str  # part of its streams' ids
    opener: str  # what turns `Settings` into its `Weights`, which give the model and the stock reference
    streams: tuple[str, ...]
    _: KW_ONLY
    # From a picture's size, and `frame_tokens`, to the size that frames are decoded at.
    frame_size: Callable[[Picture, int], Picture] | None = None
    token_pixels: int | None = None  # the side of one visual token in such a frame, where tokens form a grid
    unit: int = plan.BLOCK_STEPS  # the steps of media that it takes in together
    fixed: tuple[str, ...] = ()  # the settings that it has no use for
    earshot: int = 0  # how many blocks of earlier sound affect the way that it hears a sound
    has_state: bool = False  # whether it remembers the whole recording, and so has `listen` in place of `hear`
    takes_window: bool = False  # whether `audio_window` may give it more than the last second
    takes_channels: bool = False  # whether it hears several channels together; else each alone, or an omni their mean
    # Whether it takes the first channel for the wearer's, and any number of others alike. It has a value for each side.
    has_sides: bool = False
    recipe: int = 1  # raise it whenever the values of its streams change meaning
    prompt_check: str | None = None  # a function that holds its packed prompts to those of the stock processor
    stock_class: str | None = None  # the whole model in stock transformers, which the benchmark times

    # Whether its width, grid and memory are unknown until it has been tried. It then gets frames at full size.
    is_measured: ClassVar[bool] = False
    # Whether egocache loads its weights onto a device.
    has_weights: ClassVar[bool] = True
    # Whether there is a stock version to audit it against.
    has_stock: ClassVar[bool] = True

    def grid(self, picture: Picture, frame_tokens: int) -> Grid:
        """The grid of a model that is not measured."""
        assert self.frame_size and self.token_pixels
        height, width = self.frame_size(picture, frame_tokens)
        return height // self.token_pixels, width // self.token_pixels

    def load(self, choice: Any) -> Any:
        """The user's choice of this model, with any code that it names imported."""
        return choice

    def pin(self, choice: Any, weights: str | Path | None, begun: Iterable[Stream]) -> Any:
        """The choice in a form that means the same tomorrow. `begun` are the streams that it is to add to."""
        return choice

    def choice_for(self, stream: Stream, flag: str, given: Any, weights: str | Path | None) -> Any:
        """The choice that would make a stream again, where the user gave `given` as the option `flag`."""
        return stream.backbone


class Packaged(Architecture):
    """A model whose file comes with an installed package, and which runs outside PyTorch."""

    has_weights = False


class EncoderSizes(NamedTuple):
    """What is known of a local encoder before it is downloaded."""

    width: int = 0  # 0 where it is only known once the encoder has been tried
    depth: int = 0  # it gives no hidden states


@dataclass(frozen=True)
class Release:
    """One row of the table: an architecture at one size, and where its weights are published."""

    architecture: Architecture
    sizes: Layout | EncoderSizes
    repository: str | None = None  # on huggingface.co; None for seeded random weights, and for a packaged model
    revision: str | None = None
    licence: str | None = None

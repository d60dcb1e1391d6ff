"""The three parts on one device, and their windows in the chat template, with positions in time and space."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.interface import Model
from egocache.backbones.qwen.audio import AudioTower
from egocache.backbones.qwen.sizes import POSITIONS_PER_SECOND, Sizes
from egocache.backbones.qwen.vision import VisionTower
from egocache.backbones.transformer.language import LanguageModel
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.tree import Packer, Tree, pack
from egocache.plan import FramePair, Segment

# The default chat template: "You are a helpful assistant." and the start of the user's turn; the generation prompt.
BEFORE_MEDIA = (151644, 8948, 198, 2610, 525, 264, 10950, 17847, 13, 151645, 198, 151644, 872, 198)
AFTER_QUERY = (151645, 198, 151644, 77091, 198)
AUDIO_START = 151647
AUDIO_END = 151648
VISION_START = 151652
VISION_END = 151653

PromptPart = tuple[Segment | str, int]  # what it is, and its first position in time


class Backbone(Model):
    """Qwen as a `Model`. It has `hear`, `see` and `think` only for the parts that were loaded."""

    def __init__(
        self, sizes: Sizes, ops: Ops, parts: Collection[str], query: Sequence[int], load: Callable[[str], Loader]
    ) -> None:
        self.ops = ops
        if "audio_tower" in parts:
            self.hear = AudioTower(load("audio_tower"), sizes)
        if "visual" in parts:
            self.see = VisionTower(load("visual"), sizes)
        if "model" in parts:
            thinker = Thinker(load("model"), sizes, query)
            self.think = thinker
            self.language = thinker.language


class Thinker:
    """Qwen's language model with its chat template. It is given the towers' tokens, and doesn't run the towers."""

    def __init__(self, load: Loader, sizes: Sizes, query: Sequence[int]) -> None:
        self._ops = load.ops
        self.language = LanguageModel(load, sizes.rope_theta, sizes.epsilon)
        self._text = load.rows("embed_tokens", text_pieces(query))
        # Which of time, row and column turns each rotary frequency.
        section_axes = np.arange(len(sizes.rotary_sections)) % 3
        self._axes = load.ops.upload(np.repeat(section_axes, sizes.rotary_sections))

    def __call__(
        self, windows: Sequence[Sequence[Segment]], media: Mapping[Segment, Tensor], layers: int, pack: Packer = pack
    ) -> Tensor:
        """The last token's state in the last `layers` of `hidden_states`, [windows, layers, width] in float32."""
        embeddings: dict[Segment | str, Tensor] = {}
        embeddings.update(self._text.items())
        embeddings.update(media.items())
        shapes = {content: tuple(vectors.shape[:-1]) for content, vectors in embeddings.items()}
        tree, positions = lay_out(windows, shapes, pack)
        tokens = torch.cat([embeddings[content].flatten(0, -2) for content, _ in tree.pieces])
        by_frequency = self._ops.upload(positions)[:, self._axes]  # [tokens, 3] becomes [tokens, frequencies]
        return self.language(tokens, tree, by_frequency, layers)


def text_pieces(query: Sequence[int]) -> dict[str, Sequence[int]]:
    return {
        "opening": BEFORE_MEDIA,
        "audio_start": [AUDIO_START],
        "audio_end": [AUDIO_END],
        "vision_start": [VISION_START],
        "vision_end": [VISION_END],
        "closing": [*query, *AFTER_QUERY],
    }


def lay_out(
    windows: Sequence[Sequence[Segment]], shapes: Mapping[Segment | str, tuple[int, ...]], pack: Packer = pack
) -> tuple[Tree[PromptPart], np.ndarray]:
    """The windows' prompts as one tree, and its positions [tokens, 3]. A frame's shape is its grid."""
    lengths = {content: math.prod(shape) for content, shape in shapes.items()}
    prompts = [prompt(window, lengths) for window in windows]
    tree = pack(prompts, lambda piece: lengths[piece[0]])
    positions = [_positions(shapes[content], start) for content, start in tree.pieces]
    return tree, np.concatenate(positions)


def prompt(window: Sequence[Segment], lengths: Mapping[Segment | str, int]) -> list[PromptPart]:
    """A window in the chat template. The two openers share a position, and so do the two closers."""
    video = isinstance(window[0], FramePair)
    opened = len(BEFORE_MEDIA)
    pieces: list[PromptPart] = [("opening", 0)]
    if video:
        pieces.append(("vision_start", opened))
    pieces.append(("audio_start", opened))
    next_pair = opened + 1
    next_sound = opened + 1
    for segment in window:
        if isinstance(segment, FramePair):
            pieces.append((segment, next_pair))
            next_pair += POSITIONS_PER_SECOND  # a pair of slots spans a second
        else:
            pieces.append((segment, next_sound))
            next_sound += lengths[segment]
    # The closers follow the last audio token, even where a frame's columns reach further.
    pieces.append(("audio_end", next_sound))
    if video:
        pieces.append(("vision_end", next_sound))
    pieces.append(("closing", next_sound + 1))
    return pieces


@cache
def _positions(shape: tuple[int, ...], start: int) -> np.ndarray:
    """[tokens, 3] as time, row and column. A frame's rows and columns count from the first media position."""
    if len(shape) == 1:
        return np.repeat(start + np.arange(shape[0])[:, None], 3, axis=1)
    row, column = np.indices(shape).reshape(2, -1) + len(BEFORE_MEDIA) + 1
    return np.stack([np.full_like(row, start), row, column], axis=1)

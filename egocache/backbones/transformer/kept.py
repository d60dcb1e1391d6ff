"""Keys and values that stay from one pass of the language model to the next, so that a prompt can be resumed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.transformer.language import LanguageModel
from egocache.backbones.transformer.tree import Kept, Part, Tree, Visibility

PROMPTS = 2
ROOM_STEP = 64  # tokens, so that a prompt's keys start at a tile of the attention kernel


class KeyStore:
    """Room for the keys and values of two prompts, each from its first token on."""

    def __init__(self, language: LanguageModel) -> None:
        stack = language.stack
        shape = stack.layers, 2, PROMPTS, 0, stack.kv_heads, stack.head_width
        self.tensor = torch.zeros(shape, dtype=language.ops.dtype, device=language.ops.device)

    @property
    def room(self) -> int:
        """The tokens that each prompt can have."""
        return self.tensor.shape[3]

    def make_room(self, tokens: int) -> None:
        if tokens > self.room:
            more = tokens + -tokens % ROOM_STEP - self.room
            self.tensor = functional.pad(self.tensor, (0, 0, 0, 0, 0, more))

    def promote(self) -> None:
        """The second prompt becomes the first."""
        self.tensor[:, :, 0] = self.tensor[:, :, 1]


@dataclass(frozen=True)
class Resumption:
    """Stands in for `pack`, and leaves out the tokens whose keys are in the store.

    `spans` count segments of media. A prompt is run from the start of its span, and the earlier segments must be in
    the store. The first prompt is run to its end and read out. The second stops with its span, and is only stored.
    """

    store: KeyStore
    spans: tuple[range, ...]

    def __call__(self, prompts: Sequence[Sequence[Part]], length: Callable[[Part], int]) -> Tree[Part]:
        pieces: list[Part] = []
        tokens_to_run: list[range] = []  # of each prompt
        for number, (prompt, span) in enumerate(zip(prompts, self.spans, strict=True)):
            first = _count_pieces(prompt, span.start)
            stop = _count_pieces(prompt, span.stop) if number else len(prompt)
            pieces += prompt[first:stop]
            tokens_to_run.append(range(sum(map(length, prompt[:first])), sum(map(length, prompt[:stop]))))
        self.store.make_room(max(tokens.stop for tokens in tokens_to_run))

        # A key is visible from its own query, or from the first if it was stored, to its prompt's last.
        room = self.store.room
        start = np.zeros((PROMPTS, room), int)
        end = np.zeros((PROMPTS, room), int)
        places = []
        queries = 0
        for number, tokens in enumerate(tokens_to_run):
            start[number, : tokens.stop] = queries + np.maximum(np.arange(tokens.stop) - tokens.start, 0)
            queries += len(tokens)
            end[number, : tokens.stop] = queries
            places.append(number * room + np.array(tokens))
        last_token = np.array([len(tokens_to_run[0]) - 1])
        kept = Kept(self._by_place(), np.concatenate(places))
        return Tree(pieces, Visibility(start.ravel(), end.ravel()), last_token, kept)

    def _by_place(self) -> Tensor:
        return self.store.tensor.flatten(2, 3)


def _count_pieces(prompt: Sequence[tuple[object, int]], segments: int) -> int:
    """The pieces of a prompt, text included, up to the end of so many segments of media."""
    ends = [place + 1 for place, (content, _) in enumerate(prompt) if not isinstance(content, str)]
    return ends[segments - 1] if segments else 0

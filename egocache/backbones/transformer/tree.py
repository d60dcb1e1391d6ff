"""Many token sequences as one: a prefix tree, laid out depth first."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

Piece = TypeVar("Piece", bound=Hashable)
Part = TypeVar("Part", bound=tuple[Hashable, int])  # of a prompt: its content, a string if it is text, and its position


@dataclass(frozen=True, eq=False)
class Visibility:
    """Key j is visible to query i exactly when start[j] <= i < end[j]."""

    start: np.ndarray
    end: np.ndarray

    @property
    def queries(self) -> int:
        """How many there are. Each has a key, and there are more keys only where some were kept from before."""
        return int(self.end.max())


def separate(lengths: np.ndarray) -> Visibility:
    """Consecutive stretches that each see all of themselves and nothing else."""
    ends = np.cumsum(lengths)
    return Visibility(np.repeat(ends - lengths, lengths), np.repeat(ends, lengths))


class Kept(NamedTuple):
    """The keys and values that a pass attends to, where some are from earlier passes."""

    store: Tensor  # [layers, keys and values, places, kv_heads, width]
    places: np.ndarray  # to which this pass writes those of its own tokens


@dataclass(frozen=True, eq=False)
class Tree(Generic[Piece]):
    pieces: list[Piece]  # in the order of their tokens
    visibility: Visibility
    last_tokens: np.ndarray  # of each sequence
    kept: Kept | None = None


Packer = Callable[[Sequence[Sequence[Any]], Callable[[Any], int]], Tree[Any]]  # `pack`, or a `Resumption`


@dataclass(eq=False)
class _Node(Generic[Piece]):
    children: dict[Piece, "_Node[Piece]"] = field(default_factory=dict)
    last_token: int = 0  # of its own piece
    end: int = 0  # the token after its last descendant


def pack(sequences: Sequence[Sequence[Piece]], length: Callable[[Piece], int]) -> Tree[Piece]:
    """Merge common prefixes. A token sees its ancestors, and so exactly what it would see in its own sequence."""
    root: _Node[Piece] = _Node()
    leaves = []
    for sequence in sequences:
        node = root
        for piece in sequence:
            child = node.children.get(piece)
            if child is None:
                child = _Node()
                node.children[piece] = child
            node = child
        leaves.append(node)

    pieces: list[Piece] = []
    nodes: list[_Node[Piece]] = []

    def lay_out(parent: _Node[Piece], position: int) -> int:
        """Place a node's descendants from this position on, and give the position after them."""
        for piece, child in parent.children.items():
            pieces.append(piece)
            nodes.append(child)
            child.last_token = position + length(piece) - 1
            child.end = lay_out(child, child.last_token + 1)
            position = child.end
        return position

    total = lay_out(root, 0)
    # A token is visible from itself to the end of its subtree.
    ends = np.repeat([node.end for node in nodes], [length(piece) for piece in pieces])
    last_tokens = np.array([leaf.last_token for leaf in leaves])
    return Tree(pieces, Visibility(np.arange(total), ends), last_tokens)

"""Many token sequences as one: a prefix tree, laid out depth first."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

Node = TypeVar("Node", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Visibility:
    """Key j is visible to query i exactly when start[j] <= i < end[j]."""

    start: np.ndarray
    end: np.ndarray


def separate(lengths: np.ndarray) -> Visibility:
    """Consecutive stretches that each see all of themselves and nothing else."""
    ends = np.cumsum(lengths)
    return Visibility(np.repeat(ends - lengths, lengths), np.repeat(ends, lengths))


@dataclass(frozen=True, eq=False)
class Tree(Generic[Node]):
    pieces: list[Node]  # in the order of their tokens
    visibility: Visibility
    last_tokens: np.ndarray  # of each sequence


def pack(sequences: Sequence[Sequence[Node]], length: Callable[[Node], int]) -> Tree[Node]:
    """Merge common prefixes. A token sees its ancestors, and so exactly what it would see in its own sequence."""
    root: dict[Node, Any] = {}
    leaves = []
    for sequence in sequences:
        node = root
        for piece in sequence:
            node = node.setdefault(piece, {})
        leaves.append(node)

    pieces: list[Node] = []
    subtree_ends: list[int] = []
    last_token: dict[int, int] = {}

    def lay_out(children: dict[Node, Any], position: int) -> int:
        for piece, node in children.items():
            index = len(pieces)
            pieces.append(piece)
            subtree_ends.append(0)
            last_token[id(node)] = position + length(piece) - 1
            position = subtree_ends[index] = lay_out(node, position + length(piece))
        return position

    total = lay_out(root, 0)
    end = np.repeat(subtree_ends, [length(piece) for piece in pieces])
    return Tree(pieces, Visibility(np.arange(total), end), np.array([last_token[id(leaf)] for leaf in leaves]))

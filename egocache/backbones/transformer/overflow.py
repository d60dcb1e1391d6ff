"""Attention in float16, where an overflow must reach the tokens that depend on it, and can be kept from the others."""

from collections.abc import Callable

import torch
from torch import Tensor


def mark_values(values: Tensor, scored: Tensor) -> None:
    """Make a token's values NaN if its query or key overflowed. Both are [tokens, heads, width].

    An infinite key can give a score of minus infinity, which the softmax would quietly turn into a weight of 0.
    """
    values += 0 * scored.sum((1, 2), keepdim=True, dtype=torch.float32)


def isolated(attend: Callable[[], Tensor], values: Tensor, scored: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """What `attend` gives, with NaN for just the queries that see a marked token, which lie from `start` to `end`.

    A mask alone can't do that, since a weight of 0 times NaN is NaN.
    """
    marked = (~values.isfinite()).flatten(1).any(1).int()
    for part in (values, scored):
        part.nan_to_num_(0, 0, 0)
    attended = attend()
    changes = marked.new_zeros(len(attended) + 1)
    changes.index_add_(0, start, marked)
    changes.index_add_(0, end, -marked)
    return attended.masked_fill_(changes.cumsum(0)[:-1, None] > 0, torch.nan)

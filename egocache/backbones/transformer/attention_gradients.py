"""The backward pass of the attention kernel."""

from functools import cached_property

import triton
import triton.language as tl
from torch import Tensor

from egocache.backbones.transformer.attention_kernels import STAGES, TiledAttention
from egocache.backbones.transformer.launching import launch


@triton.jit(do_not_specialize=["tokens"])
def _attend_backward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out_gradient: tl.tensor,
    log_mass: tl.tensor,
    overlap: tl.tensor,
    gradient: tl.tensor,
    value_gradient: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    tile_offsets: tl.tensor,
    met_tiles: tl.tensor,
    tokens: tl.tensor,
    SCALE: tl.constexpr,
    STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The gradient of a tile of queries. With `value_gradient`, one query head's share for a tile of keys and values.

    No two programs add to one place, so the bits are the same every time.
    """
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    own, width = tile * TILE + tl.arange(0, TILE), tl.arange(0, PADDED)[None, :]
    held, wide = tl.minimum(own, tokens - 1), width < WIDTH
    query, out_gradient = query + head * WIDTH + width, out_gradient + head * WIDTH + width
    key, value = key + head // GROUP * WIDTH + width, value + head // GROUP * WIDTH + width
    summed = tl.zeros([TILE, PADDED], tl.float32)
    if value_gradient is None:
        mine = tl.load(query + held[:, None] * STRIDE, wide, 0.0)
        paired = tl.load(out_gradient + held[:, None] * (HEADS * WIDTH), wide, 0.0)
    else:
        mine = tl.load(key + held[:, None] * STRIDE, wide, 0.0)
        paired = tl.load(value + held[:, None] * VALUE_STRIDE, wide, 0.0)
        value_sum = tl.zeros([TILE, PADDED], tl.float32)
    for listed in range(tl.load(tile_offsets + tile), tl.load(tile_offsets + tile + 1)):
        met = tl.load(met_tiles + listed) * TILE + tl.arange(0, TILE)
        at = tl.minimum(met, tokens - 1)[:, None]
        if value_gradient is None:
            theirs, partner = tl.load(key + at * STRIDE, wide, 0.0), tl.load(value + at * VALUE_STRIDE, wide, 0.0)
            rows, columns = own[:, None], met[None, :]
        else:
            theirs = tl.load(query + at * STRIDE, wide, 0.0)
            partner = tl.load(out_gradient + at * (HEADS * WIDTH), wide, 0.0)
            rows, columns = met[None, :], own[:, None]
        of_row = tl.minimum(rows, tokens - 1) * HEADS + head
        scores = tl.dot(mine, tl.trans(theirs), input_precision="ieee") * SCALE - tl.load(log_mass + of_row)
        visible = (tl.load(starts + columns) <= rows) & (rows < tl.load(ends + columns))
        weights = tl.exp2(tl.where(visible, scores, float("-inf")))
        changes = weights * (tl.dot(paired, tl.trans(partner), input_precision="ieee") - tl.load(overlap + of_row))
        summed = tl.dot(changes.to(mine.dtype), theirs, summed, input_precision="ieee")
        if value_gradient is not None:
            value_sum = tl.dot(weights.to(mine.dtype), partner, value_sum, input_precision="ieee")
    place, inside = own[:, None] * (HEADS * WIDTH) + head * WIDTH + width, wide & (own[:, None] < tokens)
    tl.store(gradient + place, summed * WIDTH**-0.5, inside)
    if value_gradient is not None:
        tl.store(value_gradient + place, value_sum, inside)


class DifferentiableAttention(TiledAttention):
    """The backward pass has square tiles. More queries in float32 would not fit a consumer card's shared memory."""

    @cached_property
    def _by_query_and_by_key(self) -> tuple[list[Tensor], list[Tensor]]:
        query_tile, key_tile = self._meetings(self._keys)
        by_query = self._listed(key_tile, query_tile, triton.cdiv(self._tokens, self._keys))
        return by_query, self._listed(query_tile, key_tile, len(self._start))

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_mass: Tensor, gradient: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the queries, keys and values, from that of `out`. The queries were given rotated."""
        assert query.stride(0) == key.stride(0)
        by_query, by_key = self._by_query_and_by_key
        overlap = (out.float() * gradient).view(query.shape).sum(2)  # of each output with its gradient
        of_query = query.new_empty(query.shape)
        shares = query.new_empty(2, *query.shape)
        shape = *self._shape(query, key, value), max(16, triton.next_power_of_2(self._stack.head_width))
        for outputs, lists in (((of_query, None), by_query), (shares, by_key)):
            grid = ((len(lists[0]) - 1) * query.shape[1],)
            operands = query, key, value, gradient, log_mass, overlap, *outputs, *self._bounds, *lists
            launch(_attend_backward, grid, *operands, *shape, self._keys, num_stages=STAGES)
        of_key, of_value = shares.unflatten(2, (key.shape[1], -1)).sum(3)
        return of_query, of_key, of_value

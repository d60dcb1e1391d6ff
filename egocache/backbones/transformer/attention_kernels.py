"""Attention over a tree of prompts as Triton kernels, forward and backward. Tiles that nothing sees are skipped."""

import math

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.tree import Visibility

QUERIES, WARPS, STAGES, KEY_BYTES = 64, 4, 2, 128  # such tiles fit the 100 KB of shared memory that consumer cards have


@triton.jit(do_not_specialize=["tokens"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    log_mass: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    tile_offsets: tl.tensor,
    key_tiles: tl.tensor,
    tokens: tl.tensor,
    SCALE: tl.constexpr,
    STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Online softmax over the listed key tiles. A head's width is MAIN + REST, as tiles are powers of two."""
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    rows = tile * QUERIES + tl.arange(0, QUERIES)
    main = tl.arange(0, MAIN)[None, :]
    # Rows past the end repeat the last one, which spares every load a mask.
    query += tl.minimum(rows, tokens - 1)[:, None] * STRIDE + head * WIDTH
    query_main = tl.load(query + main)
    sum_main = tl.zeros([QUERIES, MAIN], tl.float32)
    if REST:
        rest = MAIN + tl.arange(0, REST)[None, :]
        query_rest = tl.load(query + rest, rest < WIDTH, 0.0)
        sum_rest = tl.zeros([QUERIES, REST], tl.float32)
    highest = tl.full([QUERIES], -1e30, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    for listed in range(tl.load(tile_offsets + tile), tl.load(tile_offsets + tile + 1)):
        columns = tl.load(key_tiles + listed) * KEYS + tl.arange(0, KEYS)
        held = tl.minimum(columns, tokens - 1)[:, None]
        at, value_at = held * STRIDE + head // GROUP * WIDTH, held * VALUE_STRIDE + head // GROUP * WIDTH
        scores = tl.dot(query_main, tl.trans(tl.load(key + at + main)), input_precision="ieee")
        if REST:
            key_rest = tl.load(key + at + rest, rest < WIDTH, 0.0)
            scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
        start, end = tl.load(starts + columns)[None, :], tl.load(ends + columns)[None, :]
        scores = tl.where((start <= rows[:, None]) & (rows[:, None] < end), scores * SCALE, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        decay, weights = tl.exp2(highest - raised), tl.exp2(scores - raised[:, None])
        highest, mass = raised, mass * decay + tl.sum(weights, 1)
        weights = weights.to(query_main.dtype)
        sum_main = tl.dot(weights, tl.load(value + value_at + main), sum_main * decay[:, None], input_precision="ieee")
        if REST:
            value_rest = tl.load(value + value_at + rest, rest < WIDTH, 0.0)
            sum_rest = tl.dot(weights, value_rest, sum_rest * decay[:, None], input_precision="ieee")
    if log_mass is not None:
        tl.store(log_mass + rows * HEADS + head, highest + tl.log2(tl.maximum(mass, 1.0)), rows < tokens)
    inside = rows[:, None] < tokens
    mass = tl.where(inside, mass[:, None], 1.0)
    out += rows[:, None] * (HEADS * WIDTH) + head * WIDTH
    tl.store(out + main, sum_main / mass, inside)
    if REST:
        tl.store(out + rest, sum_rest / mass, inside & (rest < WIDTH))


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
    OWN: tl.constexpr,
    MET: tl.constexpr,
) -> None:
    """The gradient of a tile of queries. With `value_gradient`, one query head's share for a tile of keys and values.

    No two programs add to one place, so the bits are the same every time.
    """
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    own, width = tile * OWN + tl.arange(0, OWN), tl.arange(0, PADDED)[None, :]
    held, wide = tl.minimum(own, tokens - 1), width < WIDTH
    query, out_gradient = query + head * WIDTH + width, out_gradient + head * WIDTH + width
    key, value = key + head // GROUP * WIDTH + width, value + head // GROUP * WIDTH + width
    summed = tl.zeros([OWN, PADDED], tl.float32)
    if value_gradient is None:
        mine = tl.load(query + held[:, None] * STRIDE, wide, 0.0)
        paired = tl.load(out_gradient + held[:, None] * (HEADS * WIDTH), wide, 0.0)
    else:
        mine = tl.load(key + held[:, None] * STRIDE, wide, 0.0)
        paired = tl.load(value + held[:, None] * VALUE_STRIDE, wide, 0.0)
        value_sum = tl.zeros([OWN, PADDED], tl.float32)
    for listed in range(tl.load(tile_offsets + tile), tl.load(tile_offsets + tile + 1)):
        met = tl.load(met_tiles + listed) * MET + tl.arange(0, MET)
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


class TiledAttention:
    """An `Attend` for one visibility. Queries and keys must have the same stride."""

    def __init__(self, ops: Ops, visibility: Visibility, head_width: int) -> None:
        self._ops, self._width, self._scale = ops, head_width, math.log2(math.e) / math.sqrt(head_width)
        self._tokens = tokens = len(visibility.end)
        self._keys = keys = KEY_BYTES // ops.dtype.itemsize
        start, end = (np.pad(part, (0, -tokens % keys), "edge") for part in (visibility.start, visibility.end))
        end[tokens:] = 0
        firsts = np.arange(0, tokens, QUERIES)[:, None]
        self._touched = (start.reshape(-1, keys).min(1) < firsts + QUERIES) & (end.reshape(-1, keys).max(1) > firsts)
        self._bounds = [ops.upload(each.astype(np.int32)) for each in (start, end)]
        self._by_query = self._listed(self._touched)
        self._by_key: list[Tensor] | None = None

    def _listed(self, touched: np.ndarray) -> list[Tensor]:
        """For each row of the table, where its columns begin in one list of them all, and that list."""
        offsets = np.concatenate([[0], touched.sum(1).cumsum()])
        return [self._ops.upload(each.astype(np.int32)) for each in (offsets, touched.nonzero()[1])]

    def _shape(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[float, ...]:
        heads, stride = query.shape[1], query.stride(0)
        assert stride == key.stride(0) and self._tokens * max(stride, value.stride(0)) < 2**31
        return self._tokens, self._scale, stride, value.stride(0), heads, heads // key.shape[1], self._width

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, log_mass: Tensor | None = None) -> Tensor:
        """`log_mass` [tokens, heads] is filled with what `backward` needs to compute the weights again."""
        main = 2 ** int(math.log2(self._width))
        rest = 0 if main == self._width else max(16, triton.next_power_of_2(self._width - main))
        out = query.new_empty(self._tokens, query.shape[1] * self._width)
        tables, shape = (*self._bounds, *self._by_query), (*self._shape(query, key, value), main, rest)
        launch = _attend[(len(self._touched) * query.shape[1],)]
        launch(
            query, key, value, out, log_mass, *tables, *shape, QUERIES, self._keys, num_warps=WARPS, num_stages=STAGES
        )
        return out

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_mass: Tensor, gradient: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the queries, keys and values, from that of `out`."""
        self._by_key = self._by_key or self._listed(self._touched.T)
        overlap = (out.float() * gradient).view(query.shape).sum(2)  # of each output with its gradient
        of_query, shares = query.new_empty(query.shape), query.new_empty(2, *query.shape)
        shape = *self._shape(query, key, value), max(16, triton.next_power_of_2(self._width))
        for outputs, lists, tiles in (
            ((of_query, None), self._by_query, (QUERIES, self._keys)),
            (shares, self._by_key, (self._keys, QUERIES)),
        ):
            launch, tables = _attend_backward[((len(lists[0]) - 1) * query.shape[1],)], (*self._bounds, *lists)
            launch(query, key, value, gradient, log_mass, overlap, *outputs, *tables, *shape, *tiles, num_stages=2)
        of_key, of_value = shares.unflatten(2, (key.shape[1], -1)).sum(3)
        return of_query, of_key, of_value

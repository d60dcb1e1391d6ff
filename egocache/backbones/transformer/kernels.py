"""`Ops` as four Triton kernels. The number of tokens is never compiled in, so each is built once a tower."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from egocache.backbones.transformer.ops import Attend, Norm, Ops, Rotation
from egocache.backbones.transformer.tree import Visibility


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTRE: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(residual + at, inside, 0.0) + tl.load(update + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total, inside)
    if CENTRE:
        total = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    total *= tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon) * tl.load(weight + columns, inside, 0.0)
    if CENTRE:
        total += tl.load(bias + columns, inside, 0.0)
    tl.store(normed + at, total, inside)


@triton.jit
def _rotate(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    inside = (head < HEADS) & (pair < HALF)
    cos = tl.load(cosines + token * HALF + pair, pair < HALF)
    sin = tl.load(sines + token * HALF + pair, pair < HALF)
    at = heads + token * STRIDE + head * (2 * HALF) + pair
    first, second = tl.load(at, inside).to(tl.float32), tl.load(at + HALF, inside).to(tl.float32)
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + HALF, second * cos + first * sin, inside)


@triton.jit
def _swiglu(gate_and_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr) -> None:
    steps: tl.constexpr = (WIDTH + STEP - 1) // STEP
    token = (tl.program_id(0) // steps).to(tl.int64)
    columns = tl.program_id(0) % steps * STEP + tl.arange(0, STEP)
    inside = columns < WIDTH
    gate = tl.load(gate_and_up + token * (2 * WIDTH) + columns, inside).to(tl.float32)
    up = tl.load(gate_and_up + token * (2 * WIDTH) + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["tokens"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    tile_offsets: tl.tensor,
    key_tiles: tl.tensor,
    tokens: tl.tensor,
    SCALE: tl.constexpr,
    STRIDE: tl.constexpr,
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
        at = tl.minimum(columns, tokens - 1)[:, None] * STRIDE + head // GROUP * WIDTH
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
        sum_main = tl.dot(weights, tl.load(value + at + main), sum_main * decay[:, None], input_precision="ieee")
        if REST:
            value_rest = tl.load(value + at + rest, rest < WIDTH, 0.0)
            sum_rest = tl.dot(weights, value_rest, sum_rest * decay[:, None], input_precision="ieee")
    inside = rows[:, None] < tokens
    mass = tl.where(inside, mass[:, None], 1.0)
    out += rows[:, None] * (HEADS * WIDTH) + head * WIDTH
    tl.store(out + main, sum_main / mass, inside)
    if REST:
        tl.store(out + rest, sum_rest / mass, inside & (rest < WIDTH))


class FusedOps(Ops):
    name = "triton"

    def add_norm(self, residual: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        tokens, width = residual.shape
        normed = torch.empty_like(residual, dtype=self.dtype)
        padded, centre = triton.next_power_of_2(width), norm.bias is not None
        _add_norm[(tokens,)](residual, update, norm.weight, norm.bias, normed, norm.epsilon, width, padded, centre)
        return residual, normed

    def norm_heads(self, heads: Tensor, norm: Norm) -> Tensor:
        return heads.copy_(super().norm_heads(heads, norm))

    def rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        tokens, count, half = *heads.shape[:2], heads.shape[2] // 2
        padded = triton.next_power_of_2(count), triton.next_power_of_2(half)
        _rotate[(tokens,)](heads, *rotation, heads.stride(0), count, half, *padded)
        return heads

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        tokens, width, step = len(gate_and_up), gate_and_up.shape[1] // 2, 2048
        out = gate_and_up.new_empty(tokens, width)
        _swiglu[(tokens * triton.cdiv(width, step),)](gate_and_up, out, width, step)
        return out

    def attention(self, visibility: Visibility, head_width: int) -> Attend:
        main = 2 ** int(math.log2(head_width))
        rest = 0 if main == head_width else max(16, triton.next_power_of_2(head_width - main))
        # Tiles of 64 x 64 in two stages fit the 100 KB of shared memory that consumer cards have.
        queries, keys = 64, 128 // self.dtype.itemsize
        tokens = len(visibility.end)
        start, end = (np.pad(part, (0, -tokens % keys), "edge") for part in (visibility.start, visibility.end))
        end[tokens:] = 0
        firsts = np.arange(0, tokens, queries)[:, None]
        touched = (start.reshape(-1, keys).min(1) < firsts + queries) & (end.reshape(-1, keys).max(1) > firsts)
        offsets = np.concatenate([[0], touched.sum(1).cumsum()])
        tables = [self.upload(table.astype(np.int32)) for table in (start, end, offsets, touched.nonzero()[1])]
        scale = math.log2(math.e) / math.sqrt(head_width)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            heads, stride = query.shape[1], query.stride(0)
            assert stride == key.stride(0) == value.stride(0) and tokens * stride < 2**31
            out = query.new_empty(tokens, heads * head_width)
            shape = (stride, heads, heads // key.shape[1], head_width, main, rest, queries, keys)
            _attend[(len(firsts) * heads,)](query, key, value, out, *tables, tokens, scale, *shape, num_stages=2)
            return out

        return attend

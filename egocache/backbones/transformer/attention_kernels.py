"""Attention over a tree of prompts as a Triton kernel. Tiles that nothing sees are skipped."""

import math
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from egocache.backbones.transformer.launching import launch
from egocache.backbones.transformer.ops import Ops, Rotation
from egocache.backbones.transformer.tree import Visibility
from egocache.backbones.weights.layout import Stack
from egocache.devices import is_hopper

# Such tiles fit the 100 KB of shared memory that consumer cards have. Wide heads in 16 bits take twice the rows.
ROWS = 64
KEY_BYTES = 128
WIDE_HEAD = 128
STAGES = 2  # with one, Triton 3.6 builds a kernel that crashes on heads 80 wide
HOPPER_REGISTERS = 128  # of a thread in 16 bits, so that 16 warps run at once. Older cards would spill them.


@triton.jit
def _load_queries(
    query: tl.tensor, cosines: tl.tensor, sines: tl.tensor, token: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Some columns of each row, rotated if there are `cosines`. Those past the head's width repeat its first ones."""
    loaded = tl.load(query + column % WIDTH)
    if cosines is not None:
        half: tl.constexpr = WIDTH // 2
        cos, sin = tl.load(cosines + token * half + column % half), tl.load(sines + token * half + column % half)
        partner = tl.load(query + (column + half) % WIDTH)
        loaded = (loaded * cos + partner * tl.where(column < half, -sin, sin)).to(loaded.dtype)
    return loaded


@triton.jit(do_not_specialize=["tokens", "key_count"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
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
    ROWS: tl.constexpr,
    PACKED: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    key_count: tl.tensor,
) -> None:
    """Online softmax over the listed key tiles. A head's width is MAIN + REST, as tiles are powers of two.

    The rows are those of PACKED heads that share their keys, for each of a few tokens.
    """
    tile, first = tl.program_id(0) // (HEADS // PACKED), tl.program_id(0) % (HEADS // PACKED) * PACKED
    rows = tl.arange(0, ROWS)[:, None]
    token, head, shared = tile * (ROWS // PACKED) + rows // PACKED, first + rows % PACKED, first // GROUP * WIDTH
    # Tokens past the end repeat the last one, which spares every load a mask.
    held, main = tl.minimum(token, tokens - 1), tl.arange(0, MAIN)[None, :]
    query += held * STRIDE + head * WIDTH
    query_main = _load_queries(query, cosines, sines, held, main, WIDTH)
    sum_main = tl.zeros([ROWS, MAIN], tl.float32)
    if REST:
        rest = MAIN + tl.arange(0, REST)[None, :]
        query_rest = _load_queries(query, cosines, sines, held, rest, WIDTH)
        sum_rest = tl.zeros([ROWS, REST], tl.float32)
    highest = tl.full([ROWS], -1e30, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    for masked in tl.static_range(2):  # first come the tiles that every row sees whole
        for listed in range(tl.load(tile_offsets + 2 * tile + masked), tl.load(tile_offsets + 2 * tile + masked + 1)):
            columns = tl.load(key_tiles + listed) * KEYS + tl.arange(0, KEYS)
            keys = (tl.minimum(columns, key_count - 1) if masked else columns)[:, None]
            at, value_at = key + (keys * KEY_STRIDE + shared), value + (keys * VALUE_STRIDE + shared)
            scores = tl.dot(query_main, tl.trans(tl.load(at + main)), input_precision="ieee")
            if REST:
                scores = tl.dot(query_rest, tl.trans(tl.load(at + rest, rest < WIDTH, 0.0)), scores, "ieee")
            if masked:
                start, end = tl.load(starts + columns)[None, :], tl.load(ends + columns)[None, :]
                scores = tl.where((start <= token) & (token < end), scores, float("-inf"))
            raised = tl.maximum(highest, tl.max(scores, 1) * SCALE)
            decay, weights = tl.exp2(highest - raised), tl.exp2(scores * SCALE - raised[:, None])
            highest, mass = raised, mass * decay + tl.sum(weights, 1)
            weights = weights.to(query_main.dtype)
            sum_main = tl.dot(weights, tl.load(value_at + main), sum_main * decay[:, None], "ieee")
            if REST:
                sum_rest = tl.dot(
                    weights, tl.load(value_at + rest, rest < WIDTH, 0.0), sum_rest * decay[:, None], "ieee"
                )
    inside = token < tokens
    whole = tl.where(inside, mass[:, None], 1.0)
    if log_mass is not None:
        tl.store(log_mass + token * HEADS + head, highest[:, None] + tl.log2(whole), inside)
    out += token * (HEADS * WIDTH) + head * WIDTH
    tl.store(out + main, sum_main * (1 / whole), inside)
    if REST:
        tl.store(out + rest, sum_rest * (1 / whole), inside & (rest < WIDTH))


class TiledAttention:
    """Attention for one visibility."""

    def __init__(self, ops: Ops, visibility: Visibility, stack: Stack) -> None:
        self._ops = ops
        self._stack = stack
        self._tokens = visibility.queries
        key_count = len(visibility.end)
        narrow = ops.dtype.itemsize == 2
        self._keys = KEY_BYTES // ops.dtype.itemsize
        self._rows = 2 * ROWS if narrow and stack.head_width == WIDE_HEAD else ROWS
        self._packed = math.gcd(stack.heads // stack.kv_heads, self._rows)
        # A warp takes 16 rows, or 8 in float32, whose unrolled products would be slow to build.
        self._options: dict[str, Any] = {"num_warps": self._rows * ops.dtype.itemsize // 32, "num_stages": STAGES}
        if narrow and is_hopper(ops.device):
            self._options["maxnreg"] = HOPPER_REGISTERS
        start, end = (np.pad(part, (0, -key_count % self._keys), "edge") for part in (visibility.start, visibility.end))
        end[key_count:] = 0
        self._start = start.reshape(-1, self._keys)
        self._end = end.reshape(-1, self._keys)
        self._bounds = [ops.upload(bound.astype(np.int32)) for bound in (start, end)]
        queries = self._rows // self._packed
        self._tiles = triton.cdiv(self._tokens, queries)
        (query_tile, key_tile) = self._meetings(queries)
        first = query_tile * queries
        masked = (self._start.max(1)[key_tile] > first) | (self._end.min(1)[key_tile] < first + queries)
        self._forward = self._listed(key_tile, 2 * query_tile + masked, 2 * self._tiles)

    def _meetings(self, queries: int) -> tuple[np.ndarray, np.ndarray]:
        """The pairs of a tile of so many queries and a tile of keys, in which some query may see some key."""
        first = self._start.min(1) // queries
        stop = -(-self._end.max(1) // queries)
        key_tile = np.repeat(np.arange(len(first)), stop - first)
        return np.arange(len(key_tile)) + (stop - (stop - first).cumsum())[key_tile], key_tile

    def _listed(self, tiles: np.ndarray, owners: np.ndarray, count: int) -> list[Tensor]:
        """Where the tiles of each of `count` owners begin in one list of them all, and that list."""
        order = np.argsort(owners, kind="stable")
        offsets = np.searchsorted(owners[order], np.arange(count + 1))
        return [self._ops.upload(table.astype(np.int32)) for table in (offsets, tiles[order])]

    def _shape(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[float, ...]:
        heads = self._stack.heads
        width = self._stack.head_width
        stride = query.stride(0)
        assert len(key) * max(stride, key.stride(0), value.stride(0)) < 2**31
        scale = math.log2(math.e) / math.sqrt(width)
        return self._tokens, scale, stride, value.stride(0), heads, heads // self._stack.kv_heads, width

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, rotation: Rotation | None, log_mass: Tensor | None = None
    ) -> Tensor:
        """`rotation` is for the queries alone. `log_mass` [tokens, heads] is filled for a backward pass."""
        width = self._stack.head_width
        main = 2 ** int(math.log2(width))
        rest = 0 if main == width else max(16, triton.next_power_of_2(width - main))
        out = query.new_empty(self._tokens, self._stack.width)
        operands = query, key, value, *(rotation or (None, None)), out, log_mass, *self._bounds, *self._forward
        shape = *self._shape(query, key, value), main, rest, self._rows, self._packed, self._keys
        shape += key.stride(0), len(key)
        launch(_attend, (self._tiles * self._stack.heads // self._packed,), *operands, *shape, **self._options)
        return out

"""`Ops` as Triton kernels. The number of tokens is never compiled in, so each is built once a tower."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from egocache.backbones.transformer import gated_kernel
from egocache.backbones.transformer.attention_kernels import TiledAttention
from egocache.backbones.transformer.launching import launch
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.ops import Attend, Join, Norm, Ops, Rotation
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import Visibility
from egocache.backbones.weights.layout import Stack


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTRE: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(residual + at, inside, 0.0)
    if update is not None:
        total += tl.load(update + at, inside, 0.0).to(tl.float32)
        tl.store(summed + at, total, inside)
    if shift is not None:
        total += tl.load(shift + columns, inside, 0.0)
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


class FusedOps(Ops):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.joins_gate = gated_kernel.runs_on(device, dtype)

    def norm(self, stream: Residual, norm: Norm) -> tuple[Residual, Tensor]:
        return Residual(stream.residual, None, stream.bias), self.norm_into(stream.residual, stream, norm)

    def norm_into(self, summed: Tensor, stream: Residual, norm: Norm) -> Tensor:
        """Where the stream has an `update`, its sum with the `residual` is written to `summed`."""
        tokens, width = stream.residual.shape
        normed = torch.empty_like(summed, dtype=self.dtype)
        parts = (stream.residual, stream.update, stream.bias)
        constants = norm.epsilon, width, triton.next_power_of_2(width), norm.bias is not None
        launch(_add_norm, (tokens,), *parts, norm.weight, norm.bias, summed, normed, *constants)
        return normed

    def add_product(self, stream: Residual, inputs: Tensor, linear: Linear) -> Residual:
        return self._add_unrounded(stream, inputs, linear)

    def norm_heads(self, heads: Tensor, norm: Norm) -> Tensor:
        return heads.copy_(super().norm_heads(heads, norm))

    def rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        tokens, count = heads.shape[:2]
        half = heads.shape[2] // 2
        padded = triton.next_power_of_2(count), triton.next_power_of_2(half)
        launch(_rotate, (tokens,), heads, *rotation, heads.stride(0), count, half, *padded)
        return heads

    def gated(self, inputs: Tensor, gate_and_up: Linear) -> Tensor:
        if self.joins_gate and gated_kernel.takes(inputs, gate_and_up.weight):
            return gated_kernel.gated_product(inputs, gate_and_up.weight, gate_and_up.bias)
        return super().gated(inputs, gate_and_up)

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        tokens = len(gate_and_up)
        width = gate_and_up.shape[1] // 2
        step = 2048
        out = gate_and_up.new_empty(tokens, width)
        launch(_swiglu, (tokens * triton.cdiv(width, step),), gate_and_up, out, width, step)
        return out

    def attention(self, visibility: Visibility, stack: Stack, rotation: Rotation | None = None) -> Attend:
        tiled = TiledAttention(self, visibility, stack)

        def attend(query_key: Tensor, value: Tensor, join: Join | None = None) -> Tensor:
            query, key = query_key.split([stack.heads, stack.kv_heads], 1)
            # The kernel reads a query once, and rotates it then. It reads a key many times.
            if rotation is not None:
                key = self.rotate(key, rotation)

            def attend_rotated() -> Tensor:
                keys, values = (key, value) if join is None else join(key, value)
                return tiled(query, keys, values, rotation)

            # A query that overflowed needs no watching: the kernel gives NaN for it.
            return self._watched(attend_rotated, value, key, visibility)

        return attend

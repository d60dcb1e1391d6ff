"""The fused kernels with backward passes, for tuning the language model. They overwrite nothing."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from egocache.backbones.transformer.attention_gradients import DifferentiableAttention
from egocache.backbones.transformer.kernels import FusedOps
from egocache.backbones.transformer.launching import launch
from egocache.backbones.transformer.ops import Attend, Norm, Ops, Rotation
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import Visibility
from egocache.backbones.weights.layout import Stack


@triton.jit
def _add_norm_backward(
    summed: tl.tensor,
    weight: tl.tensor,
    of_sum: tl.tensor,
    of_normed: tl.tensor,
    of_residual: tl.tensor,
    of_update: tl.tensor,
    epsilon: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(summed + at, inside, 0.0)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon)
    unit, gradient = total * scale, tl.load(of_normed + at, inside, 0.0) * tl.load(weight + columns, inside, 0.0)
    gradient = scale * (gradient - unit * (tl.sum(gradient * unit) / WIDTH)) + tl.load(of_sum + at, inside, 0.0)
    tl.store(of_residual + at, gradient, inside)
    tl.store(of_update + at, gradient, inside)


@triton.jit
def _swiglu_backward(
    gate_and_up: tl.tensor, of_out: tl.tensor, of_both: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    inside, at = columns < WIDTH, token * (2 * WIDTH) + columns
    gate, up = tl.load(gate_and_up + at, inside).to(tl.float32), tl.load(gate_and_up + at + WIDTH, inside)
    opened = tl.sigmoid(gate)
    gradient = tl.load(of_out + token * WIDTH + columns, inside) * opened
    tl.store(of_both + at, gradient * up * (1 + gate * (1 - opened)), inside)
    tl.store(of_both + at + WIDTH, gradient * gate, inside)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ops: FusedOps, residual: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        assert norm.bias is None  # the language models use RMSNorm
        summed = torch.empty_like(residual)
        normed = ops.norm_into(summed, Residual(residual, update), norm)
        context.norm = norm
        context.save_for_backward(summed)
        return summed, normed

    @staticmethod
    def backward(context: Any, of_sum: Tensor, of_normed: Tensor) -> tuple[None, Tensor, Tensor, None]:
        (summed,) = context.saved_tensors
        norm = context.norm
        (tokens, width) = of_sum.shape
        given = (of_sum.contiguous(), of_normed.contiguous())
        found = (summed.new_empty(tokens, width), of_normed.new_empty(tokens, width))
        constants = norm.epsilon, width, triton.next_power_of_2(width)
        launch(_add_norm_backward, (tokens,), summed, norm.weight, *given, *found, *constants)
        return None, *found, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ops: FusedOps, heads: Tensor, rotation: Rotation) -> Tensor:
        context.ops = ops
        context.rotation = rotation
        return ops.rotate(heads.clone(memory_format=torch.contiguous_format), rotation)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        cos, sin = context.rotation
        return None, context.ops.rotate(gradient.clone(memory_format=torch.contiguous_format), (cos, -sin)), None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ops: FusedOps, gate_and_up: Tensor) -> Tensor:
        context.save_for_backward(gate_and_up)
        return ops.swiglu(gate_and_up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (both,) = context.saved_tensors
        (tokens, width) = gradient.shape
        step = 1024
        of_both = torch.empty_like(both)
        launch(_swiglu_backward, (tokens, triton.cdiv(width, step)), both, gradient.contiguous(), of_both, width, step)
        return None, of_both


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, attention: DifferentiableAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        log_mass = query.new_empty(query.shape[:2], dtype=torch.float32)
        context.attention = attention
        out = attention(query, key, value, None, log_mass)
        context.save_for_backward(query, key, value, out, log_mass)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.attention.backward(*context.saved_tensors, gradient.contiguous())


class DifferentiableOps(Ops):
    name = FusedOps.name

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._fused = FusedOps(device, dtype)

    def norm(self, stream: Residual, norm: Norm) -> tuple[Residual, Tensor]:
        if stream.update is None:  # before the first layer
            return super().norm(stream, norm)
        summed, normed = _AddNorm.apply(self._fused, stream.residual, stream.update, norm)
        return Residual(summed), normed

    def rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        return _Rotate.apply(self._fused, heads, rotation)

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        return _Swiglu.apply(self._fused, gate_and_up)

    def attention(self, visibility: Visibility, stack: Stack, rotation: Rotation | None = None) -> Attend:
        tiled = DifferentiableAttention(self, visibility, stack)

        def attend(query_key: Tensor, value: Tensor) -> Tensor:
            rotated = query_key if rotation is None else self.rotate(query_key, rotation)
            return _Attend.apply(tiled, *rotated.split([stack.heads, stack.kv_heads], 1), value)

        return attend

"""The pre-norm transformer layer that the audio tower, the vision tower and the language model all are."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.transformer.ops import Attend, Norm, Ops, Rotation


class _WideningProduct(torch.autograd.Function):
    """Widens the frozen weight again in the backward pass. Autograd would keep every widened copy until then."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return functional.linear(inputs, weight.to(inputs.dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.saved_tensors[0].to(gradient.dtype), None, None


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor  # in the checkpoint's dtype where that is narrower than the arithmetic's, which halves the memory
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None = None  # down and up

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad and inputs.dtype != self.weight.dtype:
            outputs = _WideningProduct.apply(inputs, self.weight, self.bias)
        else:
            outputs = functional.linear(inputs, self.weight.to(inputs.dtype), self.bias)
        if self.low_rank is None:
            return outputs
        down, up = self.low_rank
        return outputs.addmm_(inputs @ down.T, up.T)


@dataclass(frozen=True, eq=False)
class Residual:
    """The residual stream is `residual + update`. The sum is left to the next norm, which fuses it."""

    residual: Tensor  # [tokens, width] in float32, whatever the arithmetic dtype
    update: Tensor

    @classmethod
    def of(cls, embeddings: Tensor) -> "Residual":
        # The fused kernels read rows that lie side by side.
        return cls(embeddings.new_zeros(embeddings.shape, dtype=torch.float32), embeddings.contiguous())

    def total(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.residual[rows] + self.update[rows]


@dataclass(frozen=True, eq=False)
class Layer:
    heads: int
    kv_heads: int
    attention_norm: Norm
    query_key_value: Linear
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear  # for a gated MLP, the gate and then the up projection
    mlp_out: Linear
    head_norm: Norm | None = None  # of each query and key, with a row of weights for each head
    gelu: str = "none"  # or its "tanh" approximation

    def __call__(
        self, ops: Ops, stream: Residual, attend: Attend, rotation: Rotation | None = None, keep: Tensor | None = None
    ) -> Residual:
        """With `keep`, only those tokens go on past the attention."""
        residual, normed = ops.add_norm(stream.residual, stream.update, self.attention_norm)
        heads = self.query_key_value(normed).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        query_key, value = heads.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self.head_norm is not None:
            query_key = ops.norm_heads(query_key, self.head_norm)
        if rotation is not None:
            query_key = ops.rotate(query_key, rotation)
        query, key = query_key.split([self.heads, self.kv_heads], dim=1)
        attended = attend(query, key, value)
        if keep is not None:
            residual, attended = residual[keep], attended[keep]
        residual, normed = ops.add_norm(residual, self.attention_out(attended), self.mlp_norm)
        if len(self.mlp_in.weight) == self.mlp_out.weight.shape[1]:
            return Residual(residual, self.mlp_out(functional.gelu(self.mlp_in(normed), approximate=self.gelu)))
        return Residual(residual, self.mlp_out(ops.gated(normed, self.mlp_in)))

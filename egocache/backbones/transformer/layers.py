"""The pre-norm transformer layer that the audio tower, the vision tower and the language model all are."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.ops import Attend, Norm, Ops, Rotation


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

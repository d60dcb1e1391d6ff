"""The pre-norm transformer layer that the audio tower, the vision tower and the language model all are."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.ops import Attend, Norm, Ops
from egocache.backbones.transformer.residual import Residual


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

    def __call__(self, ops: Ops, stream: Residual, attend: Attend, keep: Tensor | None = None) -> Residual:
        """With `keep`, only those tokens go on past the attention."""
        stream, normed = ops.norm(stream, self.attention_norm)
        heads = self.query_key_value(normed).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        query_key, value = heads.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self.head_norm is not None:
            query_key = ops.norm_heads(query_key, self.head_norm)
        attended = attend(query_key, value)
        if keep is not None:
            stream = stream[keep]
            attended = attended[keep]
        stream, normed = ops.norm(ops.add_product(stream, attended, self.attention_out), self.mlp_norm)
        if len(self.mlp_in.weight) == self.mlp_out.weight.shape[1]:
            hidden = functional.gelu(self.mlp_in(normed), approximate=self.gelu)
        else:
            hidden = ops.gated(normed, self.mlp_in)
        return ops.add_product(stream, hidden, self.mlp_out)

"""A language model over a packed tree of prompts: one pass gives the last token's states at every cutoff."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from egocache.backbones.transformer.layers import Layer
from egocache.backbones.transformer.loader import LayerKeys, Loader
from egocache.backbones.transformer.ops import Norm
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import Tree
from egocache.backbones.weights.layout import attention_shapes
from egocache.backbones.weights.lora import LowRank

KEYS = LayerKeys("input_layernorm", "self_attn.{}_proj", "self_attn.o_proj", "post_attention_layernorm", "mlp")


class LanguageModel:
    def __init__(self, load: Loader, rope_theta: float, epsilon: float) -> None:
        stack = load.sizes.text
        self.ops = load.ops
        self.stack = stack
        self.recompute = False  # keep only each layer's input for the backward pass
        exponents = torch.arange(0, stack.head_width, 2).float() / stack.head_width
        self._rates = (1 / rope_theta**exponents).to(load.ops.device)

        def head_norm(layer: str) -> Norm | None:
            if not load.has(f"{layer}.self_attn.q_norm.weight"):
                return None
            query, key = (load.norm(f"{layer}.self_attn.{name}_norm", epsilon).weight for name in "qk")
            return Norm(torch.cat([query.expand(stack.heads, -1), key.expand(stack.kv_heads, -1)]), None, epsilon)

        def build(layer: str) -> Layer:
            frozen = replace(load.layer(layer, stack, KEYS, epsilon), head_norm=head_norm(layer))
            if load.low_rank is None:
                return frozen
            number = int(layer.rpartition(".")[2])
            return self._adapted(frozen, number, load.low_rank)

        self._layers = load.layers("layers", stack.layers, build)
        self._norm = load.norm("norm", epsilon)

    def adapt(self, low_rank: LowRank) -> None:
        """Gradients of later passes reach these tensors."""
        layers = (layer for layer in self._layers if isinstance(layer, Layer))
        self._layers = [self._adapted(layer, number, low_rank) for number, layer in enumerate(layers)]

    def _adapted(self, layer: Layer, number: int, low_rank: LowRank) -> Layer:
        """Not merged into the weights: in bfloat16 that would round small changes away."""
        changes: dict[str, Any] = {}
        for field, names in (("query_key_value", "qkv"), ("attention_out", "o")):
            pairs = {name: low_rank.pairs[number, name] for name in names if (number, name) in low_rank.pairs}
            if not pairs:
                continue
            down, up = pairs[names] if len(names) == 1 else self._stacked(pairs, names)
            down = down.to(self.ops.device, self.ops.dtype)
            up = (low_rank.scale * up).to(self.ops.device, self.ops.dtype)
            changes[field] = replace(getattr(layer, field), low_rank=(down, up))
        return replace(layer, **changes)

    def _stacked(self, pairs: dict[str, tuple[Tensor, Tensor]], names: str) -> tuple[Tensor, Tensor]:
        """One pair for projections that are stacked into one. Those without an adapter get a rank of 0."""
        shapes = attention_shapes(self.stack)
        _, any_up = next(iter(pairs.values()))
        ups = [pairs[name][1] if name in pairs else any_up.new_empty(shapes[name][0], 0) for name in names]
        downs = [down for down, _ in pairs.values()]
        return torch.cat(downs), torch.block_diag(*ups)

    def __call__(self, embeddings: Tensor, tree: Tree[Any], positions: Tensor, layers: int) -> Tensor:
        """The last `layers` of `hidden_states`, [prompts, layers, width] in float32.

        `embeddings` are [tokens, width], in the tree's order. `positions` are [tokens, 1], or [tokens, frequencies].
        """
        ops = self.ops
        angles = positions * self._rates
        attend = ops.attention(tree.visibility, self.stack, (angles.cos(), angles.sin()))
        last = ops.upload(tree.last_tokens)
        attends = [attend] * len(self._layers)
        if tree.kept is not None:
            places = ops.upload(tree.kept.places)
            attends = [partial(attend, join=partial(_join, store, places)) for store in tree.kept.store]
        stream = Residual.of(embeddings)
        states = []
        for number, layer in enumerate(self._layers[:-1], 1):
            run: Callable[..., Residual] = partial(checkpoint, layer, use_reentrant=False) if self.recompute else layer
            stream = run(ops, stream, attends[number - 1])
            if number > len(self._layers) - layers:
                states.append(stream[last].total())
        # No layer reads the final one, so it gives only each prompt's last token.
        final = self._layers[-1](ops, stream, attends[-1], keep=last)
        states.append(self._norm(final.total()))
        return torch.stack(states, dim=1)


def _join(store: Tensor, places: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Write a pass's keys and values among one layer's kept ones."""
    keys, values = store
    return keys.index_copy_(0, places, key), values.index_copy_(0, places, value)

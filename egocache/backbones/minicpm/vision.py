"""SigLIP and the resampler, for many frames at once, each as if alone."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.minicpm.sizes import PATCH, RESAMPLER_HEAD_WIDTH, Sizes
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.loader import LayerKeys, Loader
from egocache.backbones.transformer.overflow import mark_values
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import separate
from egocache.plan import FramePair

EPSILON = 1e-6
KEYS = LayerKeys("layer_norm1", "self_attn.{}_proj", "self_attn.out_proj", "layer_norm2", "mlp")


def table_places(rows: int, columns: int, buckets: int) -> Tensor:
    """Each patch's entry in the position table. Ties at a bucket's edge fall as float32 rounding has them."""
    edges = torch.arange(1 / buckets, 1, 1 / buckets)
    steps = (float(torch.tensor(side).reciprocal()) for side in (rows, columns))
    row, column = (torch.bucketize(torch.arange(0, 1 - 1e-6, step), edges, right=True) for step in steps)
    return (buckets * row[:, None] + column).flatten()


class VisionTower:
    def __init__(self, load: Loader, resampler: Loader, sizes: Sizes) -> None:
        ops = load.ops
        self._ops = ops
        self._sizes = sizes
        self._embed = load.linear("embeddings.patch_embedding")
        self._table = load.exact("embeddings.position_embedding.weight")
        build = partial(load.layer, stack=sizes.vision, keys=KEYS, epsilon=EPSILON, gelu="tanh")
        self._layers = load.layers("encoder.layers", sizes.vision.layers, build)
        self._norm = load.norm("post_layernorm", EPSILON)
        self._widen = resampler.linear("kv_proj")
        self._wide_norm = resampler.norm("ln_kv", EPSILON)
        self._last_norm = resampler.norm("ln_post", EPSILON)
        weights, biases = (resampler.rounded(f"attn.in_proj_{x}").chunk(3) for x in ("weight", "bias"))
        self._to_query, self._to_key, self._to_value = map(Linear, weights, biases)
        self._query = resampler.norm("ln_q", EPSILON)(resampler.exact("query"))
        self._out = resampler.linear("attn.out_proj")
        self._projection = resampler.rounded("proj")
        self._rates = 10_000 ** -(torch.arange(sizes.width // 4, device=ops.device) / (sizes.width // 4))

    def __call__(self, frames: np.ndarray, first_slot: int, pairs: Sequence[FramePair]) -> Tensor:
        """[pairs, queries, width]. A unit has one frame."""
        chosen = self._ops.upload(np.array([pair.first - first_slot for pair in pairs]))
        return self.encode(self._ops.upload(frames)[chosen] / 127.5 - 1)

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode normalised pixels, [frames, height, width, 3]."""
        ops = self._ops
        count = len(pixels)
        rows = pixels.shape[1] // PATCH
        columns = pixels.shape[2] // PATCH
        patches = pixels.to(ops.dtype).reshape(count, rows, PATCH, columns, PATCH, 3).permute(0, 1, 3, 5, 2, 4)
        positions = self._table[ops.upload(table_places(rows, columns, self._sizes.buckets).numpy())]
        stream = Residual(positions.repeat(count, 1), self._embed(patches.flatten(3).flatten(0, 2)))
        attend = ops.attention(separate(np.full(count, rows * columns)), self._sizes.vision)
        for layer in self._layers:
            stream = layer(ops, stream, attend)
        wide = self._widen(ops.norm(stream, self._norm)[1])
        values = self._wide_norm(wide.float()).unflatten(0, (count, -1))
        angles = ops.upload(np.indices((rows, columns)).reshape(2, -1)[::-1].T.copy())[..., None] * self._rates
        keys = values + torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1)
        parts = (
            self._to_query(self._query.to(ops.dtype)).expand(count, -1, -1),
            self._to_key(keys.to(ops.dtype)),
            self._to_value(values.to(ops.dtype)),
        )
        query, key, value = (part.unflatten(2, (-1, RESAMPLER_HEAD_WIDTH)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        if ops.dtype == torch.float16:  # the softmax can hide an infinite query or key
            for scored in (query, key):
                mark_values(attended, scored.flatten(2))
        return self._last_norm(self._out(attended).float()).to(ops.dtype) @ self._projection.to(ops.dtype)

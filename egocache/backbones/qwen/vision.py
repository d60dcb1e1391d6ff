"""The vision tower, for many pairs of frames at once, each as if alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.qwen.sizes import MERGE, PATCH, TOKEN_PIXELS, Sizes
from egocache.backbones.transformer.loader import LayerKeys, Loader
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import separate
from egocache.plan import FramePair

PIXEL_MEAN = (0.48145466, 0.4578275, 0.40821073)
PIXEL_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
EPSILON = 1e-6
KEYS = LayerKeys("norm1", "attn.{}", "attn.proj", "norm2", "mlp")
ROPE_THETA = 10_000.0


class VisionTower:
    def __init__(self, load: Loader, sizes: Sizes) -> None:
        ops = load.ops
        stack = sizes.vision
        self._ops = ops
        self._sizes = sizes
        self._mean = 255 * torch.tensor(PIXEL_MEAN, device=ops.device)
        self._deviation = 255 * torch.tensor(PIXEL_DEVIATION, device=ops.device)
        half = stack.head_width // 2
        self._rates = (1 / ROPE_THETA ** (torch.arange(0, half, 2).float() / half)).to(ops.device)
        self._embed = load.linear("patch_embed.proj")
        self._layers = load.layers("blocks", stack.layers, lambda name: load.layer(name, stack, KEYS, EPSILON))
        self._norm = load.norm("merger.ln_q", EPSILON)
        self._merge_in = load.linear("merger.mlp.0")
        self._merge_out = load.linear("merger.mlp.2")

    def __call__(self, frames: np.ndarray, first_slot: int, pairs: Sequence[FramePair]) -> Tensor:
        """Each pair's tokens, [pairs, rows, columns, width]. `frames` [slots, h, w, 3] start at `first_slot`."""
        ops = self._ops
        count = len(pairs)
        rows = frames.shape[1] // TOKEN_PIXELS
        columns = frames.shape[2] // TOKEN_PIXELS

        # Tokens are sorted by attention window, so that each window is one stretch.
        row, column = np.divmod(np.arange(rows * columns), columns)
        side = self._sizes.window_pixels // TOKEN_PIXELS
        window = row // side * columns + column // side
        order = np.argsort(window, kind="stable")
        window_lengths = np.unique(window, return_counts=True)[1] * MERGE**2

        # Each patch's row and column, [tokens, patches of a token, 2].
        offsets = np.array(list(np.ndindex(MERGE, MERGE)))
        corners = MERGE * np.stack([row, column], axis=1)[order, None] + offsets
        angles = ops.upload(corners)[..., None] * self._rates
        angles = angles.flatten(2).flatten(0, 1).repeat(count, 1)
        rotation = angles.cos(), angles.sin()
        stack = self._sizes.vision
        within_window = ops.attention(separate(np.tile(window_lengths, count)), stack, rotation)
        within_frame = ops.attention(separate(np.full(count, window_lengths.sum())), stack, rotation)

        pixels = ((ops.upload(frames) - self._mean) / self._deviation).to(ops.dtype)
        # [slots, tokens, patches of a token, colours, pixels of a patch]
        patches = pixels.reshape(-1, rows, MERGE, PATCH, columns, MERGE, PATCH, 3).permute(0, 1, 4, 2, 5, 7, 3, 6)
        patches = patches.reshape(-1, rows * columns, MERGE**2, 3, PATCH**2)[:, ops.upload(order)]
        slots = ops.upload(np.array([(pair.first, pair.second) for pair in pairs]) - first_slot)
        # A patch's vector holds its colours, then its two frames, then its pixels.
        stream = Residual.of(self._embed(patches[slots].permute(0, 2, 3, 4, 1, 5).flatten(3).flatten(0, 2)))
        for number, layer in enumerate(self._layers):
            attend = within_frame if number in self._sizes.full_attention else within_window
            stream = layer(ops, stream, attend)
        merged = ops.norm(stream, self._norm)[1].view(count, rows * columns, -1)
        tokens = self._merge_out(functional.gelu(self._merge_in(merged)))
        return tokens[:, ops.upload(np.argsort(order))].unflatten(1, (rows, columns))

"""What a transformer layer does between its matrix products, in plain PyTorch. `kernels` does the same, fused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.transformer import overflow
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import Visibility
from egocache.backbones.weights.layout import Stack

# Takes queries and then keys [tokens, heads + kv_heads, width], and values [tokens, kv_heads, width], and may
# overwrite both. Gives [tokens, heads * width]. It may also be given a `Join`.
Attend = Callable[..., Tensor]
# Takes the tokens' own rotated keys and their values, and gives all those that they attend to.
Join = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Rotation = tuple[Tensor, Tensor]  # cosines and sines, [tokens, head_width / 2] in float32


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor | None  # with one it is LayerNorm, without one RMSNorm
    epsilon: float

    def __call__(self, states: Tensor) -> Tensor:
        if self.bias is None:
            return functional.rms_norm(states, self.weight.shape, self.weight, self.epsilon)
        return functional.layer_norm(states, self.weight.shape, self.weight, self.bias, self.epsilon)


class Ops:
    name = "plain"
    joins_gate = False  # whether `gated` may run its product and its activation as one kernel

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.queries_at_once = 512 if device.type == "cuda" else 192
        self.has_overflowed = False  # so that it is said only once
        self._isolating = False

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Run the same weights in float32. Each is widened as it is used."""
        dtype = self.dtype
        self.dtype = torch.float32
        try:
            yield
        finally:
            self.dtype = dtype

    @contextmanager
    def isolating_overflows(self) -> Iterator[None]:
        """Keep an overflow from the tokens that don't depend on it. They get the bits that they would without it."""
        self._isolating = True
        try:
            yield
        finally:
            self._isolating = False

    def upload(self, array: np.ndarray | Tensor) -> Tensor:
        """Copy to the device without waiting for the work queued there."""
        if isinstance(array, Tensor):
            return array
        tensor = torch.from_numpy(array)
        if self.device.type != "cuda":
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def norm(self, stream: Residual, norm: Norm) -> tuple[Residual, Tensor]:
        """The same stream with no `update` left to add, and its norm in the arithmetic dtype. It may be overwritten."""
        total = stream.total()
        return Residual(total), norm(total).to(self.dtype)

    def add_product(self, stream: Residual, inputs: Tensor, linear: Linear) -> Residual:
        """The stream, which may be overwritten, plus `linear(inputs)`."""
        if self.dtype == torch.float16:  # a model's largest values are these
            return self._add_unrounded(Residual(stream.total()), inputs, linear)
        return Residual(stream.total(), linear(inputs))

    def _add_unrounded(self, stream: Residual, inputs: Tensor, linear: Linear) -> Residual:
        """The product adds to the stream as it is computed. The biases are summed apart, so no norm has to write it."""
        linear.add_to(stream.residual, inputs)
        if linear.bias is None:
            return stream
        return replace(stream, bias=linear.bias.float() if stream.bias is None else stream.bias + linear.bias)

    def norm_heads(self, heads: Tensor, norm: Norm) -> Tensor:
        """RMSNorm on [tokens, heads, width], which may be overwritten."""
        return (functional.rms_norm(heads.float(), heads.shape[2:], eps=norm.epsilon) * norm.weight).to(self.dtype)

    def rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        """Rotary positions on [tokens, heads, width], which may be overwritten."""
        cos, sin = (part[:, None] for part in rotation)
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(self.dtype)

    def gated(self, inputs: Tensor, gate_and_up: Linear) -> Tensor:
        return self.swiglu(gate_and_up(inputs))

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def _watched(self, attend: Callable[[], Tensor], values: Tensor, scored: Tensor, visibility: Visibility) -> Tensor:
        """Run `attend` so that it hides no overflow in `scored`, which holds its keys."""
        if self.dtype == torch.float16:
            overflow.mark_values(values, scored)
        if not self._isolating:
            return attend()
        return overflow.isolated(attend, values, scored, self.upload(visibility.start), self.upload(visibility.end))

    def attention(self, visibility: Visibility, stack: Stack, rotation: Rotation | None = None) -> Attend:
        """Each run of queries attends, under a mask, to only the keys that one of them can see.

        PyTorch's kernels hold the scores in float32.
        """
        step = self.queries_at_once
        start = self.upload(visibility.start)
        end = self.upload(visibility.end)
        runs = []
        for first in range(0, visibility.queries, step):
            stop = min(first + step, visibility.queries)
            seen = np.flatnonzero((visibility.start < stop) & (visibility.end > first))
            # A slice needs no copy, and its backward pass no sort.
            keys = slice(seen[0], seen[-1] + 1) if seen[-1] - seen[0] < len(seen) else self.upload(seen)
            queries = torch.arange(first, stop, device=self.device)[:, None]
            visible = (start[keys] <= queries) & (queries < end[keys])
            runs.append((slice(first, stop), keys, torch.where(visible, 0.0, -torch.inf).to(self.dtype)))

        def attend(query_key: Tensor, value: Tensor, join: Join | None = None) -> Tensor:
            if rotation is not None:
                query_key = self.rotate(query_key, rotation)
            return self._watched(lambda: attend_rotated(query_key, value, join), value, query_key, visibility)

        def attend_rotated(query_key: Tensor, value: Tensor, join: Join | None) -> Tensor:
            (query, key) = query_key.split([stack.heads, stack.kv_heads], 1)
            if join is not None:
                key, value = join(key, value)
            groups = stack.heads // stack.kv_heads
            key = key.repeat_interleave(groups, 1)
            value = value.repeat_interleave(groups, 1)
            outputs = []
            for rows, keys, mask in runs:
                q, k, v = (part.transpose(0, 1)[None] for part in (query[rows], key[keys], value[keys]))
                outputs.append(functional.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1))
            return (torch.cat(outputs) if outputs[1:] else outputs[0]).flatten(1)

        return attend

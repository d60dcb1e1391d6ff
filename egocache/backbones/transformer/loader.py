"""Checkpoint keys to layers on a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.transformer.layers import Layer
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.ops import Norm, Ops
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.weights.layout import Layout, Shapes, Stack
from egocache.backbones.weights.lora import Adapter
from egocache.errors import EgocacheError

# The vision MLP is 3,420 wide, which misses the GPU's fast matrix kernels. Zeros pad it and change nothing.
ALIGNMENT = 64


class NamedTensors(Protocol):
    """What a loader needs of a checkpoint."""

    sizes: Layout
    shapes: Shapes
    adapter: Adapter | None

    def tensor(self, key: str) -> Tensor: ...


class LayerKeys(NamedTuple):
    """What a checkpoint calls the parts of a layer."""

    attention_norm: str
    query_key_value: str  # with {} where the letter goes
    attention_out: str
    mlp_norm: str
    mlp: str  # holds fc1 and fc2, or else gate_proj, up_proj and down_proj


class Loader:
    """Builds the layers of one part of a model, such as its audio tower."""

    def __init__(self, checkpoint: NamedTensors, ops: Ops, part: str) -> None:
        self.ops = ops
        self.sizes = checkpoint.sizes
        self._checkpoint = checkpoint
        self._prefix = f"{checkpoint.sizes.prefix}{part}."
        self.low_rank = checkpoint.adapter.low_rank if checkpoint.adapter else None

    def has(self, key: str) -> bool:
        return self._prefix + key in self._checkpoint.shapes

    def exact(self, key: str) -> Tensor:
        return self._tensor(key, torch.float32)

    def _tensor(self, key: str, dtype: torch.dtype) -> Tensor:
        return self._converted(key, self._checkpoint.tensor(self._prefix + key).to(self.ops.device, copy=True), dtype)

    def rounded(self, key: str) -> Tensor:
        return self._tensor(key, self.ops.dtype)

    def _converted(self, key: str, stored: Tensor, dtype: torch.dtype) -> Tensor:
        converted = stored.to(dtype)
        # No retry in float32 could bring such a weight back.
        if dtype == torch.float16 and converted.isinf().any():
            raise EgocacheError(
                f"the weight {self._prefix}{key} is too large for float16; extract a new cache with --dtype float32"
            )
        return converted

    def _matrix(self, key: str) -> Tensor:
        stored = self._checkpoint.tensor(self._prefix + key).to(self.ops.device, copy=True).flatten(1)
        return stored if stored.itemsize < self.ops.dtype.itemsize else self._converted(key, stored, self.ops.dtype)

    def _bias(self, name: str, dtype: torch.dtype) -> Tensor | None:
        return self._tensor(f"{name}.bias", dtype) if self.has(f"{name}.bias") else None

    def layers(self, name: str, count: int, build: Callable[[str], Layer]) -> list[Callable[..., Residual]]:
        return [build(f"{name}.{number}") for number in range(count)]

    def rows(self, name: str, pieces: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
        """Some rows of an embedding table for each piece of text. Only these reach the device."""
        table = self._checkpoint.tensor(f"{self._prefix}{name}.weight")
        chosen = {piece: table[list(ids)].to(self.ops.device) for piece, ids in pieces.items()}
        return {piece: self._converted(f"{name}.weight", rows, self.ops.dtype) for piece, rows in chosen.items()}

    def norm(self, name: str, epsilon: float) -> Norm:
        return Norm(self._tensor(f"{name}.weight", torch.float32), self._bias(name, torch.float32), epsilon)

    def linear(self, *names: str, align_outputs: bool = False, align_inputs: bool = False) -> Linear:
        """The named projections of one input, stacked into one. A convolution's kernel is flattened."""
        weights = [self._matrix(f"{name}.weight") for name in names]
        biases = [self._bias(name, self.ops.dtype) for name in names]
        rows = -len(weights[0]) % ALIGNMENT if align_outputs else 0
        columns = -weights[0].shape[1] % ALIGNMENT if align_inputs else 0
        weight = torch.cat([functional.pad(weight, (0, columns, 0, rows)) for weight in weights])
        if all(bias is None for bias in biases):
            return Linear(weight, None)
        padded = []
        for matrix, bias in zip(weights, biases, strict=True):
            filled = matrix.new_zeros(len(matrix), dtype=self.ops.dtype) if bias is None else bias
            padded.append(functional.pad(filled, (0, rows)))
        return Linear(weight, torch.cat(padded))

    def layer(self, name: str, stack: Stack, keys: LayerKeys, epsilon: float, gelu: str = "none") -> Layer:
        keys = LayerKeys(*(f"{name}.{key}".rstrip(".") for key in keys))
        if self.has(f"{keys.mlp}.fc1.weight"):
            mlp_in = self.linear(f"{keys.mlp}.fc1")
            mlp_out = self.linear(f"{keys.mlp}.fc2")
        else:
            mlp_in = self.linear(f"{keys.mlp}.gate_proj", f"{keys.mlp}.up_proj", align_outputs=True)
            mlp_out = self.linear(f"{keys.mlp}.down_proj", align_inputs=True)
        return Layer(
            heads=stack.heads,
            kv_heads=stack.kv_heads,
            attention_norm=self.norm(keys.attention_norm, epsilon),
            query_key_value=self.linear(*map(keys.query_key_value.format, "qkv")),
            attention_out=self.linear(keys.attention_out),
            mlp_norm=self.norm(keys.mlp_norm, epsilon),
            mlp_in=mlp_in,
            mlp_out=mlp_out,
            gelu=gelu,
        )

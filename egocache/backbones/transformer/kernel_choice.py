"""Whether the fused kernels can be used here."""

import os
import shutil
from importlib.util import find_spec

import numpy as np
import torch

from egocache.backbones.transformer.layers import Layer, Linear, Residual
from egocache.backbones.transformer.ops import Norm, Ops
from egocache.backbones.transformer.tree import separate
from egocache.backbones.weights.layout import Layout, Stack
from egocache.devices import is_ampere_or_later
from egocache.errors import log
from egocache.wording import first_line


def why_not_fused(device: torch.device) -> str | None:
    """What rules the fused kernels out on a GPU, as far as can be told without building them."""
    if not is_ampere_or_later(device):
        return "the fused ones need an NVIDIA card from Ampere on"
    if not find_spec("triton"):
        return "the fused ones need Triton"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "the fused ones need a C compiler"
    return None


def choose_ops(device: torch.device, dtype: torch.dtype, sizes: Layout, plain: bool = False) -> Ops:
    """The fused kernels, where this machine can build them and they agree with the plain path."""
    reference = Ops(device, dtype)
    if plain or why_not_fused(device):
        return reference
    try:
        from egocache.backbones.transformer.kernels import FusedOps

        fused = FusedOps(device, dtype)
        for stack in (sizes.audio, sizes.vision, sizes.text):
            expected, got = (_try_layer(ops, stack) for ops in (reference, fused))
            if not (got - expected).norm() < 0.05 * expected.norm():
                raise ArithmeticError("their result is wrong")
        return fused
    except torch.OutOfMemoryError:
        raise
    # Missing Python headers, a broken compiler and too little shared memory each raise something else.
    except Exception as error:
        log.warning(f"the fused GPU kernels can't be used ({first_line(error)}), so the slower plain ones run")
        return reference


def _try_layer(ops: Ops, stack: Stack) -> torch.Tensor:
    generator = torch.Generator(ops.device).manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=ops.device)

    def linear(outputs: int, inputs: int) -> Linear:
        return Linear((noise(outputs, inputs) / inputs**0.5).to(ops.dtype), None)

    width, lengths = stack.width, np.array([70, 30, 100])
    norm = Norm(noise(width), None, 1e-6)
    projected = (stack.heads + 2 * stack.kv_heads) * stack.head_width
    attention, mlp = (linear(projected, width), linear(width, width)), (linear(128, width), linear(width, 64))
    layer = Layer(stack.heads, stack.kv_heads, norm, *attention, norm, *mlp)
    stream, angles = Residual.of(noise(200, width).to(ops.dtype)), noise(200, stack.head_width // 2)
    return layer(ops, stream, ops.attention(separate(lengths), stack.head_width), (angles.cos(), angles.sin())).total()

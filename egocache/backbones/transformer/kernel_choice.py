"""Whether the fused kernels can be used here."""

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.transformer.layers import Layer, Residual
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.loader import ALIGNMENT
from egocache.backbones.transformer.ops import Norm, Ops
from egocache.backbones.transformer.tree import separate
from egocache.backbones.weights.layout import Layout, Stack
from egocache.devices import is_ampere_or_later
from egocache.errors import log
from egocache.wording import first_line

TRIAL_LENGTHS = (70, 30, 100, 56) * 8  # enough tokens for every kernel to be used
TUNING_QUERIES = 4096  # a whole block's tree, since each run of queries would add a copy of its keys to keep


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
    return _tried("kernels:FusedOps", reference, [sizes.audio, sizes.vision, sizes.text], _try_layer)


def choose_tuning_ops(chosen: Ops, sizes: Layout) -> Ops:
    """Operations with a backward pass for the language model. They are fused if the `chosen` ones are."""
    reference = Ops(chosen.device, chosen.dtype)
    reference.queries_at_once = TUNING_QUERIES
    if chosen.name == Ops.name:
        return reference
    return _tried("gradient_kernels:DifferentiableOps", reference, [sizes.text], _try_gradient)


def _tried(name: str, reference: Ops, stacks: Sequence[Stack], trial: Callable[[Ops, Stack], Tensor]) -> Ops:
    def agrees(stack: Stack) -> bool:
        with torch.cuda.device(reference.device if reference.device.type == "cuda" else -1):
            expected, got = (trial(ops, stack) for ops in (reference, fused))
            return bool((got - expected).norm() < 0.05 * expected.norm())

    try:
        fused = resolve_name(f"{__package__}.{name}")(reference.device, reference.dtype)
        # Each stack's kernels take seconds to build, and the compiler lets other threads run.
        with ThreadPoolExecutor(len(stacks)) as pool:
            if not all(pool.map(agrees, stacks)):
                raise ArithmeticError("their result is wrong")
        return fused
    except torch.OutOfMemoryError:
        raise
    # Missing Python headers, a broken compiler and too little shared memory each raise something else.
    except Exception as error:
        log.warning(f"the fused GPU kernels can't be used ({first_line(error)}), so the slower plain ones run")
        return reference


@torch.enable_grad()
def _try_gradient(ops: Ops, stack: Stack) -> Tensor:
    generator = torch.Generator(ops.device).manual_seed(1)
    offset = torch.zeros(sum(TRIAL_LENGTHS), stack.width, dtype=ops.dtype, device=ops.device, requires_grad=True)
    direction = torch.randn(offset.shape, generator=generator, device=ops.device)
    # Less what the residual stream passes straight back, which would hide an error.
    return torch.autograd.grad(_try_layer(ops, stack, offset), offset, direction)[0] - direction


def _try_layer(ops: Ops, stack: Stack, offset: Tensor | float = 0) -> Tensor:
    generator = torch.Generator(ops.device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=ops.device)

    def linear(outputs: int, inputs: int) -> Linear:
        return Linear((noise(outputs, inputs) / inputs**0.5).to(ops.dtype), noise(outputs).to(ops.dtype) / 4)

    width, tokens, hidden = stack.width, sum(TRIAL_LENGTHS), stack.mlp + -stack.mlp % ALIGNMENT
    norm = Norm(noise(width), None, 1e-6)
    projected = (stack.heads + 2 * stack.kv_heads) * stack.head_width
    attention = linear(projected, width), linear(width, width)
    layer = Layer(stack.heads, stack.kv_heads, norm, *attention, norm, linear(2 * hidden, width), linear(width, hidden))
    stream, angles = Residual.of(noise(tokens, width).to(ops.dtype) + offset), noise(tokens, stack.head_width // 2)
    attend = ops.attention(separate(np.array(TRIAL_LENGTHS)), stack.head_width)
    return layer(ops, stream, attend, (angles.cos(), angles.sin())).total()

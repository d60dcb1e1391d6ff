"""Whether the fused kernels can be used here."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.transformer.layers import Layer
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.loader import ALIGNMENT
from egocache.backbones.transformer.ops import Norm, Ops
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import separate
from egocache.backbones.weights.layout import Layout, Stack
from egocache.devices import why_not_fused
from egocache.errors import log
from egocache.terminal.wording import first_line

TRIAL_LENGTHS = (70, 30, 356, 56) * 4  # enough tokens for every kernel to be used, on tiles with a mask and without
TUNING_QUERIES = 4096  # a whole block's tree, since each run of queries would add a copy of its keys to keep
Trial = Callable[[Ops], Tensor]


def choose_ops(device: torch.device, dtype: torch.dtype, sizes: Layout, plain: bool = False) -> Ops:
    """The fused kernels, where this machine can build them and they agree with the plain path."""
    reference = Ops(device, dtype)
    if plain or why_not_fused(device):
        return reference
    trials = [
        partial(_try_layer, sizes.audio, whisper=True),
        *(partial(_try_layer, stack) for stack in (sizes.vision, sizes.text)),
    ]
    return _tried("kernels:FusedOps", reference, trials)


def choose_tuning_ops(chosen: Ops, sizes: Layout) -> Ops:
    """Operations with a backward pass for the language model. They are fused if the `chosen` ones are."""
    reference = Ops(chosen.device, chosen.dtype)
    reference.queries_at_once = TUNING_QUERIES
    if chosen.name == Ops.name:
        return reference
    return _tried("gradient_kernels:DifferentiableOps", reference, [partial(_try_gradient, sizes.text)])


def _tried(name: str, reference: Ops, trials: Sequence[Trial]) -> Ops:
    def agrees(trial: Trial) -> bool:
        with torch.cuda.device(reference.device if reference.device.type == "cuda" else -1):
            expected, got = (trial(ops) for ops in (reference, fused))
            return bool((got - expected).norm() < 0.05 * expected.norm())

    try:
        fused = resolve_name(f"{__package__}.{name}")(reference.device, reference.dtype)
        # Each stack's kernels take seconds to build, and the compiler lets other threads run.
        with ThreadPoolExecutor(len(trials)) as pool:
            if not all(pool.map(agrees, trials)):
                raise ArithmeticError("their result is wrong")
        return fused
    except torch.OutOfMemoryError:
        raise
    # Missing Python headers, a broken compiler and too little shared memory each raise something else.
    except Exception as error:
        log.warning(f"the fused GPU kernels can't be used ({first_line(error)}), so the slower plain ones run")
        return reference


@torch.enable_grad()
def _try_gradient(stack: Stack, ops: Ops) -> Tensor:
    generator = torch.Generator(ops.device).manual_seed(1)
    offset = torch.zeros(sum(TRIAL_LENGTHS), stack.width, dtype=ops.dtype, device=ops.device, requires_grad=True)
    direction = torch.randn(offset.shape, generator=generator, device=ops.device)
    # Less what the residual stream passes straight back, which would hide an error.
    return torch.autograd.grad(_try_layer(stack, ops, offset), offset, direction)[0] - direction


def _try_layer(stack: Stack, ops: Ops, offset: Tensor | float = 0, whisper: bool = False) -> Tensor:
    """Whisper's layers have a LayerNorm, no gate and no rotary positions."""
    generator = torch.Generator(ops.device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=ops.device)

    def linear(outputs: int, inputs: int) -> Linear:
        return Linear((noise(outputs, inputs) / inputs**0.5).to(ops.dtype), noise(outputs).to(ops.dtype) / 4)

    width = stack.width
    tokens = sum(TRIAL_LENGTHS)
    hidden = stack.mlp + -stack.mlp % ALIGNMENT
    norm = Norm(noise(width), noise(width) if whisper else None, 1e-6)
    projected = (stack.heads + 2 * stack.kv_heads) * stack.head_width
    attention = linear(projected, width), linear(width, width)
    mlp = linear(hidden if whisper else 2 * hidden, width), linear(width, hidden)
    layer = Layer(stack.heads, stack.kv_heads, norm, *attention, norm, *mlp)
    stream = Residual.of(noise(tokens, width).to(ops.dtype) + offset)
    angles = noise(tokens, stack.head_width // 2)
    attend = ops.attention(separate(np.array(TRIAL_LENGTHS)), stack, None if whisper else (angles.cos(), angles.sin()))
    return layer(ops, stream, attend).total()

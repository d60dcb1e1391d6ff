"""Builds the Triton kernels for a card that need not be here, and prints what each needs as a line of JSON.

    python -m tests.support.kernel_builds 86 float32 qwen3b qwen7b minicpmo

It is a program because Triton decides on import whether it compiles or interprets.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from egocache.backbones import BACKBONES
from egocache.backbones.transformer import attention_kernels, gated_kernel
from egocache.backbones.transformer.gradient_kernels import DifferentiableOps
from egocache.backbones.transformer.kernels import FusedOps
from egocache.backbones.transformer.layers import Layer
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.loader import ALIGNMENT
from egocache.backbones.transformer.ops import Norm
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import separate

META = torch.device("meta")
TOKENS = gated_kernel.MIN_TOKENS


def build_and_never_run(capability):
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(card)
    attention_kernels.is_hopper = gated_kernel.is_hopper = lambda _: capability == 90
    run = triton.JITFunction.run

    def build(kernel, *arguments, warmup, **options):
        built = run(kernel, *arguments, warmup=True, **options).metadata
        print(json.dumps({"kernel": built.name, "shared": built.shared, "fuses": built.enable_fp_fusion}), flush=True)

    triton.JITFunction.run = build


def run_layer(ops, stack, whisper=False):
    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, device=META, dtype=dtype)

    def linear(outputs, inputs):
        return Linear(empty(outputs, inputs, dtype=ops.dtype), empty(outputs, dtype=ops.dtype))

    width = stack.width
    hidden = stack.mlp + -stack.mlp % ALIGNMENT
    norm = Norm(empty(width), empty(width) if whisper else None, 1e-6)
    attention = linear((stack.heads + 2 * stack.kv_heads) * stack.head_width, width), linear(width, width)
    mlp = linear(hidden if whisper else 2 * hidden, width), linear(width, hidden)
    layer = Layer(stack.heads, stack.kv_heads, norm, *attention, norm, *mlp)
    rotation = None if whisper else (empty(TOKENS, stack.head_width // 2),) * 2
    inputs = empty(TOKENS, width).requires_grad_(isinstance(ops, DifferentiableOps))
    return layer(ops, Residual.of(inputs), ops.attention(separate(np.array([TOKENS])), stack, rotation)).total()


def main(capability, dtype, *backbones):
    build_and_never_run(int(capability))
    fused = FusedOps(META, getattr(torch, dtype))
    for name in backbones:
        sizes = BACKBONES[name].sizes
        run_layer(fused, sizes.audio, whisper=True)
        run_layer(fused, sizes.vision)
        run_layer(fused, sizes.text)
        run_layer(DifferentiableOps(META, fused.dtype), sizes.text).sum().backward()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A gated MLP's first product with its activation, for Hopper cards. Only the activation reaches memory.

Joining the audio tower's GELU to its product gained nothing, and our own kernel for the other products was slower
than cuBLAS.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from egocache.backbones.transformer.launching import launch
from egocache.devices import is_hopper

ROWS, COLUMNS, DEPTH = 128, 128, 64  # of a tile. Its columns come from the gate and from the up projection alike.
GROUP, STAGES = 16, 4  # tiles of rows that go through the weights together, so that those stay in the cache
MIN_TOKENS = 2048  # with fewer, the last wave of tiles leaves too much of the card idle


@triton.jit(do_not_specialize=["tokens"])
def _gated_product(
    inputs: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor_descriptor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    ON_CARD: tl.constexpr,
) -> None:
    down, across = tl.cdiv(tokens, ROWS), OUTPUTS // COLUMNS
    # The tile is counted a second time for the store, so that the next one's loads need not wait for it.
    stored = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        row, column = _place(tile, down, across, GROUP)
        both = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
        for at in range(0, WIDTH, DEPTH):
            part = weights.load([0, column * COLUMNS, at]).reshape(2 * COLUMNS, DEPTH)
            both = tl.dot(inputs.load([row * ROWS, at]), part.T, both)
        stored += PROGRAMS
        row, column = _place(stored, down, across, GROUP)
        gate, up = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        if bias is not None:
            columns = column * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            gate, up = gate + tl.load(bias + columns), up + tl.load(bias + OUTPUTS + columns)
        out.store([row * ROWS, column * COLUMNS], (_silu(gate, ON_CARD) * up).to(out.dtype))


@triton.jit
def _silu(gate: tl.tensor, ON_CARD: tl.constexpr) -> tl.tensor:
    """The card has an instruction for tanh, which puts this off by about 1e-5. Triton's interpreter lacks it."""
    if ON_CARD:
        half = gate * 0.5
        return half + half * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [half], tl.float32, True, 1)
    else:
        return gate * tl.sigmoid(gate)


@triton.jit
def _place(tile: tl.tensor, down: tl.tensor, across: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first, within = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = tl.minimum(down - first, GROUP)
    return first + within % height, within // height


def runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and is_hopper(device)


def takes(inputs: Tensor, weight: Tensor) -> bool:
    if inputs.dtype != weight.dtype:  # as when a float16 model runs in float32
        return False
    return len(inputs) >= MIN_TOKENS and not (len(weight) % (2 * COLUMNS) or weight.shape[1] % DEPTH)


def gated_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is [2 * outputs, width], with the gate's rows first."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # an older Triton lacks it, and runs the other kernels

    (tokens, width) = inputs.shape
    outputs = len(weight) // 2
    tiled = TensorDescriptor.from_tensor
    out = inputs.new_empty(tokens, outputs)
    programs = _count_processors(inputs.device)
    operands = tiled(inputs, [ROWS, DEPTH]), tiled(weight.view(2, outputs, width), [2, COLUMNS, DEPTH]), bias
    shape = tokens, width, outputs, programs, ROWS, COLUMNS, DEPTH, GROUP, inputs.is_cuda
    launch(_gated_product, (programs,), *operands, tiled(out, [ROWS, COLUMNS]), *shape, num_warps=8, num_stages=STAGES)
    return out


@cache
def _count_processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2

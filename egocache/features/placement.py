"""What a model will need on a device, worked out before anything is downloaded or loaded."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from egocache.backbones.choice import model_of, release_of
from egocache.backbones.rows import Architecture, Packaged
from egocache.backbones.weights.headers import read_headers
from egocache.backbones.weights.layout import Layout
from egocache.devices import Card, card_of
from egocache.settings import Execution, Settings

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
BATCH_SIZES = (30, 15, 10, 6, 5, 3, 2, 1)  # each divides a shard
# Language-model tokens a pass, past which a larger batch gains little.
FUSED_TOKEN_BUDGET = 60_000
GPU_TOKEN_BUDGET = 24_000
CPU_TOKEN_BUDGET = 6_000
TUNING_TOKEN_BUDGET = 6_000  # with the fused kernels. The plain ones gain nothing from a second block.
# A pass's peak, in vectors of the MLP's width for each token. Fitted to peaks measured on a GPU.
ACTIVATIONS = 8
KEPT_FOR_GRADIENTS = 6  # such vectors for each token, in each layer
OVERHEAD = 1.5e9  # bytes for CUDA and the video decoders, or for the libraries on a CPU
ENCODER_BYTES = 1e9


@dataclass(frozen=True)
class Placement:
    """How one model will run on one device."""

    model: str
    device: str
    card: Card | None
    dtype: str
    kernels: str
    batch: int  # blocks a pass
    memory: float  # about how many bytes it needs
    available: float  # infinite where that is unknown
    architecture: Architecture

    def __str__(self) -> str:
        if isinstance(self.architecture, Packaged):
            return f"{self.model} runs on one core of the CPU."
        if not self.architecture.has_weights:
            return f"{self.model} is called with one NumPy array at a time, and its results are stored in float16."
        device = f"{self.device} ({self.card.name})" if self.card else self.device
        where = {"cpu": "the CPU", "mps": "mps (untried)"}.get(self.device, device)
        has = f" of the {self.available / 1e9:.1f} GB there" if self.available < math.inf else ""
        text = f"{self.model} runs on {where} in {self.dtype}, with {self.kernels}. "
        if self.architecture.is_measured:  # so its size is not known here
            return text.rstrip()
        text += f"It needs about {self.memory / 1e9:.0f} GB of memory{has}."
        if self.memory > self.available:
            text += " That may not fit; if it fails, choose a smaller backbone or a larger card."
        if self.dtype == "bfloat16" and self.card and self.card.dtype == "float16":
            text += " This card has no bfloat16 arithmetic, so a new cache in --dtype float16 would be faster."
        return text


def place(settings: Settings, device: str, execution: Execution, training: bool = False) -> Placement:
    """`settings` name one model and its dtype. Of a local checkpoint, only the headers are read."""
    release = release_of(settings)
    card = card_of(device)
    dtype = str(settings.dtype)
    sizes = release.sizes
    stored_bytes = 2
    if isinstance(sizes, Layout) and settings.weights is not None:
        headers = read_headers(Path(settings.weights), type(sizes))
        sizes = headers.sizes
        stored_bytes = headers.stored_bytes

    block_tokens = (settings.context + 2) * settings.frame_tokens + 25 * settings.context + 350
    token_budget = GPU_TOKEN_BUDGET if card else CPU_TOKEN_BUDGET
    kernels = "PyTorch's own kernels"
    weight_bytes = ENCODER_BYTES
    block_bytes = 0
    if isinstance(sizes, Layout):
        item_bytes = DTYPE_BYTES[dtype]
        weight_bytes = _count_weights(sizes, settings.streams) * min(item_bytes, stored_bytes)
        if dtype == "float16":  # a batch that overflows must fit in float32 too
            item_bytes = DTYPE_BYTES["float32"]
        block_bytes = block_tokens * _values_a_token(sizes, settings.streams, training) * item_bytes
        fused = False
        if card and not execution.plain:
            fused = not card.why_not_fused
            kernels = "fused Triton kernels" if fused else f"{kernels} ({card.why_not_fused})"
        if training:
            token_budget = TUNING_TOKEN_BUDGET if fused else 0
        elif fused:
            token_budget = FUSED_TOKEN_BUDGET

    available = math.inf
    if card:
        # Not what is free at the moment: a resumed run must choose the same batches.
        cap = 1e9 * (execution.gpu_memory or math.inf)
        available = min(card.memory, cap + OVERHEAD)

    def memory_for(batch: int) -> float:
        return weight_bytes + OVERHEAD + batch * block_bytes

    def fits(batch: int) -> bool:
        return batch * block_tokens <= token_budget and memory_for(batch) <= available

    batch = execution.batch or next(filter(fits, BATCH_SIZES), 1)
    return Placement(
        model_of(settings), device, card, dtype, kernels, batch, memory_for(batch), available, release.architecture
    )


def _values_a_token(sizes: Layout, streams: Collection[str], training: bool) -> int:
    """How many numbers a pass holds for each token at its peak."""
    if training:
        return KEPT_FOR_GRADIENTS * sizes.depth * sizes.text.mlp
    widest = sizes.text if "global" in streams else sizes.vision
    return ACTIVATIONS * widest.mlp


def _count_weights(sizes: Layout, streams: Collection[str]) -> int:
    """Count the weights that go to the device. The embedding table stays behind."""
    parts = tuple(f"{sizes.prefix}{part}." for part in sizes.needed_parts(streams))
    shapes = sizes.needed_shapes().items()
    return sum(math.prod(shape) for key, shape in shapes if key.startswith(parts) and "embed_tokens" not in key)

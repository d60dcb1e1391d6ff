"""Weights to a model on a device: what it will need there, and then loading it. Every model is loaded here."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from egocache.auditing.model import audit_before_use
from egocache.backbones import FUNCTION, HUB
from egocache.backbones.checkpoint import Checkpoint
from egocache.backbones.interface import Model, Picture, Weights, open_weights
from egocache.backbones.transformer.kernel_choice import why_not_fused
from egocache.backbones.weights.layout import Layout
from egocache.devices import device_name, is_ampere_or_later
from egocache.errors import EgocacheError
from egocache.settings import Execution, Settings, model_of, release_of
from egocache.store.format import Audit

BATCH_SIZES = (10, 6, 5, 3, 2, 1)  # each divides a shard
# Language-model tokens a pass, past which a larger batch is no faster.
GPU_TOKEN_BUDGET, CPU_TOKEN_BUDGET = 24_000, 6_000
# A pass's peak, in vectors of the MLP's width for each token. Fitted to peaks measured on a GPU.
ACTIVATIONS = 8
KEPT_FOR_GRADIENTS = 6  # such vectors for each token, in each layer
OVERHEAD = 1.5e9  # bytes for CUDA and the video decoders, or for the libraries on a CPU
ENCODER_BYTES = 1e9


@dataclass(frozen=True)
class Placement:
    """How one model will run on one device, worked out before anything is downloaded."""

    model: str
    device: torch.device
    dtype: str
    kernels: str
    batch: int  # blocks a pass
    memory: float  # about how many bytes it needs
    available: float  # infinite where that is unknown
    architecture: str

    def __str__(self) -> str:
        if self.architecture == FUNCTION:
            return f"{self.model} is called with one NumPy array at a time, and its results are stored in float16."
        device = f"{self.device} ({device_name(self.device)})" if self.device.type == "cuda" else self.device
        where = {"cpu": "the CPU", "mps": "mps (untried)"}.get(self.device.type, device)
        has = f" of the {self.available / 1e9:.1f} GB there" if self.available < math.inf else ""
        text = f"{self.model} runs on {where} in {self.dtype}, with {self.kernels}. "
        if self.architecture == HUB:  # whose size is not known here
            return text.rstrip()
        text += f"It needs about {self.memory / 1e9:.0f} GB of memory{has}."
        if self.memory > self.available:
            text += " That may not fit; if it fails, choose a smaller backbone or a larger card."
        if self.dtype == "bfloat16" and self.device.type == "cuda" and not is_ampere_or_later(self.device):
            text += " This card has no bfloat16 arithmetic, so a new cache in --dtype float32 would be faster."
        return text


def place(settings: Settings, device: torch.device, execution: Execution, training: bool = False) -> Placement:
    """`settings` name one model and its dtype. Of a local checkpoint, only the headers are read."""
    sizes, stored_bytes = release_of(settings).sizes, 2
    if (
        settings.backbone
        and settings.weights is not None
        and isinstance(checkpoint := open_weights(settings), Checkpoint)
    ):
        sizes, stored_bytes = checkpoint.sizes, checkpoint.stored_bytes
    item = getattr(torch, str(settings.dtype)).itemsize
    tokens = (settings.context + 2) * settings.frame_tokens + 25 * settings.context + 350  # a block
    weights, a_block, kernels = ENCODER_BYTES, 0, "PyTorch's own kernels"
    if isinstance(sizes, Layout):
        weights = _count_weights(sizes, settings.streams) * min(item, stored_bytes)
        a_block = ACTIVATIONS * tokens * (sizes.text if "global" in settings.streams else sizes.vision).mlp * item
        if training:
            a_block = KEPT_FOR_GRADIENTS * tokens * sizes.depth * sizes.text.mlp * item
        elif device.type == "cuda" and not execution.plain:
            obstacle = why_not_fused(device)
            kernels = f"{kernels} ({obstacle})" if obstacle else "fused Triton kernels"
    available = math.inf
    if device.type == "cuda":
        # Not what is free at the moment: a resumed run must choose the same batches.
        total = torch.cuda.get_device_properties(device).total_memory
        available = min(total, 1e9 * (execution.gpu_memory or math.inf) + OVERHEAD)
    budget, fixed = GPU_TOKEN_BUDGET if device.type == "cuda" else CPU_TOKEN_BUDGET, weights + OVERHEAD
    fitting = (size for size in BATCH_SIZES if size * tokens <= budget and fixed + size * a_block <= available)
    batch = execution.batch or next(fitting, 1)
    memory, architecture = fixed + batch * a_block, release_of(settings).architecture.name
    return Placement(model_of(settings), device, str(settings.dtype), kernels, batch, memory, available, architecture)


def _count_weights(sizes: Layout, streams: Collection[str]) -> int:
    """Count the weights that go to the device. The embedding table stays behind."""
    parts = tuple(f"{sizes.prefix}{part}." for part in sizes.needed_parts(streams))
    shapes = sizes.needed_shapes().items()
    return sum(math.prod(shape) for key, shape in shapes if key.startswith(parts) and "embed_tokens" not in key)


def load_model(
    checkpoint: Weights,
    settings: Settings,
    device: torch.device,
    pictures: Collection[Picture | None],
    plain: bool,
    audit: bool,
    refreshes: Collection[str] = (),
) -> tuple[Model, Audit]:
    """`pictures` are the sizes of the recordings that it will see, with None for one that has no video.

    It is audited with each policy in `refreshes`, besides that of `settings`.
    """
    try:
        ops = checkpoint.choose_ops(device, getattr(torch, str(settings.dtype)), plain)
        outcome: Audit = "skipped"
        for refresh in sorted({settings.refresh, *refreshes}) if audit or device.type == "mps" else ():
            found = audit_before_use(checkpoint, ops, replace(settings, refresh=refresh), pictures)
            outcome = outcome if outcome == "incomplete" else found
        return checkpoint.load(ops, settings.streams, any(pictures), settings.query), outcome
    except torch.OutOfMemoryError:
        raise EgocacheError(f"{device}: out of GPU memory while loading the weights") from None

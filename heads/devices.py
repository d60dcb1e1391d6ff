"""What every computation on a device needs: a seed, a precision and enough memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from egocache import EgocacheError


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def free_on_gpu(device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return free


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EgocacheError("out of GPU memory; free the card, lower --batch-size, or give --device cpu") from None


@contextmanager
def seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """Seed PyTorch from these numbers alone, and put the caller's random state back afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Make the current GPU draw from this generator. A graph that is recorded meanwhile always will."""
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    before = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(before)


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """On a GPU, make it the current device and use TF32 for matrix products."""
    if device.type != "cuda":
        yield
        return
    with matmul_precision("tf32"), torch.cuda.device(device):
        yield


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Set how a GPU multiplies float32 matrices: "tf32" is fast, and "ieee" is exact."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = precision
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before

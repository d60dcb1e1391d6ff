"""Choosing the device, and what every computation on it needs: a seed, a precision and enough memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

import egocache
from egocache import EgocacheError
from heads.settings import Execution


def with_device(execution: Execution | None) -> Execution:
    """Choose and try the device, so that a command does this once and before any work."""
    execution = execution or Execution()
    return replace(execution, device=str(egocache.choose_device(execution.device)))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def for_the_backbone(execution: Execution) -> egocache.Execution:
    devices = [execution.device] if execution.device else []
    return egocache.Execution(
        devices=devices, plain=execution.plain, audit=execution.audit, progress=execution.progress
    )


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EgocacheError("out of GPU memory; free the card, lower --batch-size, or give --device cpu") from None


@contextmanager
def seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """Seed PyTorch from these numbers alone, and put the caller's random state back afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """On a GPU, make it the current device and use TF32 for matrix products."""
    if device.type != "cuda":
        yield
        return
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        with torch.cuda.device(device):
            yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before

"""Which devices to run on, and in what arithmetic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from egocache.errors import EgocacheError


def choose_devices(names: Sequence[str]) -> list[torch.device]:
    """A bare number names a GPU."""
    devices = []
    for name in names or ["cuda" if torch.cuda.is_available() else "cpu"]:
        kind, _, number = (f"cuda:{name}" if name.isdecimal() else name).partition(":")
        if name == "cpu":
            devices.append(torch.device("cpu"))
        elif kind != "cuda" or not (number or "0").isdecimal():
            raise EgocacheError(f"device {name!r}: give cpu, cuda, cuda:N or a GPU's number")
        elif int(number or 0) >= torch.cuda.device_count():
            raise EgocacheError(f"device {name!r}: PyTorch finds {torch.cuda.device_count()} GPU(s) here")
        else:
            devices.append(torch.device("cuda", int(number or 0)))
    return devices


def default_dtype(devices: Sequence[torch.device]) -> str:
    native = all(device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) for device in devices)
    return "bfloat16" if native else "float32"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@cache  # PyTorch keeps freed memory by stream
def _model_stream(device: torch.device) -> torch.cuda.Stream:
    """The video engines use the default stream, where each frame would wait for a whole batch."""
    return torch.cuda.Stream(device)


@contextmanager
def running_on(device: torch.device, gpu_memory: float | None) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    threads, fraction = torch.get_num_threads(), torch.cuda.get_per_process_memory_fraction(device)
    # The cores are for decoding. PyTorch's idle threads would spin on them.
    torch.set_num_threads(1)
    if gpu_memory is not None:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, gpu_memory * 1e9 / total), device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_model_stream(device)):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.cuda.set_per_process_memory_fraction(fraction, device)


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """cuDNN rounds a float32 convolution to 10 bits."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before

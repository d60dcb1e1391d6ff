"""What planning needs to know about the devices. PyTorch is slow to import, so it is asked only about a GPU."""

import ctypes
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

NVIDIA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
AMD_DRIVERS = ("/dev/kfd", "/dev/dxg")  # on Linux and in WSL. PyTorch's ROCm builds call those cards "cuda" too.


class Card(NamedTuple):
    name: str
    memory: float  # in bytes
    has_bfloat16: bool
    why_not_fused: str | None


def device_names(given: Sequence[str]) -> list[str]:
    """The names of the devices that `choose_devices` gives. An Apple GPU is used only when it is asked for."""
    if list(given) == ["cpu"] or not (given or _should_look_for_a_gpu()):
        return ["cpu"]
    from egocache.devices import choose_devices

    return list(map(str, choose_devices(given)))


def _should_look_for_a_gpu() -> bool:
    """Without a driver there is none to find. Once PyTorch is imported, asking it costs nothing."""
    if "torch" in sys.modules or shutil.which("nvidia-smi") or any(Path(each).exists() for each in AMD_DRIVERS):
        return True
    with suppress(OSError):
        return bool(ctypes.CDLL(NVIDIA_DRIVER))
    return False


def card_of(device: str) -> Card | None:
    """None for a device that is not a CUDA card."""
    if not device.startswith("cuda"):
        return None
    import torch

    from egocache.devices import device_name, is_ampere_or_later, why_not_fused

    memory = torch.cuda.get_device_properties(card := torch.device(device)).total_memory
    return Card(device_name(card), memory, is_ampere_or_later(card), why_not_fused(card))


def default_dtype(devices: Sequence[str]) -> str:
    return "bfloat16" if all(card and card.has_bfloat16 for card in map(card_of, devices)) else "float32"

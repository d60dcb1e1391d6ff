"""Which devices to run on, and in what arithmetic."""

import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from egocache.errors import EgocacheError, log
from egocache.terminal.wording import counted, first_line

AMPERE = (8, 0)  # the first cards with bfloat16 arithmetic, and the oldest that Triton supports
INSTALL = "pip install --force-reinstall torch torchvision"
INSTALL_CUDA_12 = f"{INSTALL} --index-url https://download.pytorch.org/whl/cu126"
INSTALL_CUDA_13 = f"{INSTALL} --index-url https://download.pytorch.org/whl/cu130"
NO_CARD = ("Found no NVIDIA driver", "No CUDA GPUs are available")  # PyTorch's words


class Card(NamedTuple):
    """What planning needs to know about a GPU."""

    name: str
    memory: float  # in bytes
    dtype: str  # the one that suits it
    why_not_fused: str | None


def choose_device(name: str | None = None) -> torch.device:
    """The device of that name, once an operation has worked on it. The default is the first GPU, else the CPU.

    The names are "cpu", "cuda", "cuda:N", a GPU's number, and "mps".
    """
    device = _named(name) if name else _default_device()
    _try_an_operation(device)
    return device


def choose_devices(names: Sequence[str]) -> list[torch.device]:
    if len(names) < 2:
        return [choose_device(*names)]
    devices = list(map(_named, names))
    # Each is tried in another process, since this one would hold memory on the card while its worker runs.
    for device in dict.fromkeys(devices):
        if device.type == "cpu":
            continue
        tried = subprocess.run([sys.executable, "-m", __name__, str(device)], capture_output=True, text=True)
        if tried.returncode:
            raise EgocacheError(tried.stderr.strip().rpartition("\n")[2])
    return devices


def device_names(given: Sequence[str]) -> list[str]:
    """The names of the devices that `choose_devices` gives. An Apple GPU is used only when it is asked for."""
    return [str(device) for device in choose_devices(given)]


def card_of(name: str) -> Card | None:
    """None for a device that is not a CUDA card."""
    if not name.startswith("cuda"):
        return None
    device = torch.device(name)
    memory = torch.cuda.get_device_properties(device).total_memory
    return Card(device_name(device), memory, _dtype_for(device), why_not_fused(device))


def _dtype_for(card: torch.device) -> str:
    if not is_nvidia(card):  # nothing narrower has been tried on one
        return "float32"
    return "bfloat16" if is_ampere_or_later(card) else "float16"


def default_dtype(devices: Sequence[str]) -> str:
    """The dtype of a new cache, which must suit all the devices that work on it."""
    suited = {card.dtype if card else "float32" for card in map(card_of, devices)}
    return next((dtype for dtype in ("float32", "float16") if dtype in suited), "bfloat16")


def _default_device() -> torch.device:
    found, problem = _look_for_cuda()
    if problem:
        _warn_once(f"the GPU is NOT used, so this runs on the CPU, which is far slower. {problem}")
    return torch.device("cuda", 0) if found else torch.device("cpu")


def _named(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise EgocacheError("--device mps: PyTorch finds no Apple GPU here")
        return torch.device("mps")
    full_name = f"cuda:{name}" if name.isdecimal() else name
    kind, _, number = full_name.partition(":")
    number = number or "0"
    if kind != "cuda" or not number.isdecimal():
        raise EgocacheError(f"--device {name}: give cpu, cuda, cuda:N, a GPU's number or mps")
    found, problem = _look_for_cuda()
    count = torch.cuda.device_count() if found else 0
    if int(number) >= count:
        raise EgocacheError(f"--device {name}: PyTorch finds {counted(count, 'GPU')} here. {problem or ''}".rstrip())
    return torch.device("cuda", int(number))


def _look_for_cuda() -> tuple[bool, str | None]:
    """Whether PyTorch can use a card. Where the machine has one that it can't use, also the cause and the cure."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True, None
    if not torch.backends.cuda.is_built():
        if not shutil.which("nvidia-smi"):
            return False, None
        return False, f"This PyTorch was built for CPUs only. Install one with CUDA: {_install_newest()}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(caught[0].message if caught else error)
    else:
        return False, None
    if "too old" in cause:
        return False, (
            f"The NVIDIA driver is too old for this PyTorch, which needs CUDA {torch.version.cuda}. "
            f"Update the driver, or install a PyTorch for CUDA 12: {INSTALL_CUDA_12}"
        )
    if any(words in cause for words in NO_CARD):
        return False, None
    return False, f"CUDA doesn't start: {first_line(cause)}"


def _install_newest() -> str:
    """On Windows, the PyTorch from PyPI has no CUDA."""
    return INSTALL_CUDA_13 if sys.platform == "win32" else INSTALL


def _try_an_operation(device: torch.device) -> None:
    if device.type == "cpu":
        return
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch's own account of an old card is 20 lines long
            ones = torch.ones(8, 8, device=device)
            (ones @ ones).sum().item()
    except RuntimeError as error:
        raise EgocacheError(f"{device} ({device_name(device)}) can't be used. {_diagnose(device, error)}") from None
    if device.type == "mps":
        _warn_once("mps is UNTRIED: egocache has never run on an Apple GPU, so each model is audited before it is used")


def _diagnose(device: torch.device, error: RuntimeError) -> str:
    if is_nvidia(device):
        major, minor = torch.cuda.get_device_capability(device)
        built = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
        if "no kernel image" in str(error) or 10 * major + minor < min(built, default=0):
            newer = 10 * major + minor > max(built, default=0)
            cure = _install_newest() if newer else INSTALL_CUDA_12
            return (
                f"This PyTorch, built for CUDA {torch.version.cuda}, has no code for a card of compute capability "
                f"{major}.{minor}. Give --device cpu, or install one that has: {cure}"
            )
    return f"A first operation on it failed: {first_line(error)}. Give another --device"


@cache
def _warn_once(text: str) -> None:
    log.warning(text)


def is_nvidia(device: torch.device) -> bool:
    """PyTorch calls an AMD card "cuda" too, and gives it a capability: an MI200 has Hopper's."""
    return device.type == "cuda" and not torch.version.hip


def is_hopper(device: torch.device) -> bool:
    return is_nvidia(device) and torch.cuda.get_device_capability(device) == (9, 0)


def is_ampere_or_later(device: torch.device) -> bool:
    return is_nvidia(device) and torch.cuda.get_device_capability(device) >= AMPERE


def why_not_fused(device: torch.device) -> str | None:
    """What rules the fused kernels out on a GPU, as far as can be told without building them."""
    if not is_ampere_or_later(device):
        return "the fused ones need an NVIDIA card from Ampere on"
    if not find_spec("triton"):
        return "the fused ones need Triton"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "the fused ones need a C compiler"
    return None


def decoding_gpu(device: torch.device, plain: bool) -> int | None:
    """The number of the card that decodes video, or None where the cores do."""
    return device.index if is_nvidia(device) and not plain else None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@cache  # PyTorch keeps freed memory by stream
def _model_stream(device: torch.device) -> torch.cuda.Stream:
    """The video engines use the default stream, where each frame would wait for a whole batch."""
    return torch.cuda.Stream(device)


@contextmanager
def running_on(device: torch.device, gpu_memory: float | None) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    threads = torch.get_num_threads()
    fraction = torch.cuda.get_per_process_memory_fraction(device)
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
def without_cudnn() -> Iterator[None]:
    """cuDNN rounds float32 convolutions and recurrent layers to 10 bits.

    PyTorch's own `cudnn.flags` raises an error once a program has set one operation's `fp32_precision`.
    """
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


if __name__ == "__main__":
    try:
        choose_device(sys.argv[1])
    except EgocacheError as refusal:
        sys.exit(str(refusal))

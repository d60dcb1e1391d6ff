"""Takes a head's tensors out as a run stores them, and builds the head again from them."""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.parameter import is_lazy

from egocache import EgocacheError
from heads.batches.vectors import Shapes
from heads.devices import seeded
from heads.models.parts import FusionHead
from heads.settings import Settings


def state_of(head: FusionHead) -> dict[str, Tensor]:
    """Each tensor is copied, because safetensors refuses tied weights."""
    state = head.stored.state_dict()
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise EgocacheError(f"{head.settings.fusion}: a run stores only tensors, and {key} is not one")
    return {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in state.items()}


def save_state(state: dict[str, Tensor], path: Path) -> None:
    """Write straight from the tensors. Making bytes of them first would copy them twice, and stop other threads."""
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(state, path)
    except SafetensorError as error:  # a full disk must be reported as one
        number = re.search(r"os error (\d+)", str(error))
        if number is None:
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
    path.chmod(usual_mode)  # safetensors lets only the owner read it


def rebuild(
    settings: Settings, shapes: Shapes, seed: int, state: Mapping[str, Tensor], device: torch.device
) -> FusionHead | None:
    """The head with that state, ready to score. None if the state doesn't fit it."""
    # A user's head may hold tensors that its state leaves out, so it is really built, and from the same seed.
    is_own = bool(settings.row.source)
    with seeded(device, seed), nullcontext() if is_own else torch.device("meta"):
        head = settings.row.model(settings, shapes)
    if not is_own:  # the run that we ship stores half precision, to be small
        state = {key: tensor.float() if tensor.dtype == torch.half else tensor for key, tensor in state.items()}
    if not _fits(state, head.stored.state_dict(keep_vars=True)):
        return None
    head.stored.load_state_dict(state, assign=not is_own)
    return head.to(device).eval()


def _fits(state: Mapping[str, Tensor], needed: Mapping[str, Tensor]) -> bool:
    if state.keys() != needed.keys():
        return False
    return all(
        is_lazy(tensor) or (tensor.shape == state[key].shape and tensor.dtype == state[key].dtype)
        for key, tensor in needed.items()
    )

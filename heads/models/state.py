"""Takes a head's tensors out as a run stores them, and builds the head again from them."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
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
    if odd := [key for key in state if not isinstance(state[key], Tensor)]:
        raise EgocacheError(f"{head.settings.fusion}: a run stores only tensors, and {odd[0]} is not one")
    return {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in state.items()}


def rebuild(
    settings: Settings, shapes: Shapes, seed: int, state: Mapping[str, Tensor], device: torch.device
) -> FusionHead | None:
    """The head with that state, ready to score. None if the state doesn't fit it."""
    # A user's head may hold tensors that its state leaves out, so it is really built, and from the same seed.
    is_own = bool(settings.row.source)
    with seeded(device, seed), nullcontext() if is_own else torch.device("meta"):
        head = settings.row.model(settings, shapes)
    needed = head.stored.state_dict(keep_vars=True)
    if state.keys() != needed.keys() or any(
        not is_lazy(tensor) and (tensor.shape, tensor.dtype) != (state[key].shape, state[key].dtype)
        for key, tensor in needed.items()
    ):
        return None
    head.stored.load_state_dict(state, assign=not is_own)
    return head.to(device).eval()

"""Stock transformers in float32, holding one module's weights at a time, so that it fits wherever the model does."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from egocache.backbones.checkpoint import Checkpoint


def without_weights() -> AbstractContextManager[Any]:
    """Modules that are built inside it have their buffers, and parameters without storage."""
    registered: Any = nn.modules.module.register_module_parameter_registration_hook
    handle: AbstractContextManager[Any] = registered(
        lambda _module, _name, parameter: nn.Parameter(parameter.to("meta"), requires_grad=False)
    )
    return handle


def load_when_called(module: Any, key: str, checkpoint: Checkpoint, device: torch.device) -> None:
    # One NaN, shaped like the weight: it takes no memory, and can't be used by mistake without showing.
    nan = torch.full((), torch.nan, device=device)
    absent = {name: nan.expand(each.shape) for name, each in module.named_parameters(recurse=False)}

    def hold(weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            setattr(module, name, nn.Parameter(weight, requires_grad=False))

    def read(key: str) -> Tensor:
        return (checkpoint.merged if checkpoint.adapter else checkpoint.tensor)(key).to(device).float()

    if not absent:
        return
    hold(absent)
    if isinstance(module, nn.Embedding):
        vars(module)["forward"] = lambda ids: checkpoint.tensor(f"{key}.weight")[ids.cpu()].to(device).float()
        return
    # Hooks and not a wrapper, so that no frame of ours is in the traceback of a failure inside transformers.
    module.register_forward_pre_hook(lambda *_: hold({name: read(f"{key}.{name}") for name in absent}))
    module.register_forward_hook(lambda *_: hold(absent), always_call=True)

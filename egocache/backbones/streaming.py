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
    forward = module.forward

    def hold(weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            setattr(module, name, nn.Parameter(weight, requires_grad=False))

    def read(key: str) -> Tensor:
        return (checkpoint.merged if checkpoint.adapter else checkpoint.tensor)(key).to(device).float()

    def loaded(*arguments: Any, **options: Any) -> Any:
        if isinstance(module, nn.Embedding):
            return checkpoint.tensor(f"{key}.weight")[arguments[0].cpu()].to(device).float()
        hold({name: read(f"{key}.{name}") for name in absent})
        try:
            return forward(*arguments, **options)
        finally:
            hold(absent)

    if absent:
        hold(absent)
        module.forward = loaded

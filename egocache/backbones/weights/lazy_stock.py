"""Stock transformers in float32, holding one module's weights at a time, so that it fits wherever the model does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from egocache.backbones.checkpoint import Checkpoint


def load_lazily(
    checkpoint: Checkpoint, build: Callable[[dict[str, Any]], Any], device: torch.device, held: tuple[str, ...] = ()
) -> Any:
    """Build a stock model from the checkpoint's config. Only the parts named in `held` keep their weights."""
    registered: Any = nn.modules.module.register_module_parameter_registration_hook
    # Modules that are built in here have their buffers, and parameters without storage.
    with registered(lambda _module, _name, parameter: nn.Parameter(parameter.to("meta"), requires_grad=False)):
        model = build(checkpoint.config)
    weights = {key: checkpoint.merged(key).to(device) for key in model.state_dict() if key.startswith(held)}
    model.load_state_dict(weights, strict=False, assign=True)
    for name, module in model.named_modules():
        if not name.startswith(held):
            _load_when_called(module, checkpoint.sizes.hub_key(name), checkpoint, device)
    return model.to(device)


def _load_when_called(module: Any, key: str, checkpoint: Checkpoint, device: torch.device) -> None:
    # One NaN, shaped like the weight: it takes no memory, and can't be used by mistake without showing.
    nan = torch.full((), torch.nan, device=device)
    absent = {name: nan.expand(weight.shape) for name, weight in module.named_parameters(recurse=False)}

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

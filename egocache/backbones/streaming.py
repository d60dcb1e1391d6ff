"""Stock transformers in float32, holding one module's weights at a time, so that it fits wherever the model does."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen2_5OmniThinkerConfig

from egocache.backbones.qwen.checkpoint import Checkpoint
from egocache.backbones.qwen.stock import StockModel, StockThinker
from egocache.devices import exact_convolutions


def checkpoint_key(module_name: str) -> str:
    """Where the library nests the three parts changes between its versions. The keys on disk don't."""
    return "thinker." + re.sub(r"^model\.(?=audio_tower|visual)|(?<=^model\.)language_model\.", "", module_name)


@contextmanager
def streamed_stock(checkpoint: Checkpoint, device: torch.device) -> Iterator[StockThinker]:
    config = Qwen2_5OmniThinkerConfig(**copy.deepcopy(checkpoint.config["thinker_config"]))
    config._attn_implementation = "sdpa"
    registered: Any = nn.modules.module.register_module_parameter_registration_hook
    with registered(lambda _module, _name, parameter: nn.Parameter(parameter.to("meta"), requires_grad=False)):
        model = StockModel(config)
    model.lm_head = nn.Identity()
    for name, module in model.named_modules():
        _load_when_called(module, checkpoint_key(name), checkpoint, device)
    with exact_convolutions():
        yield StockThinker(model.to(device))


def _load_when_called(module: Any, key: str, checkpoint: Checkpoint, device: torch.device) -> None:
    # One NaN, shaped like the weight: it takes no memory, and can't be used by mistake without showing.
    nan = torch.full((), torch.nan, device=device)
    absent = {name: nan.expand(each.shape) for name, each in module.named_parameters(recurse=False)}
    forward = module.forward

    def hold(weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            setattr(module, name, nn.Parameter(weight, requires_grad=False))

    def loaded(*arguments: Any, **options: Any) -> Any:
        if isinstance(module, nn.Embedding):
            return checkpoint.tensor(f"{key}.weight")[arguments[0].cpu()].to(device).float()
        hold({name: checkpoint.tensor(f"{key}.{name}").to(device).float() for name in absent})
        try:
            return forward(*arguments, **options)
        finally:
            hold(absent)

    if absent:
        hold(absent)
        module.forward = loaded

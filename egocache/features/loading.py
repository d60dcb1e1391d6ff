"""Weights to a model on a device. Every model is loaded here."""

from collections.abc import Collection
from dataclasses import replace

import torch

from egocache.auditing.model import audit_before_use
from egocache.backbones.function import Function
from egocache.backbones.interface import Model, Picture, Weights
from egocache.errors import EgocacheError
from egocache.settings import Settings
from egocache.store.format import Audit


def load_model(
    checkpoint: Weights,
    settings: Settings,
    device: torch.device,
    pictures: Collection[Picture | None],
    plain: bool,
    audit: bool,
    refreshes: Collection[str] = (),
) -> tuple[Model, Audit]:
    """`pictures` are the sizes of the recordings that it will see, with None for one that has no video.

    It is audited with each policy in `refreshes`, besides that of `settings`.
    """
    try:
        ops = checkpoint.choose_ops(device, getattr(torch, str(settings.dtype)), plain)
        outcome: Audit = "skipped"
        audited = audit or device.type == "mps" or isinstance(checkpoint, Function)
        for refresh in sorted({settings.refresh, *refreshes}) if audited else ():
            found = audit_before_use(checkpoint, ops, replace(settings, refresh=refresh), pictures)
            outcome = outcome if outcome == "incomplete" else found
        return checkpoint.load(ops, settings.streams, any(pictures), settings.query), outcome
    except torch.OutOfMemoryError:
        raise EgocacheError(f"{device}: out of GPU memory while loading the weights") from None

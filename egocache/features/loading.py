"""Weights to a model on a device, audited on the way. Everything that runs a model loads it here."""

from collections.abc import Collection

import torch

from egocache.auditing.model import audit_before_use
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
) -> tuple[Model, Audit]:
    """`pictures` are the sizes of the recordings that it will see, with None for one that has no video."""
    try:
        ops = checkpoint.choose_ops(device, getattr(torch, str(settings.dtype)), plain)
        outcome = audit_before_use(checkpoint, ops, settings, pictures) if audit or device.type == "mps" else "skipped"
        return checkpoint.load(ops, settings.streams, any(pictures), settings.query), outcome
    except torch.OutOfMemoryError:
        raise EgocacheError(f"{device}: out of GPU memory while loading the weights") from None

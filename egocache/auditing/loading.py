"""Weights to a model on a device. Every model is loaded here, so none can miss the short audit."""

from collections.abc import Collection
from dataclasses import replace

import torch

from egocache.auditing.model import audit_before_use
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Model, Weights
from egocache.backbones.rows import Picture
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
    is_function = not release_of(settings).architecture.has_weights
    try:
        ops = checkpoint.choose_ops(device, getattr(torch, str(settings.dtype)), plain)
        outcome: Audit = "skipped"
        if audit or device.type == "mps" or is_function:
            outcomes = [
                audit_before_use(checkpoint, ops, replace(settings, refresh=refresh), pictures)
                for refresh in sorted({settings.refresh, *refreshes})
            ]
            outcome = "incomplete" if "incomplete" in outcomes else "passed"
        return checkpoint.load(ops, settings.streams, any(pictures), settings.query), outcome
    except torch.OutOfMemoryError:
        raise EgocacheError(f"{device}: out of GPU memory while loading the weights") from None

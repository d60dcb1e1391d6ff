"""Weights to a model on a device. No model may be used before its short audit, unless the user skips that."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from egocache.auditing.conditions import audit_conditions
from egocache.auditing.model import audit_before_use
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Model, Weights
from egocache.backbones.rows import Picture
from egocache.backbones.transformer.ops import Ops
from egocache.errors import EgocacheError
from egocache.files import remembered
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
    is_function = not release_of(settings).architecture.has_stock
    with _needing_memory(device):
        ops = ops_for(checkpoint, settings, device, plain)
        outcome: Audit = "skipped"
        if audit or device.type == "mps" or is_function:
            outcome = audit_model(checkpoint, ops, settings, pictures, refreshes)
        return checkpoint.load(ops, settings.streams, any(pictures), settings.query), outcome


def ops_for(checkpoint: Weights, settings: Settings, device: torch.device, plain: bool) -> Ops:
    return checkpoint.choose_ops(device, getattr(torch, str(settings.dtype)), plain)


def audit_model(
    checkpoint: Weights,
    ops: Ops,
    settings: Settings,
    pictures: Collection[Picture | None],
    refreshes: Collection[str] = (),
) -> Audit:
    """The short audit with each policy. A disagreement raises an error."""
    with _needing_memory(ops.device):
        outcomes = [
            audit_before_use(checkpoint, ops, replace(settings, refresh=refresh), pictures)
            for refresh in sorted({settings.refresh, *refreshes})
        ]
    return "incomplete" if "incomplete" in outcomes else "passed"


def has_passed(checkpoint: Weights, ops: Ops, settings: Settings, pictures: Collection[Picture | None]) -> bool:
    """Whether a pass of the short audit is remembered, so that asking for it takes no time."""
    conditions = audit_conditions(checkpoint, ops, settings, pictures)
    return bool(conditions and remembered.recall("audits", conditions))


@contextmanager
def _needing_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EgocacheError(f"{device}: out of GPU memory while loading the weights") from None

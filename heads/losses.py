"""The table of losses. To add one, write its function and add a row; `--loss` then offers it.

`--help` and the commands that read a run use this table, so this file imports PyTorch only when a loss is computed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Loss:
    """What a head is trained to lower, and what its logits then mean."""

    summary: str  # its sentence in `--help`
    # Takes the logits and the boolean targets, both [rows, horizons, classes], and each class's share of the
    # training data, [horizons, classes]. Gives one number. A bin with no true class lies past the recording's end.
    compute: Callable[[Tensor, Tensor, Tensor], Tensor]
    scores: Callable[[Tensor], Tensor]  # turns logits [..., classes] into scores from 0 to 1


def multi_positive(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    """EgoSpeak's cross-entropy, for bins with more than one true class. Each target is scaled to unit length."""
    positives = targets.sum(-1, keepdim=True)
    unit_targets = targets * positives.clamp(min=1).rsqrt()
    by_bin = -(unit_targets * logits.log_softmax(-1)).sum(-1)
    return masked_mean(by_bin, targets.any(-1))


def balanced(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    """Binary cross-entropy in which each class's positives and negatives weigh a half each."""
    weights = 0.5 / shares.where(targets, 1 - shares).clamp(min=1e-6)
    by_bin = (weights * binary_cross_entropy(logits, targets)).mean(-1)
    return masked_mean(by_bin, targets.any(-1))


def unweighted(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    by_bin = binary_cross_entropy(logits, targets).mean(-1)
    return masked_mean(by_bin, targets.any(-1))


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """One value for each logit."""
    from torch.nn import functional

    return functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")


def masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    """The mean of the values where `counted` is true, or 0 if it never is."""
    return (values * counted).sum() / counted.sum().clamp(min=1)


LOSSES = {
    "ce": Loss(
        summary="EgoSpeak's cross-entropy.",
        compute=multi_positive,
        scores=lambda logits: logits.softmax(-1),
    ),
    "bce": Loss(
        summary="Class-balanced binary cross-entropy.",
        compute=balanced,
        scores=lambda logits: logits.sigmoid(),
    ),
    "plain-bce": Loss(
        summary="Binary cross-entropy without weights, so that each score is a probability.",
        compute=unweighted,
        scores=lambda logits: logits.sigmoid(),
    ),
}


def describe_losses() -> str:
    """The help text of `--loss`."""
    sentences = [f"{name}: {loss.summary}" for name, loss in LOSSES.items()]
    return " ".join(["The loss to train with.", *sentences])

"""The training losses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from heads.batches.corpus import JoinedRecording
from heads.batches.loading import Batch
from heads.models.parts import HeadOutput
from heads.settings import Settings


def class_shares(recordings: Sequence[JoinedRecording]) -> Tensor:
    """How often each class is active among the scored bins, as [horizons, classes]."""
    positives = np.sum([each.targets.sum(0) for each in recordings], 0)
    pairs = np.sum([each.targets.any(2).sum(0) for each in recordings], 0)
    return torch.from_numpy(positives / pairs.clip(1)[:, None]).float()


def multi_positive(logits: Tensor, targets: Tensor) -> Tensor:
    """EgoSpeak's cross-entropy, for bins with more than one true class. Each target is scaled to unit length."""
    positives = targets.sum(-1, keepdim=True)
    return _mean(-(targets * positives.clamp(min=1).rsqrt() * logits.log_softmax(-1)).sum(-1), targets.any(-1))


def balanced(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    """Binary cross-entropy in which each class's positives and negatives weigh a half each."""
    weights = 0.5 / torch.where(targets, shares, 1 - shares).clamp(min=1e-6)
    return _mean((weights * _binary(logits, targets)).mean(-1), targets.any(-1))


def objective(output: HeadOutput, batch: Batch, labels: Batch, settings: Settings, shares: Tensor) -> Tensor:
    pair = output.logits, labels["targets"]
    total = balanced(*pair, shares) if settings.loss == "bce" else multi_positive(*pair)
    if output.speaking is None:
        return total
    in_view = batch["person_valid"][:, 0] & labels.get("inside", True)
    return total + settings.asd_weight * _mean(_binary(output.speaking, labels["speaking"]), in_view)


def _binary(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return (values * counted).sum() / counted.sum().clamp(min=1)

"""What training lowers: a user's own loss, or the run's from the table with any active-speaker loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from heads.batches.joining import JoinedRecording
from heads.batches.loading import Batch
from heads.labels.targets import has_target
from heads.losses import LOSSES, binary_cross_entropy, masked_mean
from heads.models.parts import HeadOutput
from heads.settings import Settings


def class_shares(recordings: Sequence[JoinedRecording]) -> Tensor:
    """How often each class is active among the scored bins, as [horizons, classes]."""
    positives = np.sum([recording.targets.sum(0) for recording in recordings], 0)
    scored = np.sum([has_target(recording.targets).sum(0) for recording in recordings], 0)
    return torch.from_numpy(positives / scored.clip(1)[:, None]).float()


def objective(output: HeadOutput, batch: Batch, labels: Batch, settings: Settings, shares: Tensor) -> Tensor:
    """One batch's loss. `shares` is what `class_shares` gives for the training recordings."""
    if output.own_loss:
        return output.own_loss(labels, shares)
    forecasting = LOSSES[settings.loss].compute(output.logits, labels["targets"], shares)
    if output.speaking is None:
        return forecasting
    # Only a recurrent head's labels have `inside`, which is false for the padding of its spans.
    in_view = batch["person_valid"][:, 0] & labels.get("inside", True)
    speaking = masked_mean(binary_cross_entropy(output.speaking, labels["speaking"]), in_view)
    return forecasting + settings.asd_weight * speaking

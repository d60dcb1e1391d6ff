"""Controls that have nothing to train."""

import torch
from torch import Tensor

from heads.batches.feed import Feed
from heads.batches.loading import Batch
from heads.batches.vectors import Shapes
from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import FusionHead
from heads.settings import Settings


class Rule(FusionHead):
    """Repeats at every horizon the scores that its reader gives."""

    def forward(self, batch: Batch) -> Tensor:
        return batch["scores"].logit()[:, None].expand(-1, HORIZONS, -1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


class Prior(Rule):
    """Always forecasts each class's share of the training data."""

    shares: Tensor

    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.register_buffer("shares", torch.zeros(HORIZONS, len(CLASSES)))

    def prepare(self, feed: Feed, shares: Tensor) -> None:
        self.shares.copy_(shares)

    def forward(self, batch: Batch) -> Tensor:
        return self.shares.logit().expand(len(batch["row"]), -1, -1)

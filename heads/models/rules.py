"""Controls with nothing to train."""

import torch

from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import Batch, Head, Output


class Rule(Head):
    """The rule's scores, at every horizon."""

    def forward(self, batch: Batch) -> Output:
        return Output(batch["rule"].logit()[:, None].expand(-1, HORIZONS, -1))


class Prior(Head):
    """Each class's share of the training pairs."""

    shares: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("shares", torch.zeros(HORIZONS, len(CLASSES)))

    def forward(self, batch: Batch) -> Output:
        return Output(self.shares.logit().expand(len(batch["rule"]), -1, -1))

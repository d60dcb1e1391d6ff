"""A head that reads every array."""

import torch

import heads
from heads.fusions import READABLE

ON_CPU = heads.Execution(device="cpu")  # where `fit` trains, so that the scores are equal to the bit

MODELS_ARRAYS = tuple(array for array in READABLE if array != "signals")


class Everything(heads.Head):
    reads, history = MODELS_ARRAYS, 1.4

    def __init__(self, shapes):
        super().__init__(shapes)
        self.linear = torch.nn.LazyLinear(30)

    def forward(self, batch):
        return self.linear(torch.cat([each.flatten(1).float() for each in batch.values()], 1)).view(-1, 10, 3)

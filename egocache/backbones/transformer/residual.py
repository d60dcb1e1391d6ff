"""The residual stream that runs through a stack of layers."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Residual:
    """The stream is the sum of these parts. Adding them up is left to the next norm, which reads them anyway."""

    residual: Tensor  # [tokens, width] in float32, whatever the arithmetic dtype
    update: Tensor | None = None  # [tokens, width]
    bias: Tensor | None = None  # [width] in float32, for every token

    @classmethod
    def of(cls, embeddings: Tensor) -> "Residual":
        # A copy, since the fused kernels overwrite it. They read rows that lie side by side.
        return cls(embeddings.to(torch.float32, copy=True, memory_format=torch.contiguous_format))

    def __getitem__(self, rows: Tensor) -> "Residual":
        return Residual(self.residual[rows], None if self.update is None else self.update[rows], self.bias)

    def total(self) -> Tensor:
        total = self.residual if self.update is None else self.residual + self.update
        return total if self.bias is None else total + self.bias

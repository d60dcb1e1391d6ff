"""An error beside its limit."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Check:
    """The worst error of one kind. A limit of 0 asks for an exact match, and the error is then a count."""

    name: str
    error: float
    limit: float
    where: str  # the worst was found

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "FAILED"
        return f"{verdict:8}{self.name:44}{self.error:<10.2g}limit {self.limit:<8g}{self.where}".rstrip()


def worst_of_each(checks: Iterable[Check]) -> list[Check]:
    worst: dict[str, Check] = {}
    for check in checks:
        if check.name not in worst or check.error > worst[check.name].error:
            worst[check.name] = check
    return list(worst.values())


def relative_error(got: Tensor, expected: Tensor, each_vector: bool = False) -> float:
    """The length of the difference over that of what is expected. NaN or another shape is infinitely wrong."""
    if got.shape != expected.shape:
        return torch.inf
    axis, got, expected = -1 if each_vector else None, got.to(expected.device).float(), expected.float()
    ratios = (got - expected).norm(dim=axis) / expected.norm(dim=axis).clamp(min=1e-20)
    return ratios.nan_to_num(torch.inf, torch.inf).max().item()

"""What both audits are made of: an error beside its limit, and media to measure it on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.terminal.wording import first_line

LAYER_CUTOFF = 13  # it sees a completed block, and a tail with a pair of frames


@dataclass(frozen=True)
class Check:
    """The worst error of one kind. A limit of 0 asks for an exact match, and the error is then a count."""

    name: str
    error: float
    limit: float
    where: str  # where the worst error was found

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
    axis = -1 if each_vector else None
    got = got.to(expected.device).float()
    expected = expected.float()
    ratios = (got - expected).norm(dim=axis) / expected.norm(dim=axis).clamp(min=1e-20)
    return ratios.nan_to_num(torch.inf, torch.inf).max().item()


def noise(blocks: int, size: tuple[int, int] | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Random sound and frames. The loudness jumps by up to 80 dB a step, so that a wrong mel floor shows."""
    random = np.random.default_rng(0)
    steps = blocks * plan.BLOCK_STEPS
    samples = random.uniform(-1, 1, (steps, plan.STEP_SAMPLES)) * 10 ** random.uniform(-4.5, -0.5, (steps, 1))
    frames = size and random.integers(0, 256, (blocks * plan.BLOCK_SLOTS, *size, 3), np.uint8)
    return samples.astype(np.float32).ravel(), frames


def describe_failure(error: BaseException) -> str:
    from transformers import __version__

    return f"transformers {__version__} failed as the reference ({type(error).__name__}: {first_line(error)})"

"""Trained heads over recordings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

import egocache
from egocache import EgocacheError
from heads.batches.corpus import Example
from heads.batches.feed import Feed
from heads.models.parts import Head
from heads.settings import Execution, Settings, fusion_of


class Forecast(NamedTuple):
    """Of one recording."""

    probabilities: np.ndarray  # [heads, cutoffs, horizons, classes]
    attention: np.ndarray | None  # [heads, cutoffs, 1 + tokens], the null token first


def resolved(execution: Execution | None) -> Execution:
    """With its device named and tried, so that a command does this once and at its start."""
    execution = execution or Execution()
    return replace(execution, device=str(egocache.choose_device(execution.device)))


def for_the_backbone(execution: Execution) -> egocache.Execution:
    devices = [execution.device] if execution.device else []
    return egocache.Execution(
        devices=devices, plain=execution.plain, audit=execution.audit, progress=execution.progress
    )


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EgocacheError("out of GPU memory; free the card, lower --batch-size, or give --device cpu") from None


def grid_of(example: Example) -> tuple[int, ...]:
    """Rows and columns of the visual tokens that are read."""
    return example.sources["visual"].shape("visual")[1:3] if "visual" in example.sources else (0, 0)


def probabilities_of(logits: torch.Tensor, settings: Settings) -> torch.Tensor:
    return logits.sigmoid() if settings.loss == "bce" or fusion_of(settings).family == "rule" else logits.softmax(-1)


@torch.no_grad()
def predict(heads: Sequence[Head], feed: Feed, settings: Settings, device: torch.device) -> dict[str, Forecast]:
    """By recording."""
    examples = feed.examples
    sizes = [1 + math.prod(grid_of(example)) for example in examples]
    scores, weights = [], []
    for window in feed.windows(1, shuffle=False):
        for chosen in torch.arange(len(window), device=device).split(settings.batch_size):
            batch = window.batch(chosen)
            outputs = [head(batch) for head in heads]
            logits = torch.stack([output.logits for output in outputs])
            scores.append(probabilities_of(logits, settings))
            if own := [output.attention for output in outputs if output.attention is not None]:
                weights.append(torch.nn.functional.pad(torch.stack(own).half(), (0, max(sizes) - own[0].shape[1])))
    probabilities = torch.cat(scores, dim=1).cpu().numpy()
    attention = torch.cat(weights, dim=1).cpu().numpy() if weights else None
    starts = np.cumsum([0, *(len(example.targets) for example in examples)])
    return {
        example.id: Forecast(
            probabilities[:, start:stop], None if attention is None else attention[:, start:stop, :size]
        )
        for example, size, start, stop in zip(examples, sizes, starts, starts[1:], strict=False)
    }

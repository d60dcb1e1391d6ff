"""Arranges loaded rows as spans of consecutive cutoffs, which a recurrent head takes side by side.

An arrangement is an array [spans, steps] of rows of the load. A short span is padded at its end with -1.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from heads.batches.vectors import steps_in
from heads.settings import Settings

MIN_SPANS = 4  # in a training step. Neighbouring cutoffs are alike, and a GPU runs spans side by side at no cost.


def spans_a_step(settings: Settings) -> int:
    return max(MIN_SPANS, round(settings.batch_size / steps_in(settings.span)))


def rows_a_step(settings: Settings) -> int:
    return spans_a_step(settings) * steps_in(settings.span) if settings.recurrent else settings.batch_size


def shuffled_spans(stretches: Sequence[range], settings: Settings) -> Sequence[Tensor]:
    """Every row once, as an arrangement for each training step. Each call cuts the stretches at other places."""
    steps = min(steps_in(settings.span), max(map(len, stretches)))
    spans = []
    for rows in stretches:
        first_cut = int(torch.randint(1, steps + 1, ())) if len(rows) > steps else steps
        spans.append(rows[:first_cut])
        spans += [rows[start : start + steps] for start in range(first_cut, len(rows), steps)]
    shuffled = _arranged(spans, steps)[torch.randperm(len(spans))]
    return shuffled.split(spans_a_step(settings))


def side_by_side(stretches: Sequence[range], settings: Settings) -> Iterator[Tensor]:
    """Whole stretches from start to end, longest first. Each arrangement goes on where the one before it stopped."""
    left = sorted(stretches, key=len, reverse=True)
    while left:
        steps = min(len(left[0]), math.ceil(rows_a_step(settings) / len(left)))
        yield _arranged([rows[:steps] for rows in left], steps)
        left = [rows[steps:] for rows in left if len(rows) > steps]


def _arranged(spans: Sequence[range], steps: int) -> Tensor:
    starts, stops = torch.tensor([(span.start, span.stop) for span in spans]).T[..., None]
    rows = starts + torch.arange(steps)
    return rows.where(rows < stops, -1)

"""Stored rows judged by how much true rows differ from each other.

Trained states share one large component, so an error that is small beside a row's length can still be as large as
everything that tells one cutoff from the next.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from egocache.auditing.checks import Check


class Limits(NamedTuple):
    missed: float
    spread: float
    rounding: float  # differences below this share of a row's length can't be told from it, in arithmetic or storage


LIMITS = {
    "float32": Limits(0.35, 0.75, 1e-3),
    "float16": Limits(0.15, 0.25, 0.004),  # true rows of trained weights reached 0.06 and 0.1
    "bfloat16": Limits(0.35, 0.75, 0.03),  # and here 0.25 and 0.5
}


class RowPairs(NamedTuple):
    """Consecutive rows of one array, each flattened."""

    stored: np.ndarray
    true: np.ndarray
    where: str


def check_contrast(array: str, stretches: Sequence[RowPairs], dtype: str) -> Iterator[Check]:
    limits = LIMITS[dtype]
    for stretch in stretches:
        missed = missed_change(stretch.stored, stretch.true, limits.rounding)
        yield Check("change from row to row that is missed", missed, limits.missed, f"{array} in {stretch.where}")
    for width in {stretch.true.shape[1] for stretch in stretches}:
        alike = [stretch for stretch in stretches if stretch.true.shape[1] == width]
        stored = np.concatenate([stretch.stored for stretch in alike])
        true = np.concatenate([stretch.true for stretch in alike])
        error = over_spread(stored, true, limits.rounding)
        yield Check("error beside the distance between rows", error, limits.spread, array)


def missed_change(stored: np.ndarray, true: np.ndarray, rounding: float) -> float:
    """The share of the true changes between neighbouring rows that the stored rows don't make.

    It is near 0 for rounding, which neighbours mostly share and which points elsewhere, and near 1 for constant or late
    rows. A swap misses only one change, but twice over, so half of the worst single share counts if that is larger.
    """
    change = np.diff(true, axis=0)
    error = np.diff(stored - true, axis=0)
    missed = np.abs((error * change).sum(1))
    whole = _squares(change) + rounding**2 * _squares(true[1:])
    return max(_worst(missed.sum(keepdims=True), whole.sum()), _worst(missed, whole) / 2)


def over_spread(stored: np.ndarray, true: np.ndarray, rounding: float) -> float:
    """The typical error over the typical distance between two true rows, both as root mean squares."""
    distance = 2 * _squares(true - true.mean(0)).mean() + rounding**2 * _squares(true).mean()
    return _worst(_squares(stored - true).mean(keepdims=True), distance) ** 0.5


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.square(rows, dtype=float).sum(1)


def _worst(above: np.ndarray, below: np.ndarray) -> float:
    return float(np.nan_to_num(above / np.maximum(below, 1e-30), nan=np.inf).max(initial=0))

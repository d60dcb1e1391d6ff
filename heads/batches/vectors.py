"""A recording's stored vectors, and which of them each row sees. A row is a cutoff's index: row r is cutoff r + 1."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from egocache import CachedRecording
from egocache.constants import BLOCK_STEPS, STEPS_PER_SECOND
from heads.batches.shared import shared_reads

SLOTS_AT_ONCE = 60  # visual tokens are read this many slots at a time, to bound the memory

Shapes = Mapping[str, tuple[int, ...]]  # the shape of one vector of each array, and the `grid` if that is kept
# Maps an array of rows, of any shape, to a value for each. A negative row lies before the recording and sees nothing.
ByRow = Callable[[np.ndarray], np.ndarray]


class Vectors(NamedTuple):
    """Numbered vectors that are read on demand. Many rows can see one vector, and it is still loaded only once."""

    at: ByRow  # the numbers of the vectors that each row sees, or -1 for none
    read: Callable[[int, int], np.ndarray]  # reads the vectors from one number up to another
    shape: tuple[int, ...]  # of one vector

    def seen_from(self, source: ByRow) -> "Vectors":
        """The same vectors, where each row now sees what the row `source(row)` saw."""
        return self._replace(at=lambda rows: self.at(source(rows)))


def steps_in(seconds: float | None, rate: int = STEPS_PER_SECOND) -> int:
    return math.ceil(round((seconds or 0) * rate, 6))


def lookup(values: np.ndarray, numbers: np.ndarray, missing: int = -1) -> np.ndarray:
    """`values[numbers]`, with `missing` where a number is negative."""
    found = np.full((*numbers.shape, *values.shape[1:]), missing, values.dtype)
    found[numbers >= 0] = values[numbers[numbers >= 0]]
    return found


def numbered(valid: np.ndarray) -> np.ndarray:
    """Each entry's index, or -1 where it is not valid."""
    return np.where(valid, np.arange(len(valid), dtype=np.int32), -1)


def latest_boundary(rows: np.ndarray) -> np.ndarray:
    """The row of the latest block boundary at or before each row."""
    return rows - (rows + 1) % BLOCK_STEPS


def by_cutoff(source: CachedRecording, array: str, shape: tuple[int, ...]) -> Vectors:
    """An array that has one vector for each cutoff. Of `global`, only the last `shape[0]` layers are kept."""
    numbers = numbered(source.read(f"{array}_valid"))
    shared = shared_reads()

    def read(start: int, stop: int) -> np.ndarray:
        return shared.read(source, array, start, stop)[:, -shape[0] :]

    return Vectors(lambda rows: lookup(numbers, rows), read, shape)


def tokens(source: CachedRecording | None, slots: int, shape: tuple[int, ...]) -> Vectors:
    """The visual tokens of the latest slots. Each row sees [slots, tokens] of them, oldest slot first."""
    if source is None:
        return _masked(shape, slots, 1)
    per_slot = math.prod(source.shape("visual")[1:3])
    shown = _valid_slots(source)[:, -slots:]

    def at(rows: np.ndarray) -> np.ndarray:
        slot = lookup(shown, rows)[..., None]
        return np.where(slot >= 0, slot * per_slot + np.arange(per_slot, dtype=np.int32), -1)

    def read(start: int, stop: int) -> np.ndarray:
        first_slot, skipped = divmod(start, per_slot)
        grids = source.read("visual", first_slot, math.ceil(stop / per_slot))
        return grids.reshape(-1, *shape)[skipped : skipped + stop - start]

    return Vectors(at, read, shape)


def token_grid(source: CachedRecording | None, least: tuple[int, ...], shape: tuple[int, ...]) -> Vectors:
    """Each row sees the latest slot's tokens as [rows, columns]. A grid smaller than `least` is padded."""
    flat = tokens(source, 1, shape)
    grid = source.shape("visual")[1:3] if source else (1, 1)
    padding = [(0, max(0, wanted - size)) for wanted, size in zip(least, grid, strict=True)]

    def at(rows: np.ndarray) -> np.ndarray:
        numbers = flat.at(rows).reshape(*rows.shape, *grid)
        return np.pad(numbers, [(0, 0)] * rows.ndim + padding, constant_values=-1)

    return flat._replace(at=at)


def frame_means(source: CachedRecording | None, shape: tuple[int, ...]) -> Vectors:
    """Each row sees the mean of the latest slot's tokens."""
    if source is None:
        return _masked(shape)
    latest = _valid_slots(source)[:, -1]

    def read(start: int, stop: int) -> np.ndarray:
        means = np.empty((stop - start, *shape), "f2")
        for first in range(start, stop, SLOTS_AT_ONCE):
            part = source.read("visual", first, min(first + SLOTS_AT_ONCE, stop))
            means[first - start :][: len(part)] = mean_token(part)
        return means

    return Vectors(lambda rows: lookup(latest, rows), read, shape)


def mean_token(grids: np.ndarray) -> np.ndarray:
    """Reduce [..., rows, columns, width] to [..., width]."""
    return grids.mean((-3, -2), np.float32).astype("f2")


def _masked(shape: tuple[int, ...], *places: int) -> Vectors:
    """For a recording without video: no row sees anything."""
    return Vectors(
        at=lambda rows: np.full((*rows.shape, *places), -1),
        read=lambda start, stop: np.empty((0, *shape), "f2"),
        shape=shape,
    )


def _valid_slots(source: CachedRecording) -> np.ndarray:
    return lookup(numbered(source.read("frame_valid")), source.read("slots"))

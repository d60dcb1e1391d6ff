"""A recording's stored vectors, and which of them each cutoff sees. Row r is cutoff r + 1."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from egocache import CachedRecording

BLOCK_ROWS = 10
SLOTS_AT_ONCE = 60  # bounds the memory for what is derived from tokens
WORKING_STEPS, LONG_STRIDE = 40, 4  # of EgoSpeak's Transformer

# From rows, of any shape, to something for each. A negative row is before the recording and sees nothing.
ByRow = Callable[[np.ndarray], np.ndarray]


class Table(NamedTuple):
    at: ByRow  # the numbers of the vectors that each row sees; -1 for none
    read: Callable[[int, int], np.ndarray]  # the vectors from one number up to another
    shape: tuple[int, ...]  # of one

    def seen_from(self, source: ByRow) -> "Table":
        """Each row sees what `source(row)` does here."""
        return self._replace(at=lambda rows: self.at(source(rows)))


def lookup(values: np.ndarray, numbers: np.ndarray, missing: int = -1) -> np.ndarray:
    """`values[numbers]`, with `missing` where a number is negative."""
    found = np.full((*numbers.shape, *values.shape[1:]), missing, values.dtype)
    found[numbers >= 0] = values[numbers[numbers >= 0]]
    return found


def numbered(valid: np.ndarray) -> np.ndarray:
    return np.where(valid, np.arange(len(valid), dtype=np.int32), -1)


def held(rows: np.ndarray) -> np.ndarray:
    """The row of the latest block boundary."""
    return rows - (rows + 1) % BLOCK_ROWS


def nothing(shape: tuple[int, ...], *places: int) -> Table:
    return Table(lambda rows: np.full((*rows.shape, *places), -1), lambda *_: np.empty((0, *shape), "f2"), shape)


def vectors(source: CachedRecording, array: str, shape: tuple[int, ...]) -> Table:
    """An array with a row a cutoff. Of `global`, the last layers."""
    numbers = numbered(source.read(f"{array}_valid"))
    return Table(lambda rows: lookup(numbers, rows), lambda a, b: source.read(array, a, b)[:, -shape[0] :], shape)


def tokens(source: CachedRecording | None, slots: int, shape: tuple[int, ...]) -> Table:
    """[slots, tokens] a row, oldest slot first."""
    if source is None:
        return nothing(shape, slots, 1)
    grid, shown = math.prod(source.shape("visual")[1:3]), _valid_slots(source)[:, -slots:]

    def at(rows: np.ndarray) -> np.ndarray:
        slot = lookup(shown, rows)[..., None]
        return np.where(slot >= 0, slot * grid + np.arange(grid, dtype=np.int32), -1)

    def read(start: int, stop: int) -> np.ndarray:
        whole = source.read("visual", start // grid, -(-stop // grid)).reshape(-1, *shape)
        return whole[start % grid :][: stop - start]

    return Table(at, read, shape)


def frames(source: CachedRecording | None, shape: tuple[int, ...]) -> Table:
    """The mean of the latest slot's tokens."""
    if source is None:
        return nothing(shape)
    latest = _valid_slots(source)[:, -1]

    def read(start: int, stop: int) -> np.ndarray:
        means = np.empty((stop - start, *shape), "f2")
        for first in range(start, stop, SLOTS_AT_ONCE):
            part = source.read("visual", first, min(first + SLOTS_AT_ONCE, stop))
            means[first - start :][: len(part)] = part.mean((1, 2), np.float32)
        return means

    return Table(lambda rows: lookup(latest, rows), read, shape)


def _valid_slots(source: CachedRecording) -> np.ndarray:
    return lookup(numbered(source.read("frame_valid")), source.read("slots"))

"""Loads rows onto a device and makes batches of them. Training, scoring and live use all go through here."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heads.batches.readers import HeadInputs
from heads.batches.vectors import ByRow
from heads.fusions import split_added

BYTES_PER_READ = 64 * 10**6
PLACE = np.dtype(np.int32)  # of the index by which a row names a vector

Batch = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive rows of one recording."""

    inputs: HeadInputs
    rows: range

    @cached_property
    def bytes(self) -> int:
        """How much memory it takes once it is loaded."""
        rows = np.array(self.rows)
        small = {**self.inputs.extras, **self.inputs.labels}
        size = sum(read(rows).nbytes for read in small.values())
        for name, vectors in {**self.inputs.vectors, **self.inputs.future}.items():
            numbers = vectors.at(rows)
            vector_bytes = math.prod(vectors.shape) * _dtype(name).itemsize
            size += numbers.size * PLACE.itemsize
            size += len(_range_of(numbers)) * vector_bytes
        return size

    def split(self, size: int) -> list["Chunk"]:
        starts = range(0, len(self.rows), size)
        return [Chunk(self.inputs, self.rows[start : start + size]) for start in starts]


class _Read(NamedTuple):
    """Consecutive stored vectors, and where they go."""

    read: Callable[[int, int], np.ndarray]
    start: int
    stop: int
    into: Tensor

    def run(self) -> None:
        self.into.copy_(torch.from_numpy(self.read(self.start, self.stop)))


class LoadedRows:
    """The rows of some chunks, in order, on a device. A vector is held once, however many rows see it."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device, threads: int = 0) -> None:
        """With `threads`, the vectors are read in parallel."""
        self.chunks = chunks
        self._device = device
        self._count = sum(len(chunk.rows) for chunk in chunks)
        self._rows = [np.array(chunk.rows) for chunk in chunks]
        self._extras: Batch = {}
        self._labels: Batch = {}
        self._vectors: Batch = {}  # vector 0 is all zeros, and masked places point at it
        self._places: Batch = {}  # which of those vectors each row sees
        self._future: LoadedRows | None = None  # only training asks for it, so it is loaded then

        inputs = [chunk.inputs for chunk in chunks]
        for name in inputs[0].extras:
            self._extras[name] = self._gather([given.extras[name] for given in inputs])
        for name in inputs[0].labels:
            self._labels[name] = self._gather([given.labels[name] for given in inputs])
        reads = [read for name in inputs[0].vectors for read in self._make_room(name)]
        if threads:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(_Read.run, reads))
        else:
            for read in reads:
                read.run()

    def _gather(self, lookups: Sequence[ByRow]) -> Tensor:
        """One small array for all the rows, from its lookup in each chunk."""
        parts = [lookup(rows) for lookup, rows in zip(lookups, self._rows, strict=True)]
        return _join(parts, self._device)

    def _make_room(self, name: str) -> list[_Read]:
        """Allocate the vectors of one input, and note which each row sees. Gives the reads that will fill them."""
        sources = [chunk.inputs.vectors[name] for chunk in self.chunks]
        numbers = [source.at(rows).astype(PLACE) for source, rows in zip(sources, self._rows, strict=True)]
        ranges = [_range_of(seen) for seen in numbers]
        *offsets, size = accumulate(map(len, ranges), initial=1)
        held = torch.empty((size, *sources[0].shape), dtype=_dtype(name), device=self._device)
        held[0] = 0
        vectors_per_read = max(1, BYTES_PER_READ // held[0].nbytes)

        reads = []
        for source, seen, needed, offset in zip(sources, numbers, ranges, offsets, strict=True):
            shift = offset - needed.start  # from a vector's stored number to its place in `held`
            seen[...] = np.where(seen >= 0, seen + shift, 0)
            for start in needed[::vectors_per_read]:
                stop = min(start + vectors_per_read, needed.stop)
                reads.append(_Read(source.read, start, stop, held[start + shift : stop + shift]))
        self._vectors[name] = held
        self._places[name] = _join(numbers, self._device)
        return reads

    def __len__(self) -> int:
        return self._count

    def stretches(self) -> list[range]:
        """Where each chunk's rows lie among these."""
        edges = accumulate((len(chunk.rows) for chunk in self.chunks), initial=0)
        return [range(*pair) for pair in pairwise(edges)]

    def batch(self, chosen: Tensor | slice) -> Batch:
        """A head's inputs for the chosen rows. A masked vector holds zeros."""
        batch = {name: rows[chosen] for name, rows in self._extras.items()}
        for name, vectors in self._vectors.items():
            places = self._places[name][chosen]
            batch[name] = vectors[places]
            batch[f"{name}_valid"] = places > 0
        return batch

    def labels(self, chosen: Tensor) -> Batch:
        """What a loss gets for the chosen rows, and a head never does."""
        labels = {name: rows[chosen] for name, rows in self._labels.items()}
        names = self.chunks[0].inputs.future
        if not names:
            return labels
        if self._future is None:
            chunks = [Chunk(HeadInputs(chunk.inputs.future), chunk.rows) for chunk in self.chunks]
            self._future = LoadedRows(chunks, self._device)
        future = self._future.batch(chosen)
        return labels | {name: future[name] for name in names}

    def free(self) -> None:
        self._future = None
        for tensors in (self._vectors, self._places, self._extras, self._labels):
            tensors.clear()


def plain_copy(batch: Batch) -> Batch:
    """A batch for code that isn't ours: in float32, and safe to change in place."""
    copied = {}
    for name, values in batch.items():
        dtype = torch.float32 if values.is_floating_point() else values.dtype
        copied[name] = values.to(dtype, copy=True)
    return copied


def _dtype(name: str) -> torch.dtype:
    return torch.float32 if split_added(name)[0] in ("global", "signals") else torch.float16


def _range_of(numbers: np.ndarray) -> range:
    seen = numbers[numbers >= 0]
    return range(seen.min(), seen.max() + 1) if seen.size else range(0)


def _join(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Concatenate, padding with zeros, since recordings differ in their grids and numbers of lanes."""
    largest = np.max([part.shape for part in parts], 0)
    joined = np.zeros((sum(map(len, parts)), *largest[1:]), parts[0].dtype)
    start = 0
    for part in parts:
        corner = tuple(slice(size) for size in part.shape)
        joined[start:][corner] = part
        start += len(part)
    return torch.from_numpy(joined).to(device)

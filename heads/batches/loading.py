"""Loads rows onto a device and makes batches of them. Training, scoring and live use all go through here."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from heads.batches.readers import HeadInputs

BYTES_PER_READ = 64 * 10**6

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
        size = sum(read(rows).nbytes for read in {**self.inputs.extras, **self.inputs.labels}.values())
        for name, vectors in self.inputs.vectors.items():
            numbers = vectors.at(rows)
            size += 4 * numbers.size + len(_range_of(numbers)) * math.prod(vectors.shape) * _dtype(name).itemsize
        return size

    def split(self, size: int) -> list["Chunk"]:
        return [Chunk(self.inputs, self.rows[start : start + size]) for start in range(0, len(self.rows), size)]


class LoadedRows:
    """The rows of some chunks, in order, on a device. A vector is held once, however many rows see it."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device, threads: int = 0) -> None:
        """With `threads`, the vectors are read in parallel."""
        first, rows = chunks[0].inputs, [(chunk.inputs, np.array(chunk.rows)) for chunk in chunks]
        self.chunks, self._count = chunks, sum(len(chunk.rows) for chunk in chunks)
        self._extras = {name: _join([each.extras[name](own) for each, own in rows], device) for name in first.extras}
        self._labels = {name: _join([each.labels[name](own) for each, own in rows], device) for name in first.labels}
        self._vectors, self._places, reads = {}, {}, []
        for name, like in first.vectors.items():
            numbers = [each.vectors[name].at(own).astype(np.int32) for each, own in rows]
            ranges = list(map(_range_of, numbers))
            *offsets, size = np.cumsum([1, *map(len, ranges)]).tolist()  # masked places point at vector 0
            self._vectors[name] = held = torch.empty((size, *like.shape), dtype=_dtype(name), device=device)
            held[0] = 0
            count = max(1, BYTES_PER_READ // held[0].nbytes)
            for chunk, own, needed, offset in zip(chunks, numbers, ranges, offsets, strict=True):
                shift = offset - needed.start
                own[...] = np.where(own >= 0, own + shift, 0)
                for start in needed[::count]:
                    stop = min(start + count, needed.stop)
                    reads.append((held[start + shift : stop + shift], chunk.inputs.vectors[name].read, start, stop))
            self._places[name] = _join(numbers, device)
        with ThreadPoolExecutor(threads or 1) as pool:
            list((pool.map if threads else map)(lambda job: job[0].copy_(torch.from_numpy(job[1](*job[2:]))), reads))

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
            batch |= {name: vectors[places], f"{name}_valid": places > 0}
        return batch

    def labels(self, chosen: Tensor) -> Batch:
        return {name: rows[chosen] for name, rows in self._labels.items()}

    def free(self) -> None:
        self._vectors, self._places, self._extras, self._labels = {}, {}, {}, {}


def plain_copy(batch: Batch) -> Batch:
    """A batch for code that isn't ours: in float32, and safe to change in place."""
    return {
        name: each.to(torch.float32 if each.is_floating_point() else each.dtype, copy=True)
        for name, each in batch.items()
    }


def _dtype(name: str) -> torch.dtype:
    return torch.float32 if name == "global" else torch.float16


def _range_of(numbers: np.ndarray) -> range:
    seen = numbers[numbers >= 0]
    return range(seen.min(), seen.max() + 1) if seen.size else range(0)


def _join(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Concatenate, padding with zeros, since recordings differ in their grids and numbers of lanes."""
    joined = np.zeros((sum(map(len, parts)), *np.max([part.shape for part in parts], 0)[1:]), parts[0].dtype)
    start = 0
    for part in parts:
        joined[start:][tuple(map(slice, part.shape))], start = part, start + len(part)
    return torch.from_numpy(joined).to(device)

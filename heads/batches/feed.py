"""Stored rows to batches on a device.

Scattered rows are slow to read, so the unit of reading is a span. A window is many spans in memory at once, and
batches are drawn from it at random. Features that fit are one window, read once; others stream in spans of 10 s.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from egocache import EgocacheError
from heads.batches.corpus import Example
from heads.batches.counterfactuals import Counterfactual
from heads.batches.reader import Reader, steps_in
from heads.models.parts import Batch, Shapes
from heads.settings import Settings

SPAN_ROWS = 50  # or the head's history, where that is longer
# Of the memory at hand. The rest is for the heads, their activations and the libraries.
FEATURE_SHARE = 0.6
READERS, BYTES_A_READ = 8, 64 * 10**6


@dataclass(frozen=True, eq=False)
class Span:
    reader: Reader
    rows: range

    @cached_property
    def needs(self) -> tuple[dict[str, range], int]:
        """The vectors that it sees of each table, and the bytes that it takes."""
        rows, ranges = np.array(self.rows), {}
        size = sum(read(rows).nbytes for read in (self.reader.facts | self.reader.targets).values())
        for name, table in self.reader.tables.items():
            seen = (at := table.at(rows))[at >= 0]
            ranges[name] = range(seen.min(), seen.max() + 1) if seen.size else range(0)
            size += 4 * at.size + len(ranges[name]) * math.prod(table.shape) * _dtype(name).itemsize
        return ranges, size

    def cut(self, size: int) -> Iterator["Span"]:
        return (Span(self.reader, self.rows[start : start + size]) for start in range(0, len(self.rows), size))


def _dtype(table: str) -> torch.dtype:
    return torch.float32 if table == "global" else torch.float16


class Window:
    """Rows on the device. A vector is held once, however many rows see it."""

    def __init__(self, tables: Batch, places: Batch, facts: Batch, targets: Batch) -> None:
        self._tables, self._places, self._facts, self._targets = tables, places, facts, targets

    def __len__(self) -> int:
        return len(self._targets["targets"])

    def batch(self, chosen: Tensor) -> Batch:
        """Each table's vectors come with their mask, and what is masked may hold anything."""
        batch = {name: rows[chosen] for name, rows in self._facts.items()}
        for name, table in self._tables.items():
            places = self._places[name][chosen]
            batch |= {name: table[places], f"{name}_valid": places > 0}
        return batch

    def targets(self, chosen: Tensor) -> Batch:
        return {name: rows[chosen] for name, rows in self._targets.items()}

    def free(self) -> None:
        self._tables, self._places, self._facts, self._targets = {}, {}, {}, {}


class Feed:
    def __init__(
        self,
        examples: Sequence[Example],
        shapes: Shapes,
        settings: Settings,
        device: torch.device,
        memory: float,
        counterfactual: Counterfactual | None = None,
    ) -> None:
        self.examples, self._device = examples, device
        self._spans = [
            Span(Reader(each, shapes, settings, counterfactual), range(len(each.targets))) for each in examples
        ]
        self._readers = {each.id: span.reader for each, span in zip(examples, self._spans, strict=True)}
        self.rows = sum(len(span.rows) for span in self._spans)
        room = budget = memory * 1e9
        if device.type == "cuda":
            torch.cuda.empty_cache()
            room = torch.cuda.mem_get_info(device)[0]
        self.streamed = sum(map(self._bytes, self._spans)) > FEATURE_SHARE * room
        if self.streamed:
            size = max(SPAN_ROWS, steps_in(settings.history or 0))
            self._spans = [part for span in self._spans for part in span.cut(size)]
        # One window is read while another is in use.
        self._window_bytes = FEATURE_SHARE * min(room, budget) / 2
        if self.streamed and (largest := max(map(self._bytes, self._spans))) > self._window_bytes:
            raise EgocacheError(f"too little memory: these features need {2 * largest / FEATURE_SHARE / 1e9:.2g} GB")

    def windows(self, epochs: int, shuffle: bool) -> Iterator[Window]:
        """Every row once an epoch. A window may be used only until the next is asked for."""
        if not self.streamed:
            yield from [self._load(self._spans)] * epochs
            return
        # The order of spans is the same for every seed, so that all of them train from one reading.
        random = np.random.default_rng(0)
        groups = []
        for _ in range(epochs):
            order = random.permutation(len(self._spans)) if shuffle else range(len(self._spans))
            groups += self._group([self._spans[index] for index in order])
        with ThreadPoolExecutor(1) as ahead:
            coming = ahead.submit(self._load, groups[0])
            for following in [*groups[1:], None]:
                window = coming.result()
                if following:
                    coming = ahead.submit(self._load, following)
                yield window
                window.free()

    def load(self, parts: Sequence[tuple[str, range]]) -> Window:
        """These rows of these recordings, in this order."""
        spans: list[Span] = []
        for name, rows in parts:
            if spans and (spans[-1].reader, spans[-1].rows.stop) == (self._readers[name], rows.start):
                rows = range(spans.pop().rows.start, rows.stop)
            spans.append(Span(self._readers[name], rows))
        return self._load(spans)

    def _bytes(self, span: Span) -> int:
        return span.needs[1]

    def _group(self, spans: list[Span]) -> list[list[Span]]:
        """Windows of nearly equal size: a small last one would end each epoch on a few spans' rows."""
        count = math.ceil(len(spans) / (self._window_bytes // max(map(self._bytes, spans))))
        return [spans[index * len(spans) // count : (index + 1) * len(spans) // count] for index in range(count)]

    def _load(self, spans: Sequence[Span]) -> Window:
        first, rows = spans[0].reader, [np.array(span.rows) for span in spans]
        tables, places, reads = {}, {}, []
        for name, like in first.tables.items():
            ranges = [span.needs[0][name] for span in spans]
            *offsets, size = np.cumsum([1, *map(len, ranges)]).tolist()  # masked places point at vector 0
            tables[name] = torch.empty((size, *like.shape), dtype=_dtype(name), device=self._device)
            count, parts = max(1, BYTES_A_READ // tables[name][0].nbytes), []
            for span, own, needed, offset in zip(spans, rows, ranges, offsets, strict=True):
                table, shift = span.reader.tables[name], offset - needed.start
                parts.append(np.where((at := table.at(own)) >= 0, at + shift, 0).astype(np.int32))
                for start in needed[::count]:
                    stop = min(start + count, needed.stop)
                    reads.append((tables[name][start + shift : stop + shift], table.read, start, stop))
            places[name] = self._joined(parts)
        pairs = list(zip((span.reader for span in spans), rows, strict=True))
        facts = {name: self._joined([reader.facts[name](own) for reader, own in pairs]) for name in first.facts}
        targets = {name: self._joined([reader.targets[name](own) for reader, own in pairs]) for name in first.targets}
        # A thread that calls PyTorch on the CPU starts its own team of threads, so few are enough there.
        with ThreadPoolExecutor(READERS if self._device.type == "cuda" else 2) as pool:
            list(pool.map(lambda job: job[0].copy_(torch.from_numpy(job[1](*job[2:]))), reads))
        return Window(tables, places, facts, targets)

    def _joined(self, parts: Sequence[np.ndarray]) -> Tensor:
        """Padded with zeros, since grids and lanes differ between recordings."""
        joined = np.zeros((sum(map(len, parts)), *np.max([part.shape for part in parts], 0)[1:]), parts[0].dtype)
        start = 0
        for part in parts:
            joined[start:][tuple(map(slice, part.shape))], start = part, start + len(part)
        return torch.from_numpy(joined).to(self._device)

"""Stored rows to batches on a device.

Scattered rows are slow to read, so the unit of reading is a span. A window is many spans in memory at once, and
batches are drawn from it at random. Features that fit are one window, read once; others stream in spans of 10 s.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from egocache import EgocacheError
from heads.corpus import Example
from heads.settings import FUSIONS, Settings

SPAN_ROWS, RESIDENT_SPAN_ROWS = 50, 300
BLOCK_ROWS = 10
# Of the memory at hand. The rest is for the heads, their activations and the libraries.
FEATURE_SHARE = 0.6
READERS = 8

Batch = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Span:
    example: Example
    rows: range
    slots: np.ndarray  # [rows, slots attended to], as stored: -1 for none
    grid: int  # tokens a slot; 0 where none is read

    @cached_property
    def frames(self) -> range:
        return range(max(0, self.slots.min()), self.slots.max() + 1) if self.grid else range(0)

    @property
    def tokens(self) -> int:
        return len(self.frames) * self.grid

    def cut(self, size: int) -> Iterator["Span"]:
        for start in range(0, len(self.rows), size):
            yield replace(self, rows=self.rows[start : start + size], slots=self.slots[start : start + size])


class Window:
    """Rows on the device. Visual tokens are held once a slot, in one table, since grids differ between recordings."""

    def __init__(self, rows: Batch, tokens: Tensor | None, grid: int) -> None:
        self._rows, self._tokens, self._grid = rows, tokens, grid

    def __len__(self) -> int:
        return len(self._rows["targets"])

    def batch(self, chosen: Tensor) -> Batch:
        """`visual` is [rows, slots, tokens, width]. Each array has its mask, and what is masked may hold anything."""
        batch = {name: rows[chosen] for name, rows in self._rows.items()}
        if self._tokens is not None:
            within = torch.arange(self._grid, device=chosen.device)
            batch["visual_valid"] = within < batch.pop("token_count")[..., None]
            batch["visual"] = self._tokens[(batch.pop("first_token")[..., None] + within) * batch["visual_valid"]]
        return batch

    def free(self) -> None:
        self._rows, self._tokens = {}, None


class Feed:
    def __init__(
        self,
        examples: Sequence[Example],
        shapes: Mapping[str, tuple[int, ...]],
        settings: Settings,
        device: torch.device,
        memory: float,
    ) -> None:
        self._shapes, self._hold, self._device = shapes, settings.hold, device
        self._fusion = FUSIONS[settings.fusion]
        self._spans = [span for example in examples for span in self._whole(example).cut(RESIDENT_SPAN_ROWS)]
        self.rows = sum(len(span.rows) for span in self._spans)
        room = budget = memory * 1e9
        if device.type == "cuda":
            torch.cuda.empty_cache()
            room = torch.cuda.mem_get_info(device)[0]
        self.streamed = sum(map(self._bytes, self._spans)) > FEATURE_SHARE * room
        if self.streamed:
            self._spans = [part for span in self._spans for part in span.cut(SPAN_ROWS)]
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

    def _whole(self, example: Example) -> Span:
        count = len(example.targets)
        slots, grid = np.full((count, self._fusion.slots), -1), 0
        if source := example.sources.get("visual"):
            slots, grid = source.read("slots")[:, -self._fusion.slots :], math.prod(source.shape("visual")[1:3])
        return Span(example, range(count), slots, grid)

    def _bytes(self, span: Span) -> int:
        a_row = sum(4 * math.prod(self._shapes[name]) for name in self._fusion.vectors)
        return len(span.rows) * a_row + (2 * span.tokens * self._shapes["visual"][0] if span.tokens else 0)

    def _group(self, spans: list[Span]) -> list[list[Span]]:
        """Windows of nearly equal size: a small last one would end each epoch on a few spans' rows."""
        count = math.ceil(len(spans) / (self._window_bytes // max(map(self._bytes, spans))))
        return [spans[index * len(spans) // count : (index + 1) * len(spans) // count] for index in range(count)]

    def _load(self, spans: Sequence[Span]) -> Window:
        first_rows = np.cumsum([0, *(len(span.rows) for span in spans)])
        first_tokens = np.cumsum([1, *(span.tokens for span in spans)])  # masked places point at token 0
        tokens = None
        if self._fusion.slots:
            tokens = torch.empty((first_tokens[-1], *self._shapes["visual"]), dtype=torch.float16, device=self._device)
        rows = {
            name: torch.empty((first_rows[-1], *like.shape[1:]), dtype=like.dtype, device=self._device)
            for name, like in self._read_rows(spans[0], 0).items()
        }

        def fill(span: Span, first_row: int, first_token: int) -> None:
            for name, values in self._read_rows(span, first_token).items():
                rows[name][first_row : first_row + len(values)] = values
            if tokens is not None and span.tokens:
                stored = span.example.sources["visual"].read("visual", span.frames.start, span.frames.stop)
                tokens[first_token : first_token + span.tokens] = torch.from_numpy(stored).flatten(0, 2)

        # A thread that calls PyTorch on the CPU starts its own team of threads, so few are enough there.
        with ThreadPoolExecutor(READERS if self._device.type == "cuda" else 2) as pool:
            list(pool.map(fill, spans, first_rows, first_tokens))
        return Window(rows, tokens, max(1, *(span.grid for span in spans)))

    def _read_rows(self, span: Span, first_token: int) -> Batch:
        rows = {"targets": span.example.targets[span.rows.start : span.rows.stop]}
        for name in self._fusion.vectors:
            wanted = np.array(span.rows)
            if name == "global" and self._hold:
                wanted -= (wanted + 1) % BLOCK_ROWS  # row r is cutoff r + 1; before the first boundary this gives -1
            start, source = max(0, wanted[0]), span.example.sources[name]
            values, valid = (source.read(array, start, max(0, wanted[-1]) + 1) for array in (name, f"{name}_valid"))
            if name == "global":
                values = values[:, -self._shapes[name][0] :]
            at = (wanted - start).clip(0)
            rows |= {name: values[at], f"{name}_valid": valid[at] & (wanted >= 0)}
        if self._fusion.slots:
            at, shown = (span.slots - span.frames.start).clip(0).astype(np.int64), span.slots >= 0
            if span.grid:
                shown &= span.example.sources["visual"].read("frame_valid", span.frames.start, span.frames.stop)[at]
            rows |= {"first_token": first_token + at * span.grid, "token_count": shown * span.grid}
        return {name: torch.from_numpy(values) for name, values in rows.items()}

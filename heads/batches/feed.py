"""Decides which rows are in memory at a time.

Features that fit are loaded once. Others are streamed: scattered rows are slow to read, so each epoch shuffles
chunks of 10 s into loads that fit, and the training shuffles the rows within each load.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from egocache import EgocacheError
from heads.batches.corpus import JoinedRecording
from heads.batches.counterfactuals import Counterfactual
from heads.batches.loading import Batch, Chunk, LoadedRows
from heads.batches.readers import HeadInputs, RecordingView
from heads.batches.vectors import Shapes, steps_in
from heads.devices import device_name
from heads.settings import Settings

CHUNK_ROWS = 50  # or the head's history, where that is longer. A recurrent head's chunks are its spans.
FEATURE_SHARE = 0.6  # of the free memory. The rest is for the heads, their activations and the libraries.


class Feed:
    """Every row of some recordings, as the fusion in `settings` reads them. `memory` is in GB."""

    def __init__(
        self,
        recordings: Sequence[JoinedRecording],
        shapes: Shapes,
        settings: Settings,
        device: torch.device,
        memory: float,
        counterfactual: Counterfactual | None = None,
    ) -> None:
        self.recordings, self.shapes, self.settings, self.device = recordings, shapes, settings, device
        self.memory, self.rows = memory, sum(each.cutoffs for each in recordings)
        self._inputs = {each.id: _read(RecordingView(each, shapes, settings, counterfactual)) for each in recordings}
        self._chunks = [Chunk(self._inputs[each.id], range(each.cutoffs)) for each in recordings]
        self._whole: LoadedRows | None = None
        self.device_name = device_name(device)
        room = budget = memory * 1e9
        if device.type == "cuda":
            torch.cuda.empty_cache()
            room = torch.cuda.mem_get_info(device)[0]
        self.streamed = sum(chunk.bytes for chunk in self._chunks) > FEATURE_SHARE * room
        if self.streamed:
            size = steps_in(settings.span) or max(CHUNK_ROWS, steps_in(settings.history))
            self._chunks = [part for chunk in self._chunks for part in chunk.split(size)]
            largest = max(chunk.bytes for chunk in self._chunks)
            # Two loads are in memory at once: one is read while the other is in use.
            self._chunks_per_load = FEATURE_SHARE * min(room, budget) / 2 // largest
            if not self._chunks_per_load:
                raise EgocacheError(
                    f"too little memory: these features need {2 * largest / FEATURE_SHARE / 1e9:.2g} GB"
                )

    def loads(self, epochs: int, shuffle: bool) -> Iterator[LoadedRows]:
        """Every row once in each epoch. A load may be used only until the next is asked for."""
        if not self.streamed:
            self._whole = self._whole or self._load(self._chunks)
            yield from [self._whole] * epochs
            return
        # The order of the chunks is the same for every seed, so that all of them train from one reading.
        random, size, groups = np.random.default_rng(0), len(self._chunks), []
        count = math.ceil(size / self._chunks_per_load)
        for _ in range(epochs):
            chunks = [self._chunks[index] for index in random.permutation(size)] if shuffle else self._chunks
            # The loads are of nearly equal size. A small last one would end each epoch on the rows of a few chunks.
            groups += [chunks[index * size // count : (index + 1) * size // count] for index in range(count)]
        with ThreadPoolExecutor(1) as ahead:
            coming = ahead.submit(self._load, groups[0])
            for following in [*groups[1:], None]:
                loaded = coming.result()
                if following:
                    coming = ahead.submit(self._load, following)
                yield loaded
                loaded.free()

    def batches(self) -> Iterator[Batch]:
        """Every row once, in order."""
        for loaded in self.loads(1, shuffle=False):
            yield from map(loaded.batch, torch.arange(len(loaded), device=self.device).split(self.settings.batch_size))

    def free(self) -> None:
        self._whole = None

    @cached_property
    def moments(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The mean and the standard deviation of each entry of the arrays that are standardised."""
        sums = {array: torch.zeros(3, self.shapes[array][-1]).double() for array in self.settings.row.standardised}
        for batch in self.batches() if sums else ():
            for array, total in sums.items():
                seen = batch[array][batch[f"{array}_valid"]].cpu().double()
                total += torch.stack([(seen**power).sum(0) for power in range(3)])
        means = {array: total / total[0].clamp(min=1) for array, total in sums.items()}
        return {array: (mean, (square - mean**2).clamp(min=0).sqrt()) for array, (_, mean, square) in means.items()}

    def load(self, parts: Sequence[tuple[str, range]]) -> LoadedRows:
        """These rows of these recordings, in this order."""
        chunks: list[Chunk] = []
        for name, rows in parts:
            if chunks and (chunks[-1].inputs, chunks[-1].rows.stop) == (self._inputs[name], rows.start):
                rows = range(chunks.pop().rows.start, rows.stop)
            chunks.append(Chunk(self._inputs[name], rows))
        return self._load(chunks)

    def _load(self, chunks: Sequence[Chunk]) -> LoadedRows:
        # A thread that calls PyTorch on the CPU starts its own team of threads, so two are enough there.
        return LoadedRows(chunks, self.device, threads=8 if self.device.type == "cuda" else 2)


def _read(view: RecordingView) -> HeadInputs:
    inputs = view.settings.row.reader(view)
    return replace(inputs, labels={**inputs.labels, "targets": view.recording.targets.__getitem__})

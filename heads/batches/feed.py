"""Decides which rows are in memory at a time.

Features that fit are loaded once. Others are streamed: scattered rows are slow to read, so each epoch shuffles
chunks of 10 s into loads that fit, and the training shuffles the rows within each load.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, repeat

import numpy as np
import torch

from egocache import EgocacheError
from heads.batches.counterfactuals import Counterfactual
from heads.batches.joining import JoinedRecording
from heads.batches.loading import Batch, Chunk, LoadedRows
from heads.batches.readers import HeadInputs, RecordingView
from heads.batches.vectors import Shapes, steps_in
from heads.devices import device_name, free_on_gpu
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
        self.recordings = recordings
        self.shapes = shapes
        self.settings = settings
        self.device = device
        self.device_name = device_name(device)
        self.memory = memory
        self.rows = sum(recording.cutoffs for recording in recordings)
        self._inputs: dict[str, HeadInputs] = {}
        self._chunks: list[Chunk] = []
        self._whole: LoadedRows | None = None
        for recording in recordings:
            inputs = _read(RecordingView(recording.cut_from or recording, shapes, settings, counterfactual))
            self._inputs[recording.id] = inputs
            self._chunks.append(Chunk(inputs, range(recording.cutoffs)))

        budget = memory * 1e9
        room = free_on_gpu(device) if device.type == "cuda" else budget
        self.streamed = sum(chunk.bytes for chunk in self._chunks) > FEATURE_SHARE * room
        if self.streamed:
            self._cut_to_fit(min(room, budget))

    def _cut_to_fit(self, room: float) -> None:
        """Cut the recordings into short chunks, and work out how many of those fit in so many bytes."""
        rows = steps_in(self.settings.span) or max(CHUNK_ROWS, steps_in(self.settings.history))
        self._chunks = [part for chunk in self._chunks for part in chunk.split(rows)]
        largest = max(chunk.bytes for chunk in self._chunks)
        # Two loads are in memory at once: one is read while the other is in use.
        self._chunks_per_load = FEATURE_SHARE * room / 2 // largest
        if not self._chunks_per_load:
            needed = 2 * largest / FEATURE_SHARE / 1e9
            raise EgocacheError(f"too little memory: these features need {needed:.2g} GB")

    def loads(self, epochs: int, shuffle: bool) -> Iterator[LoadedRows]:
        """Every row once in each epoch. A load may be used only until the next is asked for."""
        if not self.streamed:
            self._whole = self._whole or self._load(self._chunks)
            yield from repeat(self._whole, epochs)
            return
        first, *later = self._group_chunks(epochs, shuffle)
        with ThreadPoolExecutor(1) as ahead:
            coming = ahead.submit(self._load, first)
            for following in [*later, None]:
                loaded = coming.result()
                if following:
                    coming = ahead.submit(self._load, following)
                yield loaded
                loaded.free()

    def _group_chunks(self, epochs: int, shuffle: bool) -> list[list[Chunk]]:
        """The chunks of each load, through all the epochs."""
        # The order of the chunks is the same for every seed, so that all of them train from one reading.
        random = np.random.default_rng(0)
        total = len(self._chunks)
        loads = math.ceil(total / self._chunks_per_load)
        # The loads are of nearly equal size. A small last one would end each epoch on the rows of a few chunks.
        edges = [number * total // loads for number in range(loads + 1)]
        groups = []
        for _ in range(epochs):
            order = random.permutation(total) if shuffle else range(total)
            chunks = [self._chunks[index] for index in order]
            groups += [chunks[start:stop] for start, stop in pairwise(edges)]
        return groups

    def batches(self) -> Iterator[Batch]:
        """Every row once, in order."""
        for loaded in self.loads(1, shuffle=False):
            rows = torch.arange(len(loaded), device=self.device)
            for chosen in rows.split(self.settings.batch_size):
                yield loaded.batch(chosen)

    def free(self) -> None:
        """Let go of the rows that were loaded whole. They are read again if they are needed."""
        self._whole = None

    @cached_property
    def moments(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The mean and the standard deviation of each entry of the arrays that are standardised."""
        arrays = self.settings.row.standardised
        if not arrays:
            return {}
        # For each entry: the count of its values, their sum, and the sum of their squares.
        sums = {array: torch.zeros(3, self.shapes[array][-1]).double() for array in arrays}
        for batch in self.batches():
            for array in arrays:
                seen = batch[array][batch[f"{array}_valid"]].cpu().double()
                sums[array] += torch.stack([(seen**power).sum(0) for power in range(3)])
        moments = {}
        for array, (count, total, squares) in sums.items():
            count = count.clamp(min=1)
            mean = total / count
            variance = squares / count - mean**2
            moments[array] = mean, variance.clamp(min=0).sqrt()
        return moments

    def load(self, parts: Sequence[tuple[str, range]]) -> LoadedRows:
        """These rows of these recordings, in this order."""
        chunks: list[Chunk] = []
        for name, rows in parts:
            inputs = self._inputs[name]
            goes_on = chunks and chunks[-1].inputs is inputs and chunks[-1].rows.stop == rows.start
            if goes_on:
                rows = range(chunks.pop().rows.start, rows.stop)
            chunks.append(Chunk(inputs, rows))
        return self._load(chunks)

    def _load(self, chunks: Sequence[Chunk]) -> LoadedRows:
        # A thread that calls PyTorch on the CPU starts its own team of threads, so two are enough there.
        return LoadedRows(chunks, self.device, threads=8 if self.device.type == "cuda" else 2)


def _read(view: RecordingView) -> HeadInputs:
    """What the fusion's reader gives for one recording, with the targets added to its labels."""
    inputs = view.settings.row.reader(view)
    return replace(inputs, labels={**inputs.labels, "targets": view.recording.targets.__getitem__})

"""The last stretch of a live recording, readable as a cached one is, so that a head gets the same inputs."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from egocache import CachedRecording, Cutoff
from heads.batches.corpus import Example
from heads.batches.reader import Reader, steps_in
from heads.batches.vectors import BLOCK_ROWS
from heads.models.parts import Batch, Shapes
from heads.settings import Settings, arrays_of, fusion_of


class Recent:
    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        self._settings, self._shapes, self._family = settings, shapes, fusion_of(settings).family
        # A track's age at the start of the history reaches as far back again.
        seconds = (settings.history or 0) * (2 if self._family == "people" else 1) + settings.audio_delay
        self._needed = steps_in(seconds) + 2 * BLOCK_ROWS
        self._cutoffs: list[Cutoff] = []

    def add(self, cutoff: Cutoff) -> None:
        if self._family == "egospeak" and "visual" in cutoff.rows:
            mean = cutoff.rows["visual"].mean((0, 1), np.float32, keepdims=True).astype(np.float16)
            cutoff = replace(cutoff, rows={**cutoff.rows, "visual": mean})
        if cutoff.number == 1:
            self._cutoffs.clear()
        # Whole blocks go, which keeps rows and slots in phase.
        if len(self._cutoffs) >= self._needed + BLOCK_ROWS:
            del self._cutoffs[:BLOCK_ROWS]
        self._cutoffs.append(cutoff)

    def batch(self, device: torch.device) -> Batch:
        """Of the latest cutoff."""
        source, row = cast(CachedRecording, self), np.array([len(self._cutoffs) - 1])
        present = {*self._cutoffs[0].rows, *["person"] * bool(self._tracks())}
        sources = {array: source for array in arrays_of(self._settings) if array in present}
        example = Example(source, np.zeros((len(self._cutoffs), 0)), sources)
        reader = Reader(example, self._shapes, replace(self._settings, asd_weight=0), None)
        arrays = {name: read(row) for name, read in reader.facts.items()}
        for name, table in reader.tables.items():
            seen = (at := table.at(row))[at >= 0]
            first = seen.min() if seen.size else 0
            stored = table.read(first, seen.max() + 1) if seen.size else np.zeros((1, *table.shape), np.float16)
            arrays |= {name: stored[(at - first).clip(0)], f"{name}_valid": at >= 0}
        return {name: torch.from_numpy(values).to(device) for name, values in arrays.items()}

    def _slots(self) -> list[Cutoff]:
        return [cutoff for cutoff in self._cutoffs if "frame_valid" in cutoff.rows]

    def _tracks(self) -> Mapping[Hashable, int]:
        people = dict.fromkeys(person for cutoff in self._cutoffs for person in cutoff.people)
        return {person: number for number, person in enumerate(people)}

    def shape(self, array: str) -> tuple[int, ...]:
        return len(self._slots()), *self._cutoffs[0].rows[array].shape

    def read(self, array: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        if array == "slots":
            latest = np.cumsum(["frame_valid" in cutoff.rows for cutoff in self._cutoffs]) - 1
            return np.column_stack([latest - 1, latest])
        if array == "person_valid":
            tracks = self._tracks()
            return np.array([[person in slot.people for person in tracks] for slot in self._slots()])
        if array == "person":
            tracks, slots = self._tracks(), self._slots()[start:stop]
            vectors = np.zeros((len(slots), len(tracks), *self._shapes["person"]), np.float16)
            for own, slot in zip(vectors, slots, strict=True):
                for person, (_, vector) in slot.people.items():
                    own[tracks[person]] = vector
            return vectors
        return np.stack([cutoff.rows[array] for cutoff in self._cutoffs if array in cutoff.rows][start:stop])

    def sightings(self) -> dict[str, np.ndarray]:
        tracks, slots = self._tracks(), enumerate(self._slots())
        rows = [(number, tracks[who], *box) for number, slot in slots for who, (box, _) in slot.people.items()]
        return dict(zip(("slot", "person", "x1", "y1", "x2", "y2"), np.array(rows).T, strict=True))

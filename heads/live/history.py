"""The latest cutoffs of a live recording. They are read like a cached recording, so a head gets the same inputs."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from egocache import CachedRecording, Cutoff
from egocache.constants import BLOCK_STEPS
from heads.batches.joining import JoinedRecording
from heads.batches.loading import Batch, Chunk, LoadedRows
from heads.batches.readers import RecordingView
from heads.batches.vectors import Shapes, mean_token, steps_in
from heads.fusions import split_added
from heads.settings import Settings


class RecentCutoffs:
    """The rows of one set of streams. `boxes_by`, `shape`, `read` and `sightings` are those of `CachedRecording`."""

    def __init__(self, settings: Settings, shapes: Shapes, is_added: bool, boxes_by: str | None = None) -> None:
        self.boxes_by = boxes_by
        self._shapes = shapes
        self._averages_frames = settings.row.averages_frames or is_added
        seconds = (settings.history or 0) * settings.row.lookback + settings.audio_delay
        self._needed = steps_in(seconds) + 2 * BLOCK_STEPS
        self._cutoffs: list[Cutoff] = []

    def add(self, cutoff: Cutoff) -> None:
        if self._averages_frames and "visual" in cutoff.rows:
            one_token = mean_token(cutoff.rows["visual"])[None, None]
            cutoff = replace(cutoff, rows={**cutoff.rows, "visual": one_token})
        if cutoff.number == 1:
            self._cutoffs.clear()
        # Dropping whole blocks keeps the rows and the slots in phase.
        if len(self._cutoffs) >= self._needed + BLOCK_STEPS:
            del self._cutoffs[:BLOCK_STEPS]
        self._cutoffs.append(cutoff)

    def __len__(self) -> int:
        return len(self._cutoffs)

    def has(self, array: str) -> bool:
        if array == "person":
            return bool(self._tracks())
        return array in self._cutoffs[0].rows

    def _slots(self) -> list[Cutoff]:
        """The cutoffs at which a frame was taken."""
        return [cutoff for cutoff in self._cutoffs if "frame_valid" in cutoff.rows]

    def _tracks(self) -> Mapping[Hashable, int]:
        """A number for each person, in the order in which they were first seen."""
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
            tracks = self._tracks()
            slots = self._slots()[start:stop]
            vectors = np.zeros((len(slots), len(tracks), *self._shapes["person"]), np.float16)
            for number, slot in enumerate(slots):
                for person, (_, vector) in slot.people.items():
                    vectors[number, tracks[person]] = vector
            return vectors
        rows = [cutoff.rows[array] for cutoff in self._cutoffs if array in cutoff.rows]
        return np.stack(rows[start:stop])

    def sightings(self) -> dict[str, np.ndarray]:
        tracks = self._tracks()
        rows = [
            (number, tracks[person], *box)
            for number, slot in enumerate(self._slots())
            for person, (box, _) in slot.people.items()
        ]
        return dict(zip(("slot", "person", "x1", "y1", "x2", "y2"), np.array(rows).T, strict=True))


def latest_batch(
    recent: Mapping[str, RecentCutoffs], settings: Settings, shapes: Shapes, device: torch.device
) -> Batch:
    """A batch of one row, for the latest cutoff. `recent` is by the suffix of the arrays' names."""
    sources: dict[str, Any] = {}
    for array in settings.sources:
        name, suffix = split_added(array)
        if recent[suffix].has(name):
            sources[array] = recent[suffix]
    main = recent[""]
    count = len(main)
    recording = JoinedRecording("live", cast(CachedRecording, main), np.zeros((count, 0)), sources)
    inputs = settings.row.reader(RecordingView(recording, shapes, settings))
    return LoadedRows([Chunk(inputs, range(count - 1, count))], device).batch(slice(None))

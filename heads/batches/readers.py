"""Readers, which say what a head is given for each row of one recording. Each row of `FUSIONS` names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from egocache.constants import SLOTS_PER_SECOND, STEPS_PER_SECOND
from heads.batches import vectors
from heads.batches.corpus import JoinedRecording
from heads.batches.counterfactuals import Counterfactual, changed
from heads.batches.people import MAX_LANES, People, Speakers, people_in, person_vectors, pooled_again
from heads.batches.vectors import ByRow, Shapes, Vectors, lookup, steps_in
from heads.fusions import CUTOFF_ARRAYS
from heads.settings import Settings

WORKING_STEPS, LONG_STRIDE = 40, 4  # EgoSpeak's Transformer reads every step of the last 8 s, and every fourth before


@dataclass(frozen=True, eq=False)
class HeadInputs:
    """What a reader gives. A batch has an entry for each name here, and a mask `NAME_valid` for each of `vectors`."""

    vectors: Mapping[str, Vectors]
    extras: Mapping[str, ByRow] = field(default_factory=dict)  # small inputs, which are padded with zeros
    labels: Mapping[str, ByRow] = field(default_factory=dict)  # for the loss; a head never gets these


@dataclass(frozen=True)
class RecordingView:
    """One recording as a run sees it, with `hold`, `audio_delay` and any counterfactual applied."""

    recording: JoinedRecording
    shapes: Shapes
    settings: Settings
    counterfactual: Counterfactual | None = None

    def vision_rows(self, rows: np.ndarray) -> np.ndarray:
        """The rows whose vision these rows get. They are the same rows unless vision is shifted or removed."""
        kind, amount = self.counterfactual or ("", 0)
        return np.full_like(rows, -1) if kind == "remove" else rows - steps_in(amount) * (kind == "shift")

    def people(self, array: str = "person") -> People:
        people = people_in(self.recording.sources.get(array), self.recording.cutoffs)
        return changed(people, self.counterfactual, self.recording.id) if self.counterfactual else people

    def cutoff_vectors(self) -> dict[str, Vectors]:
        """Those of `global`, `audio` and `pooled` that the fusion reads."""
        return {array: self._by_cutoff(array) for array in self.settings.arrays if array in CUTOFF_ARRAYS}

    def _by_cutoff(self, array: str) -> Vectors:
        sources, settings = self.recording.sources, self.settings
        stored = vectors.by_cutoff(sources[array], array, self.shapes[array])
        if array == "global":
            return stored.seen_from(vectors.latest_boundary) if settings.hold else stored
        if array == "audio":
            return stored.seen_from(lambda rows: rows - steps_in(settings.audio_delay))
        if self.counterfactual and "person" in sources:
            stored = pooled_again(self.people(), sources, stored.shape)
        return stored.seen_from(self.vision_rows)


def read_nothing(view: RecordingView) -> HeadInputs:
    """Only the rows' numbers, from which a head can tell the size of the batch."""
    return HeadInputs({}, {"row": np.asarray})


def read_vectors(view: RecordingView) -> HeadInputs:
    return HeadInputs(view.cutoff_vectors())


def read_tokens(view: RecordingView, slots: int) -> HeadInputs:
    tokens = vectors.tokens(view.recording.sources.get("visual"), slots, view.shapes["visual"])
    return HeadInputs(view.cutoff_vectors() | {"visual": tokens.seen_from(view.vision_rows)})


def read_people(view: RecordingView, tracked: bool) -> HeadInputs:
    """The history of the people in view, as [slots, lanes], and of the audio. With `tracked`, a lane is one track."""
    settings, people, inputs = view.settings, view.people(), view.cutoff_vectors()
    slots, steps = steps_in(settings.history, SLOTS_PER_SECOND), steps_in(settings.history)
    # A track's age would give identity away, so a fusion without tracks is told the size of the crowd instead.
    details = (people.ages().clip(max=slots) / slots if tracked else people.crowds() / MAX_LANES).astype("f4")

    def at(rows: np.ndarray) -> np.ndarray:
        return people.history(view.vision_rows(rows), slots, tracked)

    def lags(rows: np.ndarray) -> np.ndarray:
        source = view.vision_rows(rows)[:, None]
        shown = people.latest_slot(source) - np.arange(slots)
        return ((source + 1) / STEPS_PER_SECOND - shown / SLOTS_PER_SECOND).astype("f4")

    inputs["sound"] = inputs["audio"].seen_from(lambda rows: rows[:, None] - np.arange(steps))
    inputs["person"] = person_vectors(people, view.recording.sources, view.shapes["person"])._replace(at=at)
    extras = {"person_detail": lambda rows: lookup(details, at(rows), 0), "person_lag": lags}
    if not settings.asd_weight:
        return HeadInputs(inputs, extras)
    speakers = Speakers(view.recording, people, settings.label_rule)
    return HeadInputs(inputs, extras, {"speaking": lambda rows: speakers(rows[:, None], at(rows)[:, 0])})


def read_history(view: RecordingView, long_memory: bool = False) -> HeadInputs:
    """Every step of the history, newest first. `begun` says which of the steps lie inside the recording.

    A recording that is shorter than the history gives fewer steps, so a head must work for any number of them.
    """
    lags = np.arange(min(steps_in(view.settings.history), view.recording.cutoffs))
    if long_memory:
        lags = np.concatenate([lags[:WORKING_STEPS], lags[WORKING_STEPS::LONG_STRIDE]])
    steps = view.cutoff_vectors()
    if "visual" in view.settings.arrays:
        means = vectors.frame_means(view.recording.sources.get("visual"), view.shapes["visual"])
        steps["visual"] = means.seen_from(view.vision_rows)
    history = {array: each.seen_from(lambda rows: rows[:, None] - lags) for array, each in steps.items()}
    return HeadInputs(history, {"begun": lambda rows: rows[:, None] >= lags})

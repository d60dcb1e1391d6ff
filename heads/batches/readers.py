"""Readers, which say what a head is given for each row of one recording. Each row of `FUSIONS` names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from egocache.constants import SLOTS_PER_SECOND, STEPS_PER_SECOND
from heads.batches import vectors
from heads.batches.corpus import JoinedRecording
from heads.batches.counterfactuals import Counterfactual, changed
from heads.batches.people import (
    MAX_LANES,
    People,
    Speakers,
    in_lanes,
    people_in,
    person_vectors,
    pooled_again,
    with_reuse_undone,
)
from heads.batches.vectors import ByRow, Shapes, Vectors, lookup, steps_in
from heads.fusions import split_added, vector_arrays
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
        source = self.recording.sources.get(array)
        people = people_in(source, self.recording.cutoffs)
        if self.counterfactual:
            people = changed(people, self.counterfactual, self.recording.id)
        return with_reuse_undone(people) if source is not None and source.boxes_by else people

    def cutoff_vectors(self) -> dict[str, Vectors]:
        """The arrays that give the fusion one vector for each cutoff."""
        return {array: self.by_cutoff(array) for array in vector_arrays(self.settings.arrays)}

    def by_cutoff(self, array: str) -> Vectors:
        """An array as one vector for each cutoff. For visual tokens, that is the mean of the latest frame's."""
        sources, settings, (kind, _) = self.recording.sources, self.settings, split_added(array)
        if kind == "visual":
            return vectors.frame_means(sources.get(array), self.shapes[array]).seen_from(self.vision_rows)
        stored = vectors.by_cutoff(sources[array], kind, self.shapes[array])
        if kind == "global":
            return stored.seen_from(vectors.latest_boundary) if settings.hold else stored
        if kind == "audio":
            return stored.seen_from(lambda rows: rows - steps_in(settings.audio_delay))
        if array == "pooled" and self.counterfactual and "person" in sources:
            stored = pooled_again(self.people(), sources, stored.shape)
        return stored.seen_from(self.vision_rows)


def read_nothing(view: RecordingView) -> HeadInputs:
    """Only the rows' numbers, from which a head can tell the size of the batch."""
    return HeadInputs({}, {"row": np.asarray})


def read_vectors(view: RecordingView) -> HeadInputs:
    return HeadInputs(view.cutoff_vectors())


def read_rows(view: RecordingView) -> HeadInputs:
    """What a user's `Head` gets: each array at every step of the history, oldest first, or at the cutoff alone."""
    settings, sources, inputs, extras = view.settings, view.recording.sources, view.cutoff_vectors(), {}
    lags, steps = np.arange(max(1, steps_in(settings.history))), slice(None, None, -1) if settings.history else 0
    if "visual" in settings.arrays:
        grid = vectors.token_grid(sources.get("visual"), view.shapes["grid"], view.shapes["visual"])
        inputs["visual"] = grid.seen_from(view.vision_rows)
    inputs = {array: each.seen_from(lambda rows: (rows[:, None] - lags)[:, steps]) for array, each in inputs.items()}
    if "person" in settings.arrays:
        people = view.people()
        corners = np.column_stack([people.boxes[edge] for edge in ("x1", "y1", "x2", "y2")]).astype("f4")

        def at(rows: np.ndarray) -> np.ndarray:
            seen = lookup(people.by_slot, people.latest_slot(view.vision_rows(rows[:, None] - lags)))
            lanes = in_lanes(seen, people.track)
            # There are always as many lanes, or their number would tell of people who come later.
            return np.pad(lanes, [(0, 0), (0, 0), (0, MAX_LANES - lanes.shape[2])], constant_values=-1)[:, steps]

        inputs["person"] = person_vectors(people, sources, view.shapes["person"])._replace(at=at)
        extras["person_box"] = lambda rows: lookup(corners, at(rows), 0)
    return HeadInputs(inputs, extras)


def row_shapes(settings: Settings, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """The shape that `read_rows` gives each array at one step."""
    places = {"visual": shapes.get("grid", ()), "person": (MAX_LANES,)}
    return {array: (*places.get(array, ()), *shapes[array]) for array in settings.arrays}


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
    lags = np.arange(min(steps_in(view.settings.history) or 1, view.recording.cutoffs))
    if long_memory:
        lags = np.concatenate([lags[:WORKING_STEPS], lags[WORKING_STEPS::LONG_STRIDE]])
    steps = view.cutoff_vectors()
    if "visual" in view.settings.arrays:
        steps["visual"] = view.by_cutoff("visual")
    history = {array: each.seen_from(lambda rows: rows[:, None] - lags) for array, each in steps.items()}
    return HeadInputs(history, {"begun": lambda rows: rows[:, None] >= lags})

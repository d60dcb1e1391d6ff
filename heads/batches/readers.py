"""Readers, which say what a head is given for each row of one recording. Each row of `FUSIONS` names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from egocache.constants import SLOTS_PER_SECOND, STEPS_PER_SECOND
from heads.batches import vectors
from heads.batches.counterfactuals import Counterfactual
from heads.batches.joining import JoinedRecording
from heads.batches.people import (
    EDGES,
    MAX_LANES,
    People,
    Speakers,
    in_lanes,
    people_in,
    person_vectors,
    pooled_again,
    with_reuse_undone,
)
from heads.batches.shares import future_vectors, timing_vectors
from heads.batches.vectors import ByRow, Shapes, Vectors, lookup, steps_in
from heads.fusions import TIMING_WIDTHS, split_added, vector_arrays
from heads.settings import Settings

# EgoSpeak's Transformer reads every step of the last 8 s, and every fourth step before that.
WORKING_STEPS = 40
LONG_STRIDE = 4


@dataclass(frozen=True, eq=False)
class HeadInputs:
    """What a reader gives. A batch has an entry for each name here, and a mask `NAME_valid` for each of `vectors`."""

    vectors: Mapping[str, Vectors]
    extras: Mapping[str, ByRow] = field(default_factory=dict)  # small inputs, which are padded with zeros
    labels: Mapping[str, ByRow] = field(default_factory=dict)  # for the loss; a head never gets these
    future: Mapping[str, Vectors] = field(default_factory=dict)  # more labels, which many rows share


@dataclass(frozen=True)
class RecordingView:
    """One recording as a run sees it, with `hold`, `audio_delay` and any counterfactual applied."""

    recording: JoinedRecording
    shapes: Shapes
    settings: Settings
    counterfactual: Counterfactual | None = None

    def vision_rows(self, rows: np.ndarray) -> np.ndarray:
        """The rows whose vision these rows get. They are the same rows unless vision is shifted or removed."""
        return self.counterfactual.changed_rows(rows) if self.counterfactual else rows

    def people(self, array: str = "person") -> People:
        source = self.recording.sources.get(array)
        people = people_in(source, self.recording.cutoffs)
        if self.counterfactual:
            people = self.counterfactual.changed_people(people, self.recording.id)
        if source is not None and source.boxes_by:
            people = with_reuse_undone(people)
        return people

    def cutoff_vectors(self) -> dict[str, Vectors]:
        """The arrays that give the fusion one vector for each cutoff."""
        return {array: self.by_cutoff(array) for array in vector_arrays(self.settings.arrays)}

    def by_cutoff(self, array: str) -> Vectors:
        """An array as one vector for each cutoff. For visual tokens, that is the mean of the latest frame's."""
        sources = self.recording.sources
        shape = self.shapes[array]
        kind, _ = split_added(array)
        if kind == "visual":
            return vectors.frame_means(sources.get(array), shape).seen_from(self.vision_rows)
        stored = vectors.by_cutoff(sources[array], kind, shape)
        if kind == "global":
            return stored.seen_from(vectors.latest_boundary) if self.settings.hold else stored
        if kind == "signals":
            return stored
        if kind == "audio":
            delay = steps_in(self.settings.audio_delay)
            return stored.seen_from(lambda rows: rows - delay)
        if array == "pooled" and self.counterfactual and "person" in sources:
            stored = pooled_again(self.people(), sources, shape)
        return stored.seen_from(self.vision_rows)


def read_nothing(view: RecordingView) -> HeadInputs:
    """Only the rows' numbers, from which a head can tell the size of the batch."""
    return HeadInputs({}, {"row": np.asarray})


def read_vectors(view: RecordingView) -> HeadInputs:
    """One vector of each array for each row: [rows, layers, width] of `global`, and [rows, width] of the others."""
    return HeadInputs(view.cutoff_vectors())


def read_for_own_head(view: RecordingView) -> HeadInputs:
    """What a user's `Head` gets: each array at every step of the history, oldest first, or at the cutoff alone."""
    settings = view.settings
    sources = view.recording.sources
    lags = np.arange(max(1, steps_in(settings.history)))

    def as_steps(newest_first: np.ndarray) -> np.ndarray:
        """Turn the axis of steps round, or drop it if the head has no history."""
        return newest_first[:, ::-1] if settings.history else newest_first[:, 0]

    def history_rows(rows: np.ndarray) -> np.ndarray:
        return as_steps(rows[:, None] - lags)

    latest = view.cutoff_vectors()
    if "visual" in settings.arrays:
        grid = vectors.token_grid(sources.get("visual"), view.shapes["grid"], view.shapes["visual"])
        latest["visual"] = grid.seen_from(view.vision_rows)
    for name in settings.row.timing:
        latest[name] = timing_vectors(view.recording, name, settings)
    inputs = {array: stored.seen_from(history_rows) for array, stored in latest.items()}
    future = future_vectors(view.recording) if settings.row.has_own_loss else {}
    if "person" not in settings.arrays:
        return HeadInputs(inputs, future=future)

    people = view.people()
    corners = np.column_stack([people.boxes[edge] for edge in EDGES]).astype("f4")

    def sightings(rows: np.ndarray) -> np.ndarray:
        slots = people.latest_slot(view.vision_rows(rows[:, None] - lags))
        lanes = in_lanes(lookup(people.by_slot, slots), people.track)
        # There are always as many lanes, or their number would tell of people who come later.
        padding = [(0, 0), (0, 0), (0, MAX_LANES - lanes.shape[2])]
        return as_steps(np.pad(lanes, padding, constant_values=-1))

    inputs["person"] = person_vectors(people, sources, view.shapes["person"])._replace(at=sightings)
    return HeadInputs(inputs, {"person_box": lambda rows: lookup(corners, sightings(rows), 0)}, future=future)


def row_shapes(settings: Settings, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """The shape that `read_for_own_head` gives each array at one step."""
    places = {"visual": shapes.get("grid", ()), "person": (MAX_LANES,)}
    stored = {array: (*places.get(array, ()), *shapes[array]) for array in settings.arrays}
    return stored | {name: (TIMING_WIDTHS[name],) for name in settings.row.timing}


def read_tokens(view: RecordingView, slots: int) -> HeadInputs:
    """The visual tokens of the latest slots, as [rows, slots, tokens, width], beside the vectors of the cutoff."""
    tokens = vectors.tokens(view.recording.sources.get("visual"), slots, view.shapes["visual"])
    inputs = view.cutoff_vectors()
    inputs["visual"] = tokens.seen_from(view.vision_rows)
    return HeadInputs(inputs)


def read_people(view: RecordingView, tracked: bool) -> HeadInputs:
    """The history of the people in view, as [slots, lanes], and of the audio. With `tracked`, a lane is one track."""
    settings = view.settings
    people = view.people()
    slots = steps_in(settings.history, SLOTS_PER_SECOND)
    sound_lags = np.arange(steps_in(settings.history))
    if tracked:
        details = (people.ages().clip(max=slots) / slots).astype("f4")
    else:
        # A track's age would give identity away, so this fusion is told the size of the crowd instead.
        details = (people.crowds() / MAX_LANES).astype("f4")

    def sightings(rows: np.ndarray) -> np.ndarray:
        return people.history(view.vision_rows(rows), slots, tracked)

    def seconds_ago(rows: np.ndarray) -> np.ndarray:
        vision_rows = view.vision_rows(rows)[:, None]
        shown = people.latest_slot(vision_rows) - np.arange(slots)
        return ((vision_rows + 1) / STEPS_PER_SECOND - shown / SLOTS_PER_SECOND).astype("f4")

    inputs = view.cutoff_vectors()
    inputs["sound"] = inputs["audio"].seen_from(lambda rows: rows[:, None] - sound_lags)
    each_person = person_vectors(people, view.recording.sources, view.shapes["person"])
    inputs["person"] = each_person._replace(at=sightings)
    extras = {
        "person_detail": lambda rows: lookup(details, sightings(rows), 0),
        "person_lag": seconds_ago,
    }
    if not settings.asd_weight:
        return HeadInputs(inputs, extras)

    speakers = Speakers(view.recording, people, settings.label_rule)
    labels = {"speaking": lambda rows: speakers(rows[:, None], sightings(rows)[:, 0])}
    return HeadInputs(inputs, extras, labels)


def read_history(view: RecordingView, long_memory: bool = False) -> HeadInputs:
    """Every step of the history, newest first. `begun` says which of the steps lie inside the recording.

    A recording that is shorter than the history gives fewer steps, so a head must work for any number of them.
    """
    steps = steps_in(view.settings.history) or 1
    lags = np.arange(min(steps, view.recording.cutoffs))
    if long_memory:
        lags = np.concatenate([lags[:WORKING_STEPS], lags[WORKING_STEPS::LONG_STRIDE]])

    def history_rows(rows: np.ndarray) -> np.ndarray:
        return rows[:, None] - lags

    latest = view.cutoff_vectors()
    if "visual" in view.settings.arrays:
        latest["visual"] = view.by_cutoff("visual")
    history = {array: stored.seen_from(history_rows) for array, stored in latest.items()}
    return HeadInputs(history, {"begun": lambda rows: rows[:, None] >= lags})

"""The only inputs that are made from labels. Each uses speech before its cutoff, and none can be deployed."""

import numpy as np

from heads.batches.corpus import Example
from heads.batches.counterfactuals import random_for
from heads.batches.people import MAX_LANES, People, in_lanes
from heads.batches.vectors import ByRow, lookup
from heads.labels import targets
from heads.labels.controls import silence_timeout
from heads.labels.targets import BINS_PER_SECOND
from heads.labels.timelines import timeline_of

ACTIVITY_BINS = BINS_PER_SECOND
DELAY_BINS = BINS_PER_SECOND


def rule_scores(name: str, example: Example, label_rule: str) -> np.ndarray:
    """[cutoffs, classes]"""
    timeline = timeline_of(example.recording)
    if name == "persistence":
        return targets.activity(timeline.speech, timeline.wearer, timeline.cutoffs, label_rule).astype(np.float32)
    quiet = silence_timeout(timeline)
    return np.column_stack([quiet, quiet, 1 - quiet]).astype(np.float32)


class Speakers:
    """Whether the person of a sighting spoke in the bin that ends at a row's cutoff."""

    def __init__(self, example: Example, people: People, label_rule: str) -> None:
        speech, self._person = example.recording.speech(), people.boxes["person"]
        self._spoke = np.zeros((len(example.targets), self._person.max(initial=0) + 1), bool)
        for person in np.unique(self._person).tolist():
            self._spoke[:, person] = targets.activity(speech, person, len(self._spoke), label_rule)[:, targets.WEARER]

    def __call__(self, rows: np.ndarray, sightings: np.ndarray) -> np.ndarray:
        return self._spoke[rows.clip(0), lookup(self._person, sightings, 0)] & (sightings >= 0)


def visible_activity(kind: str, example: Example, people: People, label_rule: str) -> ByRow:
    """[bins, lanes, 2] a row, newest bin first: visible, and visible and speaking."""
    speakers = Speakers(example, people, label_rule)
    draws = random_for(example.id).random((len(example.targets), MAX_LANES)) if kind == "shuffled" else None

    def activity(rows: np.ndarray) -> np.ndarray:
        bins = rows[:, None] - np.arange(ACTIVITY_BINS) - DELAY_BINS * (kind == "delayed")
        seen = lookup(people.by_slot, people.latest_slot(bins))
        seen = seen if kind == "aggregate" else in_lanes(seen, people.track)
        if draws is not None:
            priority = np.where(seen >= 0, draws[bins.clip(0), : seen.shape[2]], np.inf)
            drawn = np.take_along_axis(seen, priority.argsort(2), 2)
            np.put_along_axis(seen, (seen < 0).argsort(2, stable=True), drawn, 2)
        speaking = np.zeros(seen.shape, bool) if kind == "visibility" else speakers(bins[..., None], seen)
        both = np.stack([seen >= 0, speaking], axis=-1)
        return np.asarray(both.any(2, keepdims=True)) if kind == "aggregate" else both

    return activity

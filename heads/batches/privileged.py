"""The only readers that give a head speech labels. They use no speech after the cutoff, but can't be deployed."""

import numpy as np

from egocache.constants import STEPS_PER_SECOND
from heads.batches.counterfactuals import random_for
from heads.batches.people import MAX_LANES, Speakers, in_lanes
from heads.batches.readers import HeadInputs, RecordingView
from heads.batches.vectors import lookup
from heads.labels import targets
from heads.labels.controls import silence_timeout

ACTIVITY_BINS = STEPS_PER_SECOND
DELAY_BINS = STEPS_PER_SECOND


def read_persistence(view: RecordingView) -> HeadInputs:
    """The true classes of the bin that ends at each cutoff."""
    timeline = view.recording.timeline
    active = targets.activity(timeline.speech, timeline.wearer, timeline.cutoffs, view.settings.label_rule)
    return HeadInputs({}, {"scores": active.astype(np.float32).__getitem__})


def read_silence(view: RecordingView) -> HeadInputs:
    """Scores for the background and the wearer that rise while the others are silent."""
    quiet = silence_timeout(view.recording.timeline)
    scores = np.column_stack([quiet, quiet, 1 - quiet]).astype(np.float32)
    return HeadInputs({}, {"scores": scores.__getitem__})


def read_activity(
    view: RecordingView, speech: bool = True, delayed: bool = False, shuffled: bool = False, merged: bool = False
) -> HeadInputs:
    """[bins, lanes, 2] for each row, newest bin first: whether a person was in view, and whether they also spoke."""
    recording = view.recording
    people = view.people("person_valid")
    delay = DELAY_BINS if delayed else 0
    speakers = Speakers(recording, people, view.settings.label_rule)
    draws = random_for(recording.id).random((recording.cutoffs, MAX_LANES)) if shuffled else None

    def activity(rows: np.ndarray) -> np.ndarray:
        bins = rows[:, None] - np.arange(ACTIVITY_BINS) - delay
        seen = lookup(people.by_slot, people.latest_slot(bins))
        if not merged:
            seen = in_lanes(seen, people.track)
        if draws is not None:
            # In each bin, deal the sightings out again among the lanes that are taken.
            priority = np.where(seen >= 0, draws[bins.clip(0), : seen.shape[2]], np.inf)
            drawn = np.take_along_axis(seen, priority.argsort(2), 2)
            np.put_along_axis(seen, (seen < 0).argsort(2, stable=True), drawn, 2)
        speaking = speakers(bins[..., None], seen) if speech else np.zeros(seen.shape, bool)
        both = np.stack([seen >= 0, speaking], axis=-1)
        return np.asarray(both.any(2, keepdims=True)) if merged else both

    return HeadInputs(view.cutoff_vectors(), {"activity": activity})

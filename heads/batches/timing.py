"""The reader of the timing fusions, which get nothing but who spoke when. It uses no speech after the cutoff."""

from collections.abc import Sequence

import numpy as np

from egocache import Speech
from heads.batches.readers import HeadInputs, RecordingView
from heads.batches.vectors import ByRow, lookup, steps_in
from heads.labels.targets import BIN_MICROSECONDS, spoken

MAX_OTHERS = 16  # those who first speak after so many others share the last track


def read_timing(view: RecordingView, per_person: bool) -> HeadInputs:
    """The share of each bin of the history that is filled with speech, newest bin first.

    `talk` is [bins, 2], for the wearer and for anyone else. `each` is [bins, people], for each other person, and
    `heard` [people] says which of them have spoken yet. The rest lie in the future, and a head must ignore them.
    """
    timeline = view.recording.timeline
    lags = np.arange(steps_in(view.settings.history))
    wearers = [said for said in timeline.speech if said.person == timeline.wearer]
    others = [said for said in timeline.speech if said.person != timeline.wearer]

    def filled_by(tracks: Sequence[Sequence[Speech]]) -> np.ndarray:
        return np.column_stack([spoken(speech, timeline.cutoffs) for speech in tracks])

    def recent(filled: np.ndarray) -> ByRow:
        shares = (filled / BIN_MICROSECONDS).astype("f2")
        return lambda rows: lookup(shares, rows[:, None] - lags, 0)

    extras = {"talk": recent(filled_by([wearers, others]))}
    if per_person:
        filled = filled_by(_by_person(others))
        extras["each"] = recent(filled)
        extras["heard"] = np.logical_or.accumulate(filled > 0).__getitem__
    return HeadInputs({}, extras)


def _by_person(speech: Sequence[Speech]) -> list[list[Speech]]:
    """One track for each person, in the order in which they first speak. There is always at least one."""
    inside = [said for said in speech if said.end_us > 0]
    in_order = sorted(inside, key=lambda said: (said.start_us, said.person))
    people = dict.fromkeys(said.person for said in in_order)
    track_of = {person: min(number, MAX_OTHERS - 1) for number, person in enumerate(people)}
    count = 1 + max(track_of.values(), default=0)
    return [[said for said in in_order if track_of[said.person] == track] for track in range(count)]

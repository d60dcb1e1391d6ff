"""The reader of the timing fusions, which get nothing but who spoke when. It uses no speech after the cutoff."""

import numpy as np

from heads.batches.readers import HeadInputs, RecordingView
from heads.batches.shares import as_shares, filled_bins, talk_shares
from heads.batches.vectors import ByRow, lookup, steps_in


def read_timing(view: RecordingView, per_person: bool) -> HeadInputs:
    """The share of each bin of the history that is filled with speech, newest bin first.

    `talk` is [bins, 2], for the wearer and for anyone else. `each` is [bins, people], for each other person, and
    `heard` [people] says which of them have spoken yet. The rest lie in the future, and a head must ignore them.
    """
    lags = np.arange(steps_in(view.settings.history))

    # Sound often starts within a turn. Silence before it would look like a new onset, so its first bin is repeated.
    earliest = 0 if view.settings.row.hears_voices else -1

    def recent(shares: np.ndarray) -> ByRow:
        return lambda rows: lookup(shares, (rows[:, None] - lags).clip(earliest), 0)

    extras = {"talk": recent(talk_shares(view.recording, view.settings))}
    if per_person:
        filled = filled_bins(view.recording.timeline, per_person=True)
        extras["each"] = recent(as_shares(filled))
        extras["heard"] = np.logical_or.accumulate(filled > 0).__getitem__
    return HeadInputs({}, extras)

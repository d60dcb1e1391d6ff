"""The share of each 200-ms bin in which each side spoke, and each person. Row r's cutoff is the end of bin r."""

import zlib
from collections.abc import Sequence
from functools import cache

import numpy as np

from egocache import Speech
from heads.batches.detector_errors import as_detected
from heads.batches.joining import JoinedRecording
from heads.batches.vectors import Vectors
from heads.batches.voices import heard_shares
from heads.fusions import MAX_OTHERS, TIMING_WIDTHS
from heads.labels.targets import BIN_MICROSECONDS, HORIZONS, spoken
from heads.labels.timelines import Timeline
from heads.settings import Settings


def filled_bins(timeline: Timeline, per_person: bool) -> np.ndarray:
    """The microseconds of speech, as [bins, tracks]: of the wearer and anyone else, or of each other person."""
    wearers = [said for said in timeline.speech if said.person == timeline.wearer]
    others = [said for said in timeline.speech if said.person != timeline.wearer]
    tracks = _by_person(others) if per_person else [wearers, others]
    return np.column_stack([spoken(speech, timeline.cutoffs) for speech in tracks])


def as_shares(filled: np.ndarray) -> np.ndarray:
    return (filled / BIN_MICROSECONDS).astype("f2")


def talk_shares(recording: JoinedRecording, settings: Settings) -> np.ndarray:
    """What a head is told of the wearer's speech and of anyone else's, as [bins, 2]."""
    if settings.row.hears_voices and "audio" in recording.sources:  # a cache of `--also` may have only labels
        is_swapped = recording.wearer is not None and recording.wearer != recording.main.wearer
        return heard_shares(recording.sources["audio"], is_swapped)
    shares = as_shares(filled_bins(recording.timeline, per_person=False))
    if settings.detector_errors and recording.main.split != "test":
        return as_detected(shares.astype("f4"), seed=zlib.crc32(recording.id.encode())).astype("f2")
    return shares


def timing_vectors(recording: JoinedRecording, name: str, settings: Settings | None = None) -> Vectors:
    """One of `TIMING_WIDTHS`, in which each row sees the bin that ends at its cutoff.

    With `settings`, it is what that head is told. Without them, it is the truth.
    """
    width = TIMING_WIDTHS[name]
    per_person = name.endswith("_per_person")

    @cache
    def shares() -> np.ndarray:
        if settings and not per_person:
            return talk_shares(recording, settings)
        return as_shares(filled_bins(recording.timeline, per_person))

    def at(rows: np.ndarray) -> np.ndarray:
        return np.where(rows < recording.cutoffs, rows.clip(-1), -1)

    def read(start: int, stop: int) -> np.ndarray:
        # There are always as many tracks, or their number would tell of people who speak later.
        part = shares()[start:stop]
        return np.pad(part, [(0, 0), (0, width - part.shape[1])])

    return Vectors(at, read, (width,))


def future_vectors(recording: JoinedRecording) -> dict[str, Vectors]:
    """The same for the bins of each row's targets. Only a loss may get these."""

    def coming(rows: np.ndarray) -> np.ndarray:
        return rows[:, None] + np.arange(1, HORIZONS + 1)

    return {
        "future": timing_vectors(recording, "timing").seen_from(coming),
        "future_per_person": timing_vectors(recording, "timing_per_person").seen_from(coming),
    }


def _by_person(speech: Sequence[Speech]) -> list[list[Speech]]:
    """One track for each person, in the order in which they first speak. There is always at least one."""
    inside = [said for said in speech if said.end_us > 0]
    in_order = sorted(inside, key=lambda said: (said.start_us, said.person))
    people = dict.fromkeys(said.person for said in in_order)
    track_of = {person: min(number, MAX_OTHERS - 1) for number, person in enumerate(people)}
    count = 1 + max(track_of.values(), default=0)
    return [[said for said in in_order if track_of[said.person] == track] for track in range(count)]

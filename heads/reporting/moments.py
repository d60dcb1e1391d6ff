"""Which moments a report draws as timelines. A fixed rule chooses them, so that nobody picks flattering ones."""

from dataclasses import dataclass

import numpy as np

from heads.labels.events import Span
from heads.labels.truth import Truth
from heads.reporting.thresholded import ThresholdedScores
from heads.scores.entries import entries

NO_THRESHOLD = "There is no threshold: too few onsets are held out or scored, or the recall is unreachable."
NO_GAIN = "There is no exchange in which B has fewer false entries than A."
TITLES = ("Largest gain", "Median gain", "A failure", "A kept onset")


@dataclass(frozen=True)
class Moment:
    recording: int
    span: Span  # an exchange, or the second before an onset
    outcome: str


def choose_moments(truth: Truth, a: ThresholdedScores, b: ThresholdedScores) -> dict[str, Moment | str]:
    """Map each title to a moment, or to the reason for having none. It uses first seeds, and the earliest of a tie."""
    if not (a.margins and b.margins):
        return dict.fromkeys(TITLES, NO_THRESHOLD)
    gains, failed_exchanges = _ranked_exchanges(truth, a.margins[0], b.margins[0])
    kept, missed = _ranked_onsets(truth, a.margins[0], b.margins[0])
    failures = failed_exchanges or missed
    chosen: list[Moment | str] = [
        gains[0] if gains else NO_GAIN,
        gains[len(gains) // 2] if gains else NO_GAIN,
        failures[0] if failures else "B has no false entry and misses no onset.",
        kept[len(kept) // 2] if kept else "B hits no onset.",
    ]
    return dict(zip(TITLES, chosen, strict=True))


def _ranked_exchanges(truth: Truth, margins_a: np.ndarray, margins_b: np.ndarray) -> tuple[list[Moment], list[Moment]]:
    """The exchanges where B gains on A, best first, and those where B enters, worst first."""
    moments = []
    counts = []
    for number, events in enumerate(truth.events):
        for span in events.exchanges:
            rows = truth.first_rows[number] + np.array(span.rows)
            count_a = len(entries(rows, margins_a, 0))
            count_b = len(entries(rows, margins_b, 0))
            counts.append((count_a, count_b))
            moments.append(Moment(number, span, f"False entries: {count_a} by A, {count_b} by B."))
    by_a, by_b = np.array(counts, int).reshape(-1, 2).T
    gain = by_a - by_b
    gains = [moments[index] for index in np.argsort(-gain, kind="stable") if gain[index] > 0]
    failures = [moments[index] for index in np.lexsort((-by_b, gain)) if by_b[index]]
    return gains, failures


def _ranked_onsets(truth: Truth, margins_a: np.ndarray, margins_b: np.ndarray) -> tuple[list[Moment], list[Moment]]:
    """The onsets that B keeps, and those that it misses. Both begin with the one where its score peaks lowest."""
    peak_b = margins_b[truth.onsets.rows].max(1)
    hit_a = margins_a[truth.onsets.rows].max(1) >= 0
    hit_b = peak_b >= 0
    onsets = [(number, onset) for number, events in enumerate(truth.events) for onset in events.onsets]
    moments = []
    for index, (number, onset) in enumerate(onsets):
        by_a = "hit" if hit_a[index] else "missed"
        by_b = "hit" if hit_b[index] else "missed"
        outcome = f"The onset at {onset.time / 1000:.2f} s: {by_a} by A, {by_b} by B."
        moments.append(Moment(number, onset.window, outcome))

    is_kept = hit_a & hit_b
    if not is_kept.any():
        is_kept = hit_b
    by_peak = np.argsort(peak_b, kind="stable")
    kept = [moments[index] for index in by_peak if is_kept[index]]
    missed = [moments[index] for index in by_peak if not hit_b[index]]
    return kept, missed

"""Which moments a report draws as timelines. A fixed rule chooses them, so that nobody picks flattering ones."""

from dataclasses import dataclass

import numpy as np

from heads.labels.events import Span
from heads.labels.truth import Truth
from heads.reporting.thresholded import ThresholdedScores
from heads.scores.entries import entries

NO_THRESHOLD = "There is no threshold: too few onsets are held out, or the recall is unreachable."


@dataclass(frozen=True)
class Moment:
    recording: int
    span: Span  # an exchange, or the second before an onset
    outcome: str


def choose_moments(truth: Truth, a: ThresholdedScores, b: ThresholdedScores) -> dict[str, Moment | str]:
    """Map each title to a moment, or to the reason for having none. It uses first seeds, and the earliest of a tie."""
    titles = "Largest gain", "Median gain", "A failure", "A kept onset"
    if not (a.margins and b.margins):
        return dict.fromkeys(titles, NO_THRESHOLD)
    seeds = a.margins[0], b.margins[0]
    exchanges, counts = [], []
    for number, events in enumerate(truth.events):
        for span in events.exchanges:
            rows = truth.first_rows[number] + np.array(span.rows)
            counts.append([len(entries(rows, margins, 0)) for margins in seeds])
            exchanges.append(Moment(number, span, "False entries: {} by A, {} by B.".format(*counts[-1])))
    by_a, by_b = np.array(counts, int).reshape(-1, 2).T
    by_gain = np.argsort(by_b - by_a, kind="stable")
    gains = by_gain[(by_a > by_b)[by_gain]]
    failures = [index for index in np.lexsort((-by_b, by_a - by_b)) if by_b[index]]

    peaks = [margins[truth.onsets.rows].max(1) for margins in seeds]
    hit_a, hit_b = (peak >= 0 for peak in peaks)
    onsets = [(number, onset) for number, events in enumerate(truth.events) for onset in events.onsets]
    by_peak = np.argsort(peaks[1], kind="stable")
    kept = by_peak[(hit_a & hit_b if (hit_a & hit_b).any() else hit_b)[by_peak]]

    def onset(index: int) -> Moment:
        (number, found), (first, second) = onsets[index], ("hit" if hit[index] else "missed" for hit in (hit_a, hit_b))
        return Moment(number, found.window, f"The onset at {found.time / 1000:.2f} s: {first} by A, {second} by B.")

    no_gain = "There is no exchange in which B has fewer false entries than A."
    failure = exchanges[failures[0]] if failures else None if hit_b.all() else onset(by_peak[0])
    chosen = (
        exchanges[gains[0]] if gains.size else no_gain,
        exchanges[gains[len(gains) // 2]] if gains.size else no_gain,
        failure or "B has no false entry and misses no onset.",
        onset(kept[len(kept) // 2]) if kept.size else "B hits no onset.",
    )
    return dict(zip(titles, chosen, strict=True))

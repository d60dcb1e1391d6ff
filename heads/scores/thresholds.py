"""Thresholds on the wearer's score q for the next 0.2 s, and their hits and false entries, in each resample."""

from collections.abc import Mapping

import numpy as np

from heads.labels.events import PROTOCOL, STEP_MS
from heads.labels.targets import ROWS_PER_MINUTE
from heads.labels.truth import HitWindows, Truth
from heads.scores.bootstrap import Resamples, ratio

# "entry_70" and so on, and "yield". NaN where there is no event to choose by, or a recall is unreachable.
Thresholds = Mapping[str, np.ndarray | float]
Measures = dict[str, np.ndarray]  # each has one value for each resample


def choose_thresholds(truth: Truth, q: np.ndarray, resamples: Resamples) -> dict[str, np.ndarray]:
    return {
        **{f"entry_{recall}": entry_threshold(truth, q, recall, resamples) for recall in PROTOCOL.recalls},
        "yield": _with_few_below(q[truth.hold_rows], truth.hold_rows, PROTOCOL.false_yields, resamples),
    }


def entry_threshold(truth: Truth, q: np.ndarray, recall: int, resamples: Resamples) -> np.ndarray:
    """The highest threshold that reaches this recall of onsets, so that few enough of them peak below it."""
    highest = _with_few_below(q[truth.onsets.rows].max(1), truth.onsets.last, 100 - recall, resamples)
    return np.where(highest > q[truth.scored].min(initial=np.inf), highest, np.nan)


def _with_few_below(values: np.ndarray, rows: np.ndarray, percent: int, resamples: Resamples) -> np.ndarray:
    """The highest threshold with at most `percent` of the values below it."""
    order = values.argsort()
    clusters, thresholds = resamples.cluster[rows[order]], np.full(len(resamples), np.nan)
    for number, counts in enumerate(resamples.counts):
        reached = counts[clusters].cumsum()
        if reached.size and reached[-1]:
            thresholds[number] = values[order[reached.searchsorted(reached[-1] * percent // 100, "right")]]
    return thresholds


def entries(rows: np.ndarray, q: np.ndarray, threshold: float) -> np.ndarray:
    """The rows that reach the threshold. After each, those of the next second are not counted."""
    above = rows[q[rows] >= threshold]
    following = above.searchsorted(above + PROTOCOL.refractory // STEP_MS).tolist()
    counted, at = [], 0
    while at < len(following):
        counted.append(at)
        at = following[at]
    return above[counted]


def hits(windows: HitWindows, fires: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each event is hit, and the latency of those that are. `fires` has the shape of `windows.rows`."""
    hit = np.asarray(fires.any(1))
    return hit, windows.lags[hit, fires[hit].argmax(1)]


def at_entry_threshold(truth: Truth, q: np.ndarray, threshold: float, resamples: Resamples) -> Measures:
    recall, latency = _recall_and_latency(truth.onsets, q[truth.onsets.rows] >= threshold, resamples)
    count, in_silence = (resamples.total(entries(r, q, threshold)) for r in (truth.exchange_rows, truth.silence_rows))
    return {
        "false_entries": ratio(ROWS_PER_MINUTE * count, resamples.total(truth.exchange_rows)),
        "false_entry_count": count,
        "false_entries_in_silence": ratio(ROWS_PER_MINUTE * in_silence, resamples.total(truth.silence_rows)),
        "onset_recall": recall,
        "onset_latency": latency,
    }


def at_yield_threshold(truth: Truth, q: np.ndarray, threshold: float, resamples: Resamples) -> Measures:
    recall, latency = _recall_and_latency(truth.yields, q[truth.yields.rows] < threshold, resamples)
    early = resamples.total(truth.hold_rows, q[truth.hold_rows] < threshold)
    return {
        "yield_recall": recall,
        "yield_latency": latency,
        "false_yields": ratio(100 * early, resamples.total(truth.hold_rows)),
    }


def _recall_and_latency(windows: HitWindows, fires: np.ndarray, resamples: Resamples) -> tuple[np.ndarray, np.ndarray]:
    hit, latencies = hits(windows, fires)
    found = resamples.total(windows.last[hit])
    delay = resamples.total(windows.last[hit], latencies)
    return ratio(100 * found, resamples.total(windows.last)), ratio(delay, found)


def at_thresholds(truth: Truth, q: np.ndarray, thresholds: Thresholds, resamples: Resamples) -> Measures:
    """The measures at every threshold. One at "entry_80" has "_80" after its name."""
    measures: Measures = {}
    for key, given in thresholds.items():
        each = np.broadcast_to(given, len(resamples))
        operate = at_yield_threshold if key == "yield" else at_entry_threshold
        suffix = key.removeprefix("entry").removeprefix("yield")
        for threshold in np.unique(each):
            chosen = np.flatnonzero(each == threshold)  # none for NaN
            for name, values in operate(truth, q, threshold, resamples.only(chosen)).items():
                measures.setdefault(name + suffix, np.full(len(resamples), np.nan))[chosen] = values
    return measures

"""Thresholds on the wearer's score q for the next 0.2 s, and their hits and false entries, in each resample."""

import math
from collections.abc import Mapping

import numpy as np

from heads.labels.events import PROTOCOL
from heads.labels.targets import ROWS_PER_MINUTE
from heads.labels.truth import HitWindows, Truth
from heads.scores.bootstrap import Resamples, ratio
from heads.scores.entries import count_entries

# "entry_70" and so on, and "yield". NaN where there is no event to choose by, or a recall is unreachable.
Thresholds = Mapping[str, np.ndarray | float]
Measures = dict[str, np.ndarray]  # each has one value for each resample
RESAMPLES_AT_ONCE = 1024


def choose_thresholds(truth: Truth, q: np.ndarray, resamples: Resamples) -> dict[str, np.ndarray]:
    return {
        **{f"entry_{recall}": entry_threshold(truth, q, recall, resamples) for recall in PROTOCOL.recalls},
        "yield": _with_few_below(q[truth.hold_rows], truth.hold_rows, PROTOCOL.false_yields, resamples),
    }


def entry_threshold(truth: Truth, q: np.ndarray, recall: int, resamples: Resamples) -> np.ndarray:
    """The highest threshold that reaches this recall of onsets, so that few enough of them peak below it."""
    highest = _with_few_below(q[truth.onsets.rows].max(1), truth.onsets.last, 100 - recall, resamples)
    lowest = np.full(resamples.counts.shape[1], np.inf)  # of each cluster
    np.minimum.at(lowest, resamples.cluster[truth.scored], q[truth.scored])
    return np.where(highest > np.where(resamples.counts > 0, lowest, np.inf).min(1), highest, np.nan)


def _with_few_below(values: np.ndarray, rows: np.ndarray, percent: int, resamples: Resamples) -> np.ndarray:
    """The highest threshold with at most `percent` of the values below it."""
    if not values.size:
        return np.full(len(resamples), np.nan)
    # Each resample finds its block of the sorted values, and then its place there, so none goes through them all.
    order, size, results = values.argsort(), math.isqrt(len(values)), []
    cluster = resamples.cluster[rows[order]]
    by_block = resamples.by_cluster(np.arange(len(order)) // size + 1, cluster, len(order) // size + 2).cumsum(0)
    for counts in resamples.in_parts(RESAMPLES_AT_ONCE):
        before = np.einsum("rc,bc->rb", counts, by_block)
        allowed = before[:, -1:] * percent // 100
        block = (before <= allowed).sum(1, keepdims=True) - 1
        places = (block * size + np.arange(size)).clip(max=len(order) - 1)
        reached = np.take_along_axis(before, block, 1) + np.take_along_axis(counts, cluster[places], 1).cumsum(1)
        place = np.where(reached > allowed, places, len(order) - 1).min(1)
        results.append(np.where(before[:, -1] > 0, values[order[place]], np.nan))
    return np.concatenate(results)


class _Tally:
    """Totals in each resample at that resample's own threshold. They are NaN where it has none."""

    def __init__(self, thresholds: np.ndarray | float, resamples: Resamples) -> None:
        each = np.broadcast_to(thresholds, len(resamples))
        self._resamples, self._levels = resamples, np.unique(each[~np.isnan(each)])
        self._level = self._levels.searchsorted(each)  # NaN comes after them all

    def entries(self, rows: np.ndarray, q: np.ndarray) -> np.ndarray:
        return self._total(count_entries(rows, q, self._levels, self._resamples))

    def reaching(self, values: np.ndarray, rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """The number of values that reach the threshold, or the sum of their weights."""
        rank, cluster = self._levels.searchsorted(values, "right"), self._resamples.cluster[rows]
        by_rank = self._resamples.by_cluster(rank, cluster, len(self._levels) + 1, weights)
        return self._total(by_rank[:0:-1].cumsum(0)[::-1])

    def recall_and_latency(self, windows: HitWindows, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # An event's first hit adds its lag, as the sum of the steps from there on. Whole ms keep that exact.
        best = np.maximum.accumulate(q[windows.rows], 1)
        steps = -np.diff((1000 * windows.lags).round(), append=0)
        found = self.reaching(best[:, -1], windows.last)
        delay = self.reaching(best.ravel(), windows.last.repeat(best.shape[1]), steps.ravel())
        return ratio(100 * found, self._resamples.total(windows.last)), ratio(delay, 1000 * found)

    def _total(self, by_level: np.ndarray) -> np.ndarray:
        undefined = np.full(by_level.shape[1], np.nan)
        return (np.vstack([by_level, undefined])[self._level] * self._resamples.counts).sum(1)


def at_entry_threshold(truth: Truth, q: np.ndarray, threshold: np.ndarray | float, resamples: Resamples) -> Measures:
    tally = _Tally(threshold, resamples)
    recall, latency = tally.recall_and_latency(truth.onsets, q)
    count, in_silence = (tally.entries(rows, q) for rows in (truth.exchange_rows, truth.silence_rows))
    return {
        "false_entries": ratio(ROWS_PER_MINUTE * count, resamples.total(truth.exchange_rows)),
        "false_entry_count": count,
        "false_entries_in_silence": ratio(ROWS_PER_MINUTE * in_silence, resamples.total(truth.silence_rows)),
        "onset_recall": recall,
        "onset_latency": latency,
    }


def at_yield_threshold(truth: Truth, q: np.ndarray, threshold: np.ndarray | float, resamples: Resamples) -> Measures:
    # To be under the threshold is for minus q to reach the next number above minus the threshold.
    tally = _Tally(np.nextafter(-np.asarray(threshold, float), np.inf), resamples)
    recall, latency = tally.recall_and_latency(truth.yields, -q)
    early = tally.reaching(-q[truth.hold_rows], truth.hold_rows)
    return {
        "yield_recall": recall,
        "yield_latency": latency,
        "false_yields": ratio(100 * early, resamples.total(truth.hold_rows)),
    }


def at_thresholds(truth: Truth, q: np.ndarray, thresholds: Thresholds, resamples: Resamples) -> Measures:
    """The measures at every threshold. One at "entry_80" has "_80" after its name."""
    measures: Measures = {}
    for key, given in thresholds.items():
        operate = at_yield_threshold if key == "yield" else at_entry_threshold
        suffix = key.removeprefix("entry").removeprefix("yield")
        measures |= {name + suffix: values for name, values in operate(truth, q, given, resamples).items()}
    return measures

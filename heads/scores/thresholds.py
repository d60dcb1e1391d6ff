"""Thresholds on the wearer's score q for the next 0.2 s, and their hits and false entries, in each resample."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from heads.labels.events import PROTOCOL
from heads.labels.targets import ROWS_PER_MINUTE
from heads.labels.truth import HitWindows, Truth
from heads.scores.bootstrap import Resamples, ratio
from heads.scores.entries import count_entries

# "entry_70" and so on, and "yield". NaN where there is no event to choose by, or a recall is unreachable.
Thresholds = Mapping[str, np.ndarray | float]
YIELD_KEY = "yield"
RESAMPLES_AT_ONCE = 1024


class AtEntry(NamedTuple):
    """What an agent does if it starts to speak when q reaches a threshold. Each field is [resamples]."""

    false_entries: np.ndarray  # a minute of exchange
    false_entry_count: np.ndarray
    false_entries_in_silence: np.ndarray  # a minute of the wearer's silence
    onset_recall: np.ndarray
    onset_latency: np.ndarray


class AtYield(NamedTuple):
    """What an agent does if it stops speaking when q falls below a threshold. Each field is [resamples]."""

    yield_recall: np.ndarray
    yield_latency: np.ndarray
    false_yields: np.ndarray


def entry_key(recall: int) -> str:
    """What run.json calls the threshold that aims at this recall of onsets."""
    return f"entry_{recall}"


def choose_thresholds(truth: Truth, q: np.ndarray, resamples: Resamples) -> dict[str, np.ndarray]:
    thresholds = {entry_key(recall): entry_threshold(truth, q, recall, resamples) for recall in PROTOCOL.recalls}
    holding = truth.hold_rows
    thresholds[YIELD_KEY] = _with_few_below(q[holding], holding, PROTOCOL.false_yields, resamples)
    return thresholds


def entry_threshold(truth: Truth, q: np.ndarray, recall: int, resamples: Resamples) -> np.ndarray:
    """The highest threshold that reaches this recall of onsets, so that few enough of them peak below it."""
    if np.isnan(q).any():
        return np.full(len(resamples), np.nan)
    peaks = q[truth.onsets.rows].max(1)
    highest = _with_few_below(peaks, truth.onsets.last, 100 - recall, resamples)
    lowest_in_cluster = np.full(resamples.clusters, np.inf)
    np.minimum.at(lowest_in_cluster, resamples.cluster[truth.has_next_bin], q[truth.has_next_bin])
    lowest_drawn = np.where(resamples.counts > 0, lowest_in_cluster, np.inf).min(1)
    # A threshold that every cutoff reaches decides nothing, so that recall counts as unreachable.
    return np.where(highest > lowest_drawn, highest, np.nan)


def _with_few_below(values: np.ndarray, rows: np.ndarray, percent: int, resamples: Resamples) -> np.ndarray:
    """The highest threshold with at most `percent` of the values below it."""
    if not values.size:
        return np.full(len(resamples), np.nan)
    # Each resample finds its block of the sorted values, and then its place there, so none goes through them all.
    order = values.argsort()
    last = len(order) - 1
    block_size = math.isqrt(len(values))
    cluster = resamples.cluster[rows[order]]
    next_block = np.arange(len(order)) // block_size + 1
    before_block = resamples.by_cluster(next_block, cluster, len(order) // block_size + 2).cumsum(0)
    results = []
    for counts in resamples.in_parts(RESAMPLES_AT_ONCE):
        before = np.einsum("rc,bc->rb", counts, before_block)  # [resamples, blocks]
        allowed = before[:, -1:] * percent // 100
        block = (before <= allowed).sum(1, keepdims=True) - 1
        places = (block * block_size + np.arange(block_size)).clip(max=last)
        within_block = np.take_along_axis(counts, cluster[places], 1).cumsum(1)
        reached = np.take_along_axis(before, block, 1) + within_block
        place = np.where(reached > allowed, places, last).min(1)
        results.append(np.where(before[:, -1] > 0, values[order[place]], np.nan))
    return np.concatenate(results)


class _Tally:
    """Totals in each resample at that resample's own threshold. They are NaN where it has none."""

    def __init__(self, thresholds: np.ndarray | float, resamples: Resamples) -> None:
        by_resample = np.broadcast_to(thresholds, len(resamples))
        self._resamples = resamples
        self._levels = np.unique(by_resample[~np.isnan(by_resample)])
        self._level = self._levels.searchsorted(by_resample)  # NaN comes after them all

    def entries(self, rows: np.ndarray, q: np.ndarray) -> np.ndarray:
        return self._total(count_entries(rows, q, self._levels, self._resamples))

    def reaching(self, values: np.ndarray, rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """The number of values that reach the threshold, or the sum of their weights."""
        rank = self._levels.searchsorted(values, "right")
        cluster = self._resamples.cluster[rows]
        by_rank = self._resamples.by_cluster(rank, cluster, len(self._levels) + 1, weights)
        above_each_level = by_rank[:0:-1].cumsum(0)[::-1]
        return self._total(above_each_level)

    def recall_and_latency(self, windows: HitWindows, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # An event's first hit adds its lag, as the sum of the steps from there on. Whole ms keep that exact.
        best = np.maximum.accumulate(q[windows.rows], 1)
        steps = -np.diff((1000 * windows.lags).round(), append=0)
        found = self.reaching(best[:, -1], windows.last)
        delay = self.reaching(best.ravel(), windows.last.repeat(best.shape[1]), steps.ravel())
        recall = ratio(100 * found, self._resamples.total(windows.last))
        latency = ratio(delay, 1000 * found)
        return recall, latency

    def _total(self, by_level: np.ndarray) -> np.ndarray:
        undefined = np.full(by_level.shape[1], np.nan)
        by_resample = np.vstack([by_level, undefined])[self._level]  # [resamples, clusters]
        return (by_resample * self._resamples.counts).sum(1)


def at_entry_threshold(truth: Truth, q: np.ndarray, threshold: np.ndarray | float, resamples: Resamples) -> AtEntry:
    tally = _Tally(threshold, resamples)
    recall, latency = tally.recall_and_latency(truth.onsets, q)
    in_exchanges = tally.entries(truth.exchange_rows, q)
    in_silence = tally.entries(truth.silence_rows, q)
    return AtEntry(
        false_entries=ratio(ROWS_PER_MINUTE * in_exchanges, resamples.total(truth.exchange_rows)),
        false_entry_count=in_exchanges,
        false_entries_in_silence=ratio(ROWS_PER_MINUTE * in_silence, resamples.total(truth.silence_rows)),
        onset_recall=recall,
        onset_latency=latency,
    )


def at_yield_threshold(truth: Truth, q: np.ndarray, threshold: np.ndarray | float, resamples: Resamples) -> AtYield:
    # To be under the threshold is for minus q to reach the next number above minus the threshold.
    tally = _Tally(np.nextafter(-np.asarray(threshold, float), np.inf), resamples)
    recall, latency = tally.recall_and_latency(truth.yields, -q)
    early = tally.reaching(-q[truth.hold_rows], truth.hold_rows)
    return AtYield(recall, latency, ratio(100 * early, resamples.total(truth.hold_rows)))

"""Average precision (AP), in any number of resamples at once. It equals scikit-learn's with sample weights."""

import numpy as np
from scipy.sparse import csr_array

from egocache.constants import STEPS_PER_SECOND
from heads.labels.targets import BIN_MICROSECONDS, CLASSES, HORIZONS, WEARER
from heads.labels.truth import Truth
from heads.scores.bootstrap import Resamples, ratio
from heads.scores.threads import in_threads
from heads.scores.thresholds import Measures

FEW_CLUSTERS = 128  # up to this many, dense products are quicker than sparse ones
CELLS_AT_ONCE = 2**19  # levels times resamples, or levels times clusters
CELLS_IN_CACHE = 2**17
SMALL_PRODUCT = 2**18  # OpenBLAS gives a product of more multiplications to its own threads, which would fight ours
TILE_WIDTH = 128  # the most resamples in one such product
RESAMPLES_AT_ONCE = 1024


def average_precision(scores: np.ndarray, positive: np.ndarray, rows: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The AP of these rows in each resample, in percent. A bootstrap counts in float32, which is exact to 2^24 rows."""
    scores, positive = -scores[rows], positive[rows]
    levels, gained = np.unique(scores[positive], return_counts=True)  # precision counts only at positives' scores
    if not levels.size:
        return np.full(len(resamples), np.nan)
    if resamples.counts.shape[1] == 1:
        precision = gained.cumsum() / np.sort(scores).searchsorted(levels, "right")
        return np.full(len(resamples), 100 * (gained * precision).sum() / gained.sum())
    order = scores.argsort()
    sizes = np.diff(scores[order].searchsorted(levels, "right"), prepend=0)
    level = np.arange(len(levels)).repeat(sizes)  # the highest threshold that admits each row
    order = order[: len(level)]
    ranked = level, positive[order], resamples.cluster[rows[order]]
    add_up = _dense_sums if resamples.counts.shape[1] <= FEW_CLUSTERS else _sparse_sums
    return ratio(100 * add_up(*ranked, resamples), resamples.total(rows[positive]))


def _dense_sums(level: np.ndarray, positive: np.ndarray, cluster: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The sum of the precision at every positive, in each resample, from the running counts of each cluster."""
    clusters, levels = resamples.counts.shape[1], level[-1] + 1
    sums, weights = np.zeros(len(resamples)), resamples.counts.astype(np.float32)
    before = np.zeros((2, clusters), np.float32)
    for first in range(0, levels, step := max(1, CELLS_AT_ONCE // clusters)):
        part, size = slice(*level.searchsorted([first, first + step])), min(step, levels - first)
        own, kinds, hit = level[part] - first, cluster[part], positive[part]
        running = np.zeros((size, 2, clusters), np.float32)  # the positives, then all rows
        cells = 2 * clusters * own + kinds
        np.add.at(running.reshape(-1), np.concatenate([cells[hit], cells + clusters]), np.float32(1))
        running[0] += before
        before = running.cumsum(0, out=running)[-1]
        places, gained = np.unique(kinds[hit] * size + own[hit], return_counts=True)
        at_positives = running.take(places % size, 0)
        at_positives[:, 0] *= gained[:, None].astype(np.float32)
        for each, counts in enumerate(np.split(at_positives, places.searchsorted(size * np.arange(1, clusters)))):
            drawn = np.flatnonzero(weights[:, each])  # a third of the resamples lack this cluster, and are skipped
            for start in range(0, len(drawn) if len(counts) else 0, RESAMPLES_AT_ONCE):
                some = drawn[start : start + RESAMPLES_AT_ONCE]
                sums[some] += weights[some, each] * _sum_of_ratios(counts, weights[some])
    return sums


def _sum_of_ratios(counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row w of `weights`, the sum of (counts[:, 0] @ w) / (counts[:, 1] @ w). Most of the time goes here."""
    columns = _tiles(weights, TILE_WIDTH, 1).swapaxes(1, 2)
    height = max(1, SMALL_PRODUCT // columns[0].size)
    above, below = (_tiles(counts[:, side], height, side)[:, None] for side in (0, 1))  # padding adds 0 / 1
    ones, total = np.ones(above.shape[2], np.float32), np.zeros(columns[:, 0].shape)
    for start in range(0, len(above), step := max(1, CELLS_IN_CACHE // (len(ones) * total.size))):
        ratios = above[start : start + step] @ columns
        ratios /= below[start : start + step] @ columns
        total += (ones @ ratios).sum(0)
    return total.ravel()[: len(weights)]


def _tiles(rows: np.ndarray, most: int, padding: int) -> np.ndarray:
    """Split the rows into equal tiles of at most this many, as [tiles, rows, columns]."""
    count = -(-len(rows) // most)
    padded = np.empty((len(rows) + -len(rows) % count, rows.shape[1]), rows.dtype)
    padded[: len(rows)], padded[len(rows) :] = rows, padding
    return padded.reshape(count, -1, rows.shape[1])


def _sparse_sums(level: np.ndarray, positive: np.ndarray, cluster: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The same as `_dense_sums`, in a time that doesn't grow with the number of clusters."""
    shape, ones = (level[-1] + 1, resamples.counts.shape[1]), np.ones(len(level), np.float32)
    positives = csr_array((ones[positive], (level[positive], cluster[positive])), shape)
    admitted = csr_array((ones, (level, cluster)), shape)
    sums, weights = np.zeros(len(resamples)), resamples.counts.T.astype(np.float32, order="C")
    before = np.zeros((2, len(resamples)), np.float32)
    for first in range(0, shape[0], step := max(1, CELLS_AT_ONCE // len(resamples))):
        gained = positives[first : first + step] @ weights
        running = np.stack([gained, admitted[first : first + step] @ weights], 1)  # [levels, 2, resamples]
        running[0] += before
        before = running.cumsum(0, out=running)[-1]
        sums += np.einsum("lr,lr->r", gained, running[:, 0] / running[:, 1].clip(1))
    return sums


def given_scores(probabilities: np.ndarray) -> np.ndarray:
    """Which scores there are, as [classes, horizons]. Those that another program left out are NaN."""
    return ~np.isnan(probabilities.sum(0)).T


def ap_table(probabilities: np.ndarray, targets: np.ndarray, resamples: Resamples) -> np.ndarray:
    """AP as [classes, horizons, resamples], from two [rows, horizons, classes]. It is NaN where there is none."""
    table = np.full((len(CLASSES), HORIZONS, len(resamples)), np.nan)
    counted = np.logical_or.reduce(list(targets.T))  # `any` is slow along so short an axis

    def measure(kind: int, horizon: int) -> None:
        pairs = probabilities[:, horizon, kind], targets[:, horizon, kind]
        table[kind, horizon] = average_precision(*pairs, np.flatnonzero(counted[horizon]), resamples)

    in_threads(measure, *np.nonzero(given_scores(probabilities)))
    return table


def dense_measures(probabilities: np.ndarray, targets: np.ndarray, resamples: Resamples) -> Measures:
    """The measures over all cutoffs, as opposed to those at events. A class that is never active is left out."""
    table = ap_table(probabilities, targets, resamples)
    unknown = np.where(given_scores(probabilities), 0, np.nan)[..., None]  # a mean that needs one of these is unknown
    by_horizon, by_class = _mean(table) + unknown.sum(0), _mean(table.swapaxes(0, 1)) + unknown.sum(1)
    return {
        "mean_map": _mean(by_horizon) + unknown.sum(),
        **{f"map_{(horizon + 1) / STEPS_PER_SECOND}": values for horizon, values in enumerate(by_horizon)},
        "wearer_ap_0.2": table[WEARER, 0],
        **{f"mean_{name}_ap": values for name, values in zip(CLASSES, by_class, strict=True)},
    }


def boundary_measures(truth: Truth, q: np.ndarray, resamples: Resamples) -> Measures:
    """The AP for the wearer starting to speak, and for stopping, at cutoffs where neither can be heard yet."""
    silent = np.flatnonzero(truth.scored & (truth.just_spoke == 0))
    speaking = np.flatnonzero(truth.scored & (truth.just_spoke == BIN_MICROSECONDS))
    return {
        "onset_ap": average_precision(q, truth.starts_next, silent, resamples),
        "offset_ap": average_precision(-q, truth.stops_next, speaking, resamples),
    }


def raw_boundary_measures(truth: Truth, q: np.ndarray, resamples: Resamples) -> Measures:
    """Our reading of the columns On and Off of Wang et al., for use beside their figures and nowhere else.

    They go by whether a bin counts as active, so they mostly reward hearing a start or stop that has already happened.
    """
    speaks = truth.targets[:, 0, WEARER]
    inactive = np.flatnonzero(truth.scored & ~truth.was_speaking)
    active = np.flatnonzero(truth.scored & truth.was_speaking)
    return {
        "raw_onset_ap": average_precision(q, speaks, inactive, resamples),
        "raw_offset_ap": average_precision(-q, ~speaks, active, resamples),
    }


def _mean(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, 0), (~np.isnan(values)).sum(0))

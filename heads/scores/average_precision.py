"""Average precision (AP), in any number of resamples at once. It equals scikit-learn's with sample weights."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from heads.labels.targets import BIN_MICROSECONDS, CLASSES, HORIZONS, WEARER
from heads.labels.truth import Truth
from heads.scores.bootstrap import Measures, Resamples, ratio
from heads.scores.threads import in_threads

FEW_CLUSTERS = 128  # up to this many, dense products are quicker than sparse ones
CELLS_AT_ONCE = 2**19  # levels times resamples, or levels times clusters
CELLS_IN_CACHE = 2**17
SMALL_PRODUCT = 2**18  # OpenBLAS gives a product of more multiplications to its own threads, which would fight ours
TILE_WIDTH = 128  # the most resamples in one such product
RESAMPLES_AT_ONCE = 1024


def average_precision(scores: np.ndarray, positive: np.ndarray, rows: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The AP of these rows in each resample, in percent. A bootstrap counts in float32, which is exact to 2^24 rows."""
    scores = -scores[rows]  # so that sorting puts the highest first
    positive = positive[rows]
    positives = np.flatnonzero(positive)  # quicker to index with than the mask
    of_positives = scores[positives]
    if not of_positives.size or np.isnan(of_positives).any():
        return np.full(len(resamples), np.nan)
    if resamples.clusters == 1:
        levels, gained = np.unique(of_positives, return_counts=True)  # precision counts only at positives' scores
        precision = gained.cumsum() / np.sort(scores).searchsorted(levels, "right")
        return np.full(len(resamples), 100 * (gained * precision).sum() / gained.sum())
    order = scores.argsort()
    level = _levels(scores[order], positive[order])
    order = order[: len(level)]
    add_up = _dense_sums if resamples.clusters <= FEW_CLUSTERS else _sparse_sums
    sums = add_up(level, positive[order], resamples.cluster[rows[order]], resamples)
    return ratio(100 * sums, resamples.total(rows[positives]))


def _levels(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """For sorted rows, the first threshold that admits each. There is one at each score that a positive has.

    The rows that no threshold admits are left off the end.
    """
    ends_a_tie = np.append(scores[1:] != scores[:-1], True)
    last_rows = np.flatnonzero(ends_a_tie)
    gained = np.diff(positive.cumsum()[last_rows], prepend=0)
    last_rows = last_rows[np.flatnonzero(gained > 0)]
    opens_a_level = np.zeros(last_rows[-1] + 1, np.int32)
    opens_a_level[last_rows[:-1] + 1] = 1
    return opens_a_level.cumsum(dtype=np.int32)


def _dense_sums(level: np.ndarray, positive: np.ndarray, cluster: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The sum of the precision at every positive, in each resample, from the running counts of each cluster."""
    clusters = resamples.clusters
    levels = int(level[-1]) + 1
    weights = resamples.counts.astype(np.float32)
    sums = np.zeros(len(resamples))
    before = np.zeros((2, clusters), np.float32)
    step = max(1, CELLS_AT_ONCE // clusters)
    for first in range(0, levels, step):
        size = min(step, levels - first)
        part = slice(*level.searchsorted([first, first + step]))
        part_level = level[part] - first
        part_cluster = cluster[part]
        hit = np.flatnonzero(positive[part])

        running = np.zeros((size, 2, clusters), np.float32)  # the positives, then all rows
        cells = 2 * clusters * part_level + part_cluster
        np.add.at(running.reshape(-1), np.concatenate([cells[hit], cells + clusters]), np.float32(1))
        running[0] += before
        in_pairs = running.reshape(size, -1).view(np.complex64)  # so each step adds two columns
        in_pairs.cumsum(0, out=in_pairs)
        before = running[-1]

        place_of_hit = part_cluster[hit].astype(np.int32) * size + part_level[hit]
        places, gained = np.unique(place_of_hit, return_counts=True)
        at_positives = running.take(places % size, 0)
        at_positives[:, 0] *= gained[:, None].astype(np.float32)
        by_cluster = np.split(at_positives, places.searchsorted(size * np.arange(1, clusters)))
        for number, counts in enumerate(by_cluster):
            if not len(counts):
                continue
            drawn = np.flatnonzero(weights[:, number])  # a third of the resamples lack this cluster
            for start in range(0, len(drawn), RESAMPLES_AT_ONCE):
                some = drawn[start : start + RESAMPLES_AT_ONCE]
                sums[some] += weights[some, number] * _sum_of_ratios(counts, weights[some])
    return sums


def _sum_of_ratios(counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row w of `weights`, the sum of (counts[:, 0] @ w) / (counts[:, 1] @ w). Most of the time goes here."""
    columns = _tiles(weights, TILE_WIDTH, padding=1).swapaxes(1, 2)
    height = max(1, SMALL_PRODUCT // columns[0].size)
    above = _tiles(counts[:, 0], height, padding=0)[:, None]
    below = _tiles(counts[:, 1], height, padding=1)[:, None]  # so the padding adds 0 / 1
    ones = np.ones(above.shape[2], np.float32)
    total = np.zeros(columns[:, 0].shape)
    step = max(1, CELLS_IN_CACHE // (len(ones) * total.size))
    for start in range(0, len(above), step):
        ratios = above[start : start + step] @ columns
        ratios /= below[start : start + step] @ columns
        total += (ones @ ratios).sum(0)
    return total.ravel()[: len(weights)]


def _tiles(rows: np.ndarray, most: int, padding: int) -> np.ndarray:
    """Split the rows into equal tiles of at most this many, as [tiles, rows, columns]."""
    tiles = math.ceil(len(rows) / most)
    height = math.ceil(len(rows) / tiles)
    padded = np.empty((tiles * height, rows.shape[1]), rows.dtype)
    padded[: len(rows)] = rows
    padded[len(rows) :] = padding
    return padded.reshape(tiles, height, rows.shape[1])


def _sparse_sums(level: np.ndarray, positive: np.ndarray, cluster: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The same as `_dense_sums`, in a time that doesn't grow with the number of clusters."""
    levels = int(level[-1]) + 1
    shape = (levels, resamples.clusters)
    ones = np.ones(len(level), np.float32)
    positives = csr_array((ones[positive], (level[positive], cluster[positive])), shape)
    admitted = csr_array((ones, (level, cluster)), shape)
    weights = resamples.counts.T.astype(np.float32, order="C")
    sums = np.zeros(len(resamples))
    before = np.zeros((2, len(resamples)), np.float32)
    step = max(1, CELLS_AT_ONCE // len(resamples))
    for first in range(0, levels, step):
        part = slice(first, first + step)
        gained = positives[part] @ weights
        running = np.stack([gained, admitted[part] @ weights], 1)  # [levels, 2, resamples]
        running[0] += before
        running.cumsum(0, out=running)
        before = running[-1]
        precision = running[:, 0] / running[:, 1].clip(1)
        sums += np.einsum("lr,lr->r", gained, precision)
    return sums


def given_scores(probabilities: np.ndarray) -> np.ndarray:
    """Which scores there are, as [classes, horizons]. Those that another program left out are NaN."""
    return ~np.isnan(probabilities.sum(0)).T


class DenseAp(NamedTuple):
    """AP over all cutoffs, as opposed to those at events. It is NaN where there is none."""

    table: np.ndarray  # [classes, horizons, resamples]
    by_horizon: np.ndarray  # [horizons, resamples]: mAP, the mean over the classes
    by_class: np.ndarray  # [classes, resamples]: the mean over the horizons
    mean: np.ndarray  # [resamples]: mean mAP


def dense_ap(probabilities: np.ndarray, targets: np.ndarray, resamples: Resamples) -> DenseAp:
    """From two arrays of [rows, horizons, classes]. The means leave out a class that is never active."""
    given = given_scores(probabilities)
    table = np.full((len(CLASSES), HORIZONS, len(resamples)), np.nan)
    counted = np.logical_or.reduce(list(targets.T))  # `any` is slow along so short an axis

    def fill(kind: int, horizon: int) -> None:
        scores = probabilities[:, horizon, kind]
        positive = targets[:, horizon, kind]
        table[kind, horizon] = average_precision(scores, positive, np.flatnonzero(counted[horizon]), resamples)

    in_threads(fill, *np.nonzero(given), most=resamples.useful_threads)
    unknown = np.where(given, 0, np.nan)[..., None]  # spoils each mean that needs a score which was left out
    by_horizon = _mean(table) + unknown.sum(0)
    by_class = _mean(table.swapaxes(0, 1)) + unknown.sum(1)
    return DenseAp(table, by_horizon, by_class, _mean(by_horizon) + unknown.sum())


def mean_map(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """The mean mAP of all the rows, or NaN."""
    return float(dense_ap(probabilities, targets, Resamples.plain(len(targets))).mean[0])


def onset_ap(truth: Truth, q: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The AP for the wearer starting to speak, at cutoffs where that can't be heard yet."""
    silent = np.flatnonzero(truth.has_next_bin & (truth.just_spoke == 0))
    return average_precision(q, truth.starts_next, silent, resamples)


def offset_ap(truth: Truth, q: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The AP for the wearer stopping, at cutoffs where that can't be heard yet."""
    speaking = np.flatnonzero(truth.has_next_bin & (truth.just_spoke == BIN_MICROSECONDS))
    return average_precision(-q, truth.stops_next, speaking, resamples)


def raw_boundary_measures(truth: Truth, q: np.ndarray, resamples: Resamples) -> Measures:
    """Our reading of the columns On and Off of Wang et al., for use beside their figures and nowhere else.

    They go by whether a bin counts as active, so they mostly reward hearing a start or stop that has already happened.
    """
    speaks = truth.targets[:, 0, WEARER]
    inactive = np.flatnonzero(truth.has_next_bin & ~truth.was_speaking)
    active = np.flatnonzero(truth.has_next_bin & truth.was_speaking)
    return {
        "raw_onset_ap": average_precision(q, speaks, inactive, resamples),
        "raw_offset_ap": average_precision(-q, ~speaks, active, resamples),
    }


def _mean(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, 0), (~np.isnan(values)).sum(0))

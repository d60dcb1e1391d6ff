"""Counts the times that an agent starts to speak, at one threshold or at many together."""

import numpy as np

from heads.labels.events import PROTOCOL, STEP_MS
from heads.scores.bootstrap import Resamples

REFRACTORY_ROWS = PROTOCOL.refractory // STEP_MS
FEW_THRESHOLDS = 4  # up to this many, it is quicker to take one at a time
CELLS_AT_ONCE = 2**16  # lanes times thresholds


def entries(rows: np.ndarray, q: np.ndarray, threshold: float) -> np.ndarray:
    """The rows that reach the threshold. After each, those of the next second are not counted."""
    above = rows[q[rows] >= threshold]
    following = above.searchsorted(above + REFRACTORY_ROWS).tolist()
    counted = []
    at = 0
    while at < len(following):
        counted.append(at)
        at = following[at]
    return above[counted]


def count_entries(rows: np.ndarray, q: np.ndarray, levels: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The number of `entries` in each cluster at each of these rising thresholds, as [thresholds, clusters].

    Whether a row counts depends on the rows before it, but never across a second in which none reaches the lowest
    threshold. So the rows are cut at such gaps into lanes, and all lanes and thresholds take each step together.
    """
    clusters = resamples.clusters
    if len(levels) <= FEW_THRESHOLDS:
        counts = [np.bincount(resamples.cluster[entries(rows, q, level)], minlength=clusters) for level in levels]
        return np.reshape(counts, (len(levels), clusters))
    rows = rows[q[rows] >= levels[0]].astype(np.int32)
    rank = levels.searchsorted(q[rows], "right")  # how many thresholds each row reaches
    reached = np.arange(len(levels)) < np.arange(len(levels) + 1)[:, None]  # by rank, then by threshold
    starts, lengths = _lanes(rows, len(levels))

    # A piece is the part of a lane that lies in one cluster.
    cluster = resamples.cluster[rows]
    opens_a_piece = np.diff(cluster, prepend=-1) != 0
    opens_a_piece[starts] = True
    piece = opens_a_piece.cumsum() - 1
    by_piece = np.zeros((opens_a_piece.sum(), len(levels)), np.int32)

    free_from = np.zeros((len(starts), len(levels)), np.int32)
    steps = np.arange(lengths.max(initial=0))
    lanes_at_each_step = (-lengths).searchsorted(-steps)
    for step, lanes in enumerate(lanes_at_each_step):
        at = starts[:lanes] + step
        free = free_from[:lanes]
        now = rows[at, None]
        enters = reached[rank[at]] & (free <= now)
        np.copyto(free, now + REFRACTORY_ROWS, where=enters)
        by_piece[piece[at]] += enters
    by_cluster = np.zeros((clusters, len(levels)), np.int32)
    np.add.at(by_cluster, cluster[opens_a_piece], by_piece)
    return by_cluster.T


def _lanes(rows: np.ndarray, thresholds: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each lane starts among the rows, and its length. The longest comes first."""
    gaps = np.flatnonzero(np.diff(rows, prepend=-REFRACTORY_ROWS) >= REFRACTORY_ROWS)
    rows_in_a_stretch = 1 + len(rows) * thresholds // CELLS_AT_ONCE
    _, first_in_each_stretch = np.unique(gaps // rows_in_a_stretch, return_index=True)
    starts = gaps[first_in_each_stretch]
    lengths = np.diff(starts, append=len(rows))
    longest_first = np.argsort(-lengths)
    return starts[longest_first], lengths[longest_first]

"""Whether the forecasts say who speaks after a mutual pause, as the area under the ROC curve (AUC)."""

import numpy as np
from scipy.sparse import csr_array

from heads.labels.truth import Truth
from heads.scores.bootstrap import Resamples, ratio

CELLS_AT_ONCE = 2**19  # levels times resamples


def pause_scores(truth: Truth, probabilities: np.ndarray) -> np.ndarray:
    """The wearer's share of the speech that is forecast at each pause.

    A horizon is weighted by the forecast that the silence lasts until then, since the question is who speaks first.
    Another program may give less, down to the wearer's score at one horizon, which is then the result.
    """
    background, wearer, others = probabilities[truth.pauses["row"]].astype(float).transpose(2, 0, 1)
    others = np.where(np.isnan(others), 1 - wearer, others)
    background = np.nan_to_num(background, nan=1)
    still_silent = np.insert(background[:, :-1], 0, 1, axis=1).cumprod(1)
    wearer_first = np.nansum(still_silent * wearer, 1)
    anyone_first = np.nansum(still_silent * (wearer + others), 1)
    undecided = np.full(len(wearer_first), 0.5)
    return np.divide(wearer_first, anyone_first, out=undecided, where=anyone_first != 0)


def pause_auc(scores: np.ndarray, pauses: np.ndarray, resamples: Resamples) -> np.ndarray:
    """How well one score for each of these pauses tells whether the wearer speaks next."""
    return auc(scores, pauses["wearer_next"], pauses["row"], resamples)


def auc(scores: np.ndarray, positive: np.ndarray, rows: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The AUC in each resample, in percent, with a tie counting half. It equals scikit-learn's with sample weights."""
    if not scores.size or np.isnan(scores).any():
        return np.full(len(resamples), np.nan)
    levels, level = np.unique(scores, return_inverse=True)
    cluster = resamples.cluster[rows]

    def by_level_and_cluster(chosen: np.ndarray) -> csr_array:
        places = level[chosen], cluster[chosen]
        return csr_array((np.ones(chosen.sum()), places), (len(levels), resamples.clusters))

    positive_table = by_level_and_cluster(positive)
    negative_table = by_level_and_cluster(~positive)
    results = []
    for counts in resamples.in_parts(CELLS_AT_ONCE // len(levels)):
        positives = positive_table @ counts.T
        negatives = negative_table @ counts.T
        wins = (positives * (negatives.cumsum(0) - negatives / 2)).sum(0)
        results.append(ratio(100 * wins, positives.sum(0) * negatives.sum(0)))
    return np.concatenate(results)

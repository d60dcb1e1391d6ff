"""Whether the forecasts say who speaks after a mutual pause, as the area under the ROC curve (AUC)."""

import numpy as np
from scipy.sparse import csr_array

from heads.labels.pauses import PAUSE_MEASURES
from heads.labels.truth import Truth
from heads.scores.bootstrap import Resamples, ratio
from heads.scores.thresholds import Measures

CELLS_AT_ONCE = 2**19  # levels times resamples


def pause_scores(truth: Truth, probabilities: np.ndarray) -> np.ndarray:
    """The wearer's share of the speech that is forecast at each pause. It is NaN if a score was left out.

    A horizon is weighted by the forecast that the silence lasts until then, since the question is who speaks first.
    """
    background, wearer, others = probabilities[truth.pauses["row"]].astype(float).transpose(2, 0, 1)
    still_silent = np.insert(background[:, :-1], 0, 1, axis=1).cumprod(1)
    own, anyone = (still_silent * wearer).sum(1), (still_silent * (wearer + others)).sum(1)
    return np.divide(own, anyone, out=np.full(len(own), 0.5), where=anyone != 0)


def pause_measures(truth: Truth, scores: np.ndarray, resamples: Resamples) -> Measures:
    """The AUC after the others' speech and after the wearer's, from one score for each pause."""
    pauses, after_wearer = truth.pauses, truth.pauses["after_wearer"]
    return {
        name: auc(scores[own], pauses["wearer_next"][own], pauses["row"][own], resamples)
        for name, own in zip(PAUSE_MEASURES, (~after_wearer, after_wearer), strict=True)
    }


def auc(scores: np.ndarray, positive: np.ndarray, rows: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The AUC in each resample, in percent, with a tie counting half. It equals scikit-learn's with sample weights."""
    if not scores.size or np.isnan(scores).any():
        return np.full(len(resamples), np.nan)
    levels, level = np.unique(scores, return_inverse=True)
    shape, cluster, results = (len(levels), resamples.counts.shape[1]), resamples.cluster[rows], []
    tables = [csr_array((np.ones(own.sum()), (level[own], cluster[own])), shape) for own in (positive, ~positive)]
    for counts in resamples.in_parts(CELLS_AT_ONCE // len(levels)):
        positives, negatives = (table @ counts.T for table in tables)
        wins = (positives * (negatives.cumsum(0) - negatives / 2)).sum(0)
        results.append(ratio(100 * wins, positives.sum(0) * negatives.sum(0)))
    return np.concatenate(results)

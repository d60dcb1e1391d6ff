"""Average precision (AP), in any number of resamples at once. It equals scikit-learn's with sample weights."""

import numpy as np
from scipy.sparse import csr_array

from egocache.constants import STEPS_PER_SECOND
from heads.labels.targets import CLASSES, HORIZONS, WEARER
from heads.labels.truth import Truth
from heads.scores.bootstrap import Resamples, ratio
from heads.scores.thresholds import Measures

CELLS_AT_ONCE = 2**19  # levels times resamples


def average_precision(
    scores: np.ndarray, positive: np.ndarray, rows: np.ndarray, resamples: Resamples, dtype: type = np.float32
) -> np.ndarray:
    """The AP of these rows in each resample, in percent. The default dtype makes a bootstrap fast."""
    scores, positive, cluster = -scores[rows], positive[rows], resamples.cluster[rows]
    levels = np.unique(scores[positive])  # precision counts only at the scores of positives
    level = levels.searchsorted(scores)  # the highest threshold that admits each row

    def by_level(chosen: np.ndarray) -> csr_array | np.ndarray:
        if resamples.counts.shape[1] == 1:  # a sparse matrix of one column would take most of the time to build
            return np.bincount(level[chosen], minlength=len(levels))[:, None].astype(np.float32)
        ones = np.ones(np.count_nonzero(chosen), np.float32)  # exact up to 2^24 rows
        return csr_array((ones, (level[chosen], cluster[chosen])), (len(levels), resamples.counts.shape[1]))

    if not levels.size:
        return np.full(len(resamples), np.nan)
    positives, admitted, results = by_level(positive), by_level(level < len(levels)), []
    for counts in np.array_split(resamples.counts, -(-len(resamples) // max(1, CELLS_AT_ONCE // len(levels)))):
        weights: np.ndarray = counts.T.astype(dtype, order="C")
        gained = positives @ weights
        found, ranked = gained.cumsum(0), (admitted @ weights).cumsum(0)
        results.append(ratio(100 * (gained * found / ranked.clip(1)).sum(0, dtype=float), found[-1]))
    return np.concatenate(results)


def given_scores(probabilities: np.ndarray) -> np.ndarray:
    """Which scores there are, as [classes, horizons]. Those that another program left out are NaN."""
    return ~np.isnan(probabilities.sum(0)).T


def ap_table(
    probabilities: np.ndarray, targets: np.ndarray, resamples: Resamples, dtype: type = np.float32
) -> np.ndarray:
    """AP as [classes, horizons, resamples], from two [rows, horizons, classes]. It is NaN where there is none."""
    table = np.full((len(CLASSES), HORIZONS, len(resamples)), np.nan)
    given = given_scores(probabilities)
    for horizon in range(HORIZONS):
        rows = np.flatnonzero(targets[:, horizon].any(1))
        for kind in np.flatnonzero(given[:, horizon]):
            pairs = probabilities[:, horizon, kind], targets[:, horizon, kind]
            table[kind, horizon] = average_precision(*pairs, rows, resamples, dtype)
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
    """The AP for the wearer starting to speak, among silent cutoffs, and for stopping, among speaking ones."""
    speaks = truth.targets[:, 0, WEARER]
    silent, speaking = (np.flatnonzero(truth.scored & (truth.was_speaking == was)) for was in (False, True))
    return {
        "onset_ap": average_precision(q, speaks, silent, resamples),
        "offset_ap": average_precision(-q, ~speaks, speaking, resamples),
    }


def _mean(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, 0), (~np.isnan(values)).sum(0))

"""Scores events at thresholds that the scored conversation had no part in choosing."""

from collections.abc import Mapping

import numpy as np

from heads.labels.truth import Truth
from heads.scores.bootstrap import Resamples
from heads.scores.thresholds import Measures, Thresholds, at_thresholds, choose_thresholds

MAX_FOLDS = 100  # with more conversations than this, some share their thresholds
# For "entry_70" and so on, and for "yield": the threshold that each conversation is judged at.
HeldOutThresholds = Mapping[str, np.ndarray]


def held_out_thresholds(truth: Truth, q: np.ndarray, frozen: Thresholds | None) -> HeldOutThresholds:
    """The `frozen` thresholds of dev, or else those that the other conversations choose."""
    count = len(truth.conversations)
    if frozen:
        return {key: np.full(count, value) for key, value in frozen.items()}
    folds = min(count, MAX_FOLDS)
    all_but_one = Resamples(truth.conversation % folds, 1 - np.eye(folds))
    return {key: by_fold[np.arange(count) % folds] for key, by_fold in choose_thresholds(truth, q, all_but_one).items()}


def margins(truth: Truth, q: np.ndarray, by_conversation: np.ndarray) -> np.ndarray:
    """How far each score is above its conversation's threshold."""
    return q - by_conversation[truth.conversation]


def at_held_out(truth: Truth, q: np.ndarray, thresholds: HeldOutThresholds, resamples: Resamples) -> Measures:
    """The measures at these thresholds. They are undefined if any conversation lacks its threshold."""
    measures: Measures = {}
    for key, by_conversation in thresholds.items():
        if np.isnan(by_conversation).any():
            measures |= at_thresholds(truth, q, {key: np.nan}, resamples)
        else:
            measures |= at_thresholds(truth, margins(truth, q, by_conversation), {key: 0}, resamples)
    return measures


def resampled(truth: Truth, q: np.ndarray, frozen: Thresholds | None, resamples: Resamples) -> Measures:
    """The measures at held-out thresholds in each resample, for an interval.

    Thresholds that come from the scored conversations would be others in another sample. So those measures get a second
    row, in which each resample chooses again. That row gives only a spread, and never a result.
    """
    measures = at_held_out(truth, q, held_out_thresholds(truth, q, frozen), resamples)
    if frozen:
        return measures
    chosen_again = at_thresholds(truth, q, choose_thresholds(truth, q, resamples), resamples)
    return {name: np.stack([values, chosen_again[name]]) for name, values in measures.items()}

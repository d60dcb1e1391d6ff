"""Thresholds that the scored conversation had no part in choosing."""

from collections.abc import Mapping

import numpy as np

from heads.labels.truth import Truth
from heads.scores.bootstrap import Resamples
from heads.scores.thresholds import Thresholds, choose_thresholds

MAX_FOLDS = 100  # with more conversations than this, some share their thresholds
# For "entry_70" and so on, and for "yield": the threshold that each conversation is judged at.
HeldOutThresholds = Mapping[str, np.ndarray]


def held_out_thresholds(truth: Truth, q: np.ndarray, frozen: Thresholds | None) -> HeldOutThresholds:
    """The `frozen` thresholds of dev, or else those that the other conversations choose."""
    conversations = len(truth.conversations)
    if frozen:
        return {key: np.full(conversations, value) for key, value in frozen.items()}
    folds = min(conversations, MAX_FOLDS)
    all_but_one = Resamples(truth.conversation % folds, 1 - np.eye(folds))
    chosen = choose_thresholds(truth, q, all_but_one)
    fold_of_conversation = np.arange(conversations) % folds
    return {key: by_fold[fold_of_conversation] for key, by_fold in chosen.items()}

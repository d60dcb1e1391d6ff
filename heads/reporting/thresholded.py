"""The wearer's scores together with their entry thresholds, for the parts of a report that look at single events."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from heads.labels.events import DEFAULT_RECALL
from heads.labels.truth import Truth
from heads.runs.run import Run
from heads.scores.bootstrap import Resamples
from heads.scores.held_out_thresholds import held_out_thresholds
from heads.scores.metrics import thresholds_for
from heads.scores.thresholds import at_entry_threshold, entry_key, entry_threshold

RECALLS = range(5, 101, 5)


@dataclass(frozen=True, eq=False)
class ThresholdedScores:
    scores: np.ndarray  # [seeds, cutoffs]
    thresholds: np.ndarray  # [seeds, cutoffs], for the default recall; NaN where there is none

    @property
    def margins(self) -> list[np.ndarray]:
        """How far each seed's scores are above their thresholds. The list is empty if any threshold is missing."""
        return [] if np.isnan(self.thresholds).any() else list(self.scores - self.thresholds)


def with_thresholds(truth: Truth, scores: dict[Any, np.ndarray], run: Run) -> ThresholdedScores:
    """`scores` is by seed or control. The thresholds are those that the run's tables use."""
    thresholds = []
    for name, q in scores.items():
        chosen = held_out_thresholds(truth, q, thresholds_for(run.record.frozen_thresholds, name))
        thresholds.append(chosen[entry_key(DEFAULT_RECALL)][truth.conversation])
    return ThresholdedScores(np.array(list(scores.values())), np.array(thresholds))


def trade_off(truth: Truth, scores: np.ndarray) -> np.ndarray:
    """Onset recall and false entries a minute as the threshold falls: [points, 2], averaged over the seeds."""
    whole = Resamples.plain(scores.shape[1])
    copies = Resamples(whole.cluster, np.ones((len(RECALLS), 1)))  # one for each threshold

    def curve(q: np.ndarray) -> np.ndarray:
        thresholds = np.concatenate([entry_threshold(truth, q, recall, whole) for recall in RECALLS])
        found = at_entry_threshold(truth, q, thresholds, copies)
        return np.column_stack([found.onset_recall, found.false_entries])

    return np.mean([curve(q) for q in scores], 0)

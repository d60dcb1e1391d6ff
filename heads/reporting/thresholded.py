"""The wearer's scores together with their entry thresholds, for the parts of a report that look at single events."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from heads.labels.events import DEFAULT_RECALL
from heads.labels.truth import Truth
from heads.runs.folder import Run
from heads.scores.bootstrap import Resamples
from heads.scores.metrics import thresholds_for, thresholds_on
from heads.scores.thresholds import at_entry_threshold, entry_threshold

RECALLS = range(5, 101, 5)


@dataclass(frozen=True, eq=False)
class ThresholdedScores:
    scores: np.ndarray  # [seeds, cutoffs]
    thresholds: np.ndarray  # [seeds], for the default recall; NaN where there is none

    def by_seed(self) -> list[tuple[np.ndarray, float]]:
        """Each seed's scores and threshold. The list is empty if any seed has no threshold."""
        return [] if np.isnan(self.thresholds).any() else list(zip(self.scores, self.thresholds, strict=True))


def with_thresholds(truth: Truth, scores: dict[Any, np.ndarray], frozen_in: Run | None) -> ThresholdedScores:
    """`scores` is by seed or control. The thresholds are those frozen in a run, or else are chosen on `truth`."""
    chosen = [
        thresholds_for(frozen_in.thresholds, name) if frozen_in else thresholds_on(truth, q)
        for name, q in scores.items()
    ]
    thresholds = [each.get(f"entry_{DEFAULT_RECALL}", np.nan) for each in chosen]
    return ThresholdedScores(np.array(list(scores.values())), np.array(thresholds))


def trade_off(truth: Truth, scores: np.ndarray) -> np.ndarray:
    """Onset recall and false entries a minute as the threshold falls: [points, 2], averaged over the seeds."""
    whole = Resamples.plain(scores.shape[1])
    copies = Resamples(whole.cluster, np.ones((len(RECALLS), 1)))  # one for each threshold

    def curve(q: np.ndarray) -> np.ndarray:
        thresholds = np.concatenate([entry_threshold(truth, q, recall, whole) for recall in RECALLS])
        measures = at_entry_threshold(truth, q, thresholds, copies)
        return np.column_stack([measures["onset_recall"], measures["false_entries"]])

    return np.mean([curve(q) for q in scores], 0)

"""Scores with their thresholds, for the parts of a report that look at single events."""

from dataclasses import dataclass

import numpy as np

from heads.labels.controls import control_scores
from heads.labels.events import HEADLINE
from heads.labels.truth import Truth
from heads.runs.folder import Run
from heads.runs.reader import Saved
from heads.scores.bootstrap import Resamples
from heads.scores.metrics import own_thresholds, thawed
from heads.scores.thresholds import at_entry_threshold, entry_threshold

RECALLS = range(5, 101, 5)


@dataclass(frozen=True, eq=False)
class Operating:
    scores: np.ndarray  # [seeds, rows]
    thresholds: np.ndarray  # [seeds], for the headline recall; NaN where there is none

    def by_seed(self) -> list[tuple[np.ndarray, float]]:
        """Nothing if a seed has no threshold."""
        return [] if np.isnan(self.thresholds).any() else list(zip(self.scores, self.thresholds, strict=True))


def of_run(saved: Saved, frozen: bool) -> Operating:
    return _operating(saved.truth, saved.scores, list(saved.run.settings.seeds), saved.run if frozen else None)


def of_control(name: str, beside: Saved, frozen: bool) -> Operating:
    return _operating(beside.truth, control_scores(name, beside.truth)[None], [name], beside.run if frozen else None)


def _operating(truth: Truth, scores: np.ndarray, names: list[object], frozen_in: Run | None) -> Operating:
    chosen = [
        thawed(frozen_in.thresholds, name) if frozen_in else own_thresholds(truth, q)
        for name, q in zip(names, scores, strict=True)
    ]
    return Operating(scores, np.array([each.get(f"entry_{HEADLINE}", np.nan) for each in chosen]))


def trade_off(truth: Truth, scores: np.ndarray) -> np.ndarray:
    """[points, 2]: onset recall and false entries a minute as the threshold falls, each the mean over the seeds."""
    whole = Resamples.plain(scores.shape[1])

    def point(q: np.ndarray, recall: int) -> list[float]:
        if np.isnan(threshold := entry_threshold(truth, q, recall, whole)[0]):
            return [np.nan, np.nan]
        measures = at_entry_threshold(truth, q, threshold, whole)
        return [measures["onset_recall"][0], measures["false_entries"][0]]

    return np.mean([[point(q, recall) for recall in RECALLS] for q in scores], 0)

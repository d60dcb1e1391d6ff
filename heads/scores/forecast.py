"""What a measure is computed from: one seed's forecasts, or one control's, in a set of resamples."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from heads.labels.targets import WEARER
from heads.labels.truth import Truth
from heads.scores.average_precision import DenseAp, dense_ap
from heads.scores.bootstrap import Resamples
from heads.scores.held_out_thresholds import held_out_thresholds
from heads.scores.next_speaker import pause_scores
from heads.scores.thresholds import Thresholds, choose_thresholds

Result = TypeVar("Result")
Judge = Callable[[Truth, np.ndarray, np.ndarray | float, Resamples], Result]  # such as `at_entry_threshold`


def entry_scores(probabilities: np.ndarray) -> np.ndarray:
    """The wearer's score q for the next 0.2 s, from [..., rows, horizons, classes].

    Scores at the pauses alone give no q at all, so that no event is judged on a few of its cutoffs.
    """
    q = probabilities[..., 0, WEARER].astype(float)
    return np.full_like(q, np.nan) if np.isnan(q).any() else q


class Forecast:
    """Slow work is done when a measure first asks for it, and the other measures share it."""

    def __init__(
        self, truth: Truth, scores: np.ndarray, resamples: Resamples, frozen: Thresholds | None = None
    ) -> None:
        """`scores` is a head's [rows, horizons, classes], or a control's [rows] for the wearer.

        Without `frozen` thresholds, the other conversations choose each conversation's.
        """
        self.truth = truth
        self.scores = scores
        self.resamples = resamples
        self._frozen = frozen
        self._is_control = scores.ndim == 1
        self._done: dict[Hashable, Any] = {}

    @property
    def q(self) -> np.ndarray:
        """The wearer's score for the next 0.2 s, as [rows]."""
        return self.scores if self._is_control else self._once(entry_scores, self.scores)

    @property
    def ap(self) -> DenseAp:
        return self._once(dense_ap, self.scores, self.truth.targets, self.resamples)

    @property
    def at_pauses(self) -> np.ndarray:
        """The score for the wearer speaking next, as [pauses]."""
        if self._is_control:
            return self.q[self.truth.pauses["row"]]
        return self._once(pause_scores, self.truth, self.scores)

    def at_threshold(self, key: str, judge: Judge[Result]) -> list[Result]:
        """What `judge` finds at the held-out threshold called `key`, for each way of resampling.

        Thresholds that come from the scored conversations would be others in another sample. So they get a second
        way, in which each resample chooses again. That way gives only a spread, and never a result.
        """
        if (key, judge) not in self._done:
            ways = [self._at_held_out(key, judge)]
            if not self._frozen:
                chosen_again = self._once(choose_thresholds, self.truth, self.q, self.resamples)
                ways.append(judge(self.truth, self.q, chosen_again[key], self.resamples))
            self._done[key, judge] = ways
        return self._done[key, judge]

    def _at_held_out(self, key: str, judge: Judge[Result]) -> Result:
        """The result is undefined if any conversation lacks its threshold."""
        by_conversation = self._once(held_out_thresholds, self.truth, self.q, self._frozen)[key]
        if np.isnan(by_conversation).any():
            return judge(self.truth, self.q, np.nan, self.resamples)
        margins = self.q - by_conversation[self.truth.conversation]
        return judge(self.truth, margins, 0, self.resamples)

    def _once(self, work: Callable[..., Result], *arguments: Any) -> Result:
        # In Python 3.11, `cached_property` has one lock for all instances, so the seeds' threads would take turns.
        if work not in self._done:
            self._done[work] = work(*arguments)
        return self._done[work]

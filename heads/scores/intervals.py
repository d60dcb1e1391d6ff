"""95% intervals that cover both the conversations that were scored and the seeds that were trained.

The conversations' share of the variance comes from a bootstrap, and the seeds' share from their spread. The two are
added as in Welch's t test, which stays honest with three of either.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special  # scipy.stats would add a second to the start of every command

from egocache import EgocacheError
from heads.labels.truth import Truth
from heads.scores.bootstrap import Measures, Resamples, nan_to_none
from heads.scores.measures import measure_named

CONFIDENCE = 0.95
MIN_DEFINED = 0.9  # the share of resamples that must have a value
MIN_UNANIMOUS = 6  # fewer conversations can all favour one run by chance, more than once in twenty times
MIN_RESAMPLES = 100
MAX_RESAMPLES = 100_000


@dataclass(frozen=True)
class Difference:
    """One measure in runs A and B, as the mean over each run's seeds. What is undefined is None."""

    a: float | None
    b: float | None
    difference: float | None  # b minus a
    low: float | None  # its 95% interval
    high: float | None

    @property
    def direction(self) -> int:
        """1 if the whole interval lies above zero, -1 if it lies below, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)


class Estimate(NamedTuple):
    """One measure of one run."""

    by_seed: np.ndarray  # [seeds], on all the conversations
    drawn: np.ndarray  # [ways, resamples]: the mean over the seeds, for each way of resampling the measure


class Estimates(NamedTuple):
    """Every measure of one run."""

    by_name: Mapping[str, Estimate]
    lacks_seeds: bool  # it was trained with one seed, so nobody knows how far another would land


class Variance(NamedTuple):
    size: float
    degrees: float  # of freedom


class Bootstrap:
    """One set of resamples of the conversations, for any number of runs on the same recordings."""

    def __init__(self, truth: Truth, resamples: int, seed: int) -> None:
        if not MIN_RESAMPLES <= resamples <= MAX_RESAMPLES:
            raise EgocacheError(f"--resamples {resamples}: give {MIN_RESAMPLES} to {MAX_RESAMPLES:,}")
        if seed < 0:
            raise EgocacheError(f"--seed {seed}: give a whole number from 0")
        self.truth = truth
        self.size = resamples
        # A few conversations can be drawn in only a few ways, and each way is scored once.
        counts = Resamples.draw(truth.conversation, resamples, seed).counts
        distinct, places = np.unique(counts, axis=0, return_inverse=True)
        self.resamples = Resamples(truth.conversation, distinct)
        # These index the distinct resamples. The first draw is the whole data, and the rest are random.
        self._whole = places.flat[0]
        self._drawn = places.ravel()[1:]

    def estimates(self, by_seed: Sequence[Measures], trained: bool) -> Estimates:
        """Gather each seed's measures on `self.resamples`. Those of a rule that isn't `trained` need only one seed."""
        by_name = {}
        for name in by_seed[0]:
            # [seeds, ways, distinct resamples]. `Forecast.at_threshold` says why a measure can have two ways.
            values = np.array([np.atleast_2d(measures[name]) for measures in by_seed])
            by_name[name] = Estimate(values[:, 0, self._whole], values.mean(0)[:, self._drawn])
        return Estimates(by_name, trained and len(by_seed) == 1)

    def interval(self, run: Estimates, name: str) -> tuple[float, float] | None:
        """The interval of one run's measure."""
        estimate = run.by_name[name]
        reach = np.nan if run.lacks_seeds else self._reach(name, estimate.drawn, [estimate.by_seed])
        return _ends(estimate.by_seed.mean(), reach, *measure_named(name).range)

    def differences(
        self, a: Estimates, b: Estimates, names: Iterable[str] | None = None, paired: bool = False
    ) -> dict[str, Difference]:
        """B minus A. The seeds are `paired` where each gives both runs the same head."""
        return {name: self._difference(name, a, b, paired) for name in names or a.by_name}

    def _difference(self, name: str, a: Estimates, b: Estimates, paired: bool) -> Difference:
        in_a = a.by_name[name]
        in_b = b.by_name[name]
        if a.lacks_seeds or b.lacks_seeds:
            reach = np.nan
        else:
            by_seed = [in_b.by_seed - in_a.by_seed] if paired else [in_a.by_seed, in_b.by_seed]
            reach = self._reach(name, in_b.drawn - in_a.drawn, by_seed)
        mean_a = in_a.by_seed.mean()
        mean_b = in_b.by_seed.mean()
        change = mean_b - mean_a
        # Where a few conversations agree exactly, as with a recall of two events, their spread says nothing.
        if np.isclose(reach, 0) and not np.isclose(change, 0) and len(self._sizes(name)) < MIN_UNANIMOUS:
            reach = np.nan
        width = measure_named(name).width
        low, high = _ends(change, reach, -width, width) or (None, None)
        return Difference(nan_to_none(mean_a), nan_to_none(mean_b), nan_to_none(change), low, high)

    def _reach(self, name: str, drawn: np.ndarray, by_seed: Sequence[np.ndarray]) -> float:
        """Half the interval's width, or NaN if there is too little data for one."""
        sizes = self._sizes(name)
        share_defined = np.isfinite(drawn).mean(1)
        if len(sizes) < 2 or (share_defined < MIN_DEFINED).any():
            return np.nan
        of_seeds = [_of_seeds(values) for values in by_seed if len(values) > 1]
        return welch_reach([_of_conversations(drawn, sizes), *of_seeds])

    def _sizes(self, name: str) -> np.ndarray:
        """How much of the measure's data lies in each conversation that has any."""
        rows = measure_named(name).rests_on(self.truth)
        sizes = np.bincount(self.truth.conversation[rows])
        return sizes[sizes > 0]


def _of_seeds(values: np.ndarray) -> Variance:
    return Variance(values.var(ddof=1) / len(values), len(values) - 1)


def _of_conversations(drawn: np.ndarray, sizes: np.ndarray) -> Variance:
    count = len(sizes)
    # A few long conversations among many short ones count as few (Kish's effective number).
    effective = sizes.sum() ** 2 / (sizes**2).sum()
    degrees = max(effective, min(count, 3)) - 1
    return Variance(np.nanvar(drawn, axis=1).max() * count / (count - 1), degrees)


def welch_reach(parts: Sequence[Variance]) -> float:
    """Student's t times the root of the summed variances, with Satterthwaite's degrees of freedom."""
    total = sum(part.size for part in parts)
    if total == 0:
        return 0
    degrees = 1 / sum((part.size / total) ** 2 / part.degrees for part in parts)
    return special.stdtrit(degrees, (1 + CONFIDENCE) / 2) * np.sqrt(total)


def _ends(centre: float, reach: float, lowest: float, highest: float) -> tuple[float, float] | None:
    if np.isnan(centre + reach):
        return None
    return float(max(lowest, centre - reach)), float(min(highest, centre + reach))

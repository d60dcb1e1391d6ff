"""`compare`: paired differences between two runs, with intervals from a bootstrap over clusters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from egocache import EgocacheError, counted
from heads.labels.events import PROTOCOL
from heads.labels.targets import ROWS_PER_MINUTE
from heads.labels.truth import Truth
from heads.runs.folder import Run, as_run, record_of
from heads.runs.reader import common_recordings, load_runs
from heads.scores.bootstrap import BLOCK_MINUTES, FEW, Resamples, choose_clusters, interval
from heads.scores.metrics import nan_to_none
from heads.scores.thresholds import Measures
from heads.settings import RESAMPLES
from heads.wording import log

MIN_RESAMPLES, MAX_RESAMPLES = 100, 100_000
# The width of a measure's range, by a part of its name. Every other measure is a percentage.
WIDTHS = {"latency": PROTOCOL.lead / 1000, "false_entries": ROWS_PER_MINUTE, "false_entry_count": math.inf}


@dataclass(frozen=True)
class Difference:
    """One measure in runs A and B, as the mean over each run's seeds. What is undefined is None."""

    a: float | None
    b: float | None
    difference: float | None  # b minus a
    low: float | None  # its 95% interval
    high: float | None


@dataclass(frozen=True)
class Comparison:
    """What `compare` gives: every measure's difference, and how much data it rests on."""

    measures: Mapping[str, Difference]
    counts: Mapping[str, float]  # of minutes and events, in the recordings that both runs scored
    excluded: Mapping[str, int]  # how many would-be events each rule left out
    clusters: int
    clustered_by: str  # "groups" or "blocks"
    resamples: int
    warnings: tuple[str, ...]

    @property
    def has_few_clusters(self) -> bool:
        return self.clusters < FEW


def width_of(measure: str) -> float:
    return next((width for part, width in WIDTHS.items() if part in measure), 100)


class Bootstrap:
    """One set of resamples, for any number of runs on the same recordings."""

    def __init__(self, truth: Truth, resamples: int, seed: int) -> None:
        if not MIN_RESAMPLES <= resamples <= MAX_RESAMPLES:
            raise EgocacheError(f"--resamples {resamples}: give {MIN_RESAMPLES} to {MAX_RESAMPLES:,}")
        if seed < 0:
            raise EgocacheError(f"--seed {seed}: give a whole number from 0")
        cluster, self.kind = choose_clusters(truth)
        self._truth, self.resamples = truth, Resamples.draw(cluster, resamples, seed)
        self.clusters = int(cluster.max()) + 1
        self.warnings = []
        if self.kind == "blocks" and self.clusters > 1:
            groups = len({timeline.group for timeline in truth.timelines})
            self.warnings.append(
                f"too few conversations ({groups}) to resample, so the clusters are blocks of about {BLOCK_MINUTES} "
                "minutes. The intervals hold for these conversations, and are too narrow for new ones"
            )
        if self.clusters < FEW:
            effect = "there is no interval" if self.clusters == 1 else "the intervals are unreliable"
            self.warnings.append(f"only {counted(self.clusters, 'cluster')}, so {effect}")

    def compare(self, a: Measures, b: Measures, warnings: tuple[str, ...] = ()) -> Comparison:
        measures = {}
        for name in (name for name in a if name in b):
            change = b[name] - a[name]
            low, high = interval(change[0], change[1:], self.clusters, width_of(name)) or (None, None)
            a_value, b_value, difference = (nan_to_none(each[0]) for each in (a[name], b[name], change))
            measures[name] = Difference(a_value, b_value, difference, low, high)
        counts, drawn = (self._truth.counts(), self._truth.excluded()), len(self.resamples) - 1
        return Comparison(measures, *counts, self.clusters, self.kind, drawn, (*self.warnings, *warnings))


def compare(a: Run | str | Path, b: Run | str | Path, *, resamples: int = RESAMPLES, seed: int = 0) -> Comparison:
    """Run B's scores minus run A's, on the recordings that both scored. It needs no cache."""
    a, b = as_run(a), as_run(b)
    common = common_recordings(a, b)
    first, second = (each.only(common) for each in load_runs([a, b]))
    bootstrap = Bootstrap(first.truth, resamples, seed)
    comparison = bootstrap.compare(
        first.measures(bootstrap.resamples), second.measures(bootstrap.resamples), mismatches(a, b, len(common))
    )
    for warning in comparison.warnings:
        log.warning(warning)
    return comparison


def mismatches(a: Run, b: Run, common: int) -> tuple[str, ...]:
    """Warnings about anything besides the model that could explain a difference."""
    records, found = (record_of(a), record_of(b)), []
    if any(len(record["scored_on"]) > common for record in records):
        found.append(f"the runs scored different recordings; only the {common} that both have are compared")
    trained = [sorted(record["trained_on"]) for record in records]
    if all(trained) and (trained[0] != trained[1] or a.settings.folds != b.settings.folds):
        found.append("the runs were trained on different recordings")
    if (a.thresholds is None) != (b.thresholds is None):
        found.append("only one run is calibrated, so no measure at a frozen threshold is compared")
    return tuple(found)

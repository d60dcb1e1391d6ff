"""`compare`: the differences between two runs, with intervals that cover the conversations and the seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from heads.notices import log
from heads.runs.comparable import common_recordings, load_runs
from heads.runs.differences import learnt_alike
from heads.runs.input_changes import use_of_other_media
from heads.runs.run import Run, as_run
from heads.runs.train_overlap import is_held_out
from heads.scores.intervals import Bootstrap, Difference, Estimates
from heads.settings import RESAMPLES


@dataclass(frozen=True)
class Comparison:
    """What `compare` gives: every measure's difference, and how much data it rests on."""

    measures: Mapping[str, Difference]
    counts: Mapping[str, float]  # of minutes and events, in the recordings that both runs scored
    excluded: Mapping[str, int]  # how many would-be events each rule left out
    clusters: int  # the conversations that were resampled
    resamples: int
    warnings: tuple[str, ...]
    no_intervals: str | None  # why no difference has an interval, if that is so
    clustered_by: str = "groups"


def compare(a: Run | str | Path, b: Run | str | Path, *, resamples: int = RESAMPLES, seed: int = 0) -> Comparison:
    """Run B's scores minus run A's, on the recordings that both scored. It needs no cache."""
    a = as_run(a)
    b = as_run(b)
    common = common_recordings(a, b)
    loaded_a, loaded_b = (loaded.only(common) for loaded in load_runs([a, b]))
    bootstrap = Bootstrap(loaded_a.truth, resamples, seed)
    of_a = loaded_a.estimates(bootstrap)
    of_b = loaded_b.estimates(bootstrap)
    comparison = compare_estimates(bootstrap, a, of_a, b, of_b)
    for warning in comparison.warnings:
        log.warning(warning)
    return comparison


def compare_estimates(bootstrap: Bootstrap, a: Run, of_a: Estimates, b: Run, of_b: Estimates) -> Comparison:
    """Compare two runs whose measures were estimated with this bootstrap."""
    truth = bootstrap.truth
    # Under a counterfactual or on other media, a seed is the same head in both runs, and much of its luck cancels.
    same_heads = a.settings == b.settings and a.streams == b.streams and not a.settings.row.outside
    measures = bootstrap.differences(of_a, of_b, paired=same_heads and learnt_alike(a.record, b.record))
    no_intervals = why_no_intervals([a, b], len(truth.conversations))
    if no_intervals:
        measures = {name: replace(found, low=None, high=None) for name, found in measures.items()}
    return Comparison(
        measures=measures,
        counts=truth.counts(),
        excluded=truth.excluded(),
        clusters=len(truth.conversations),
        resamples=bootstrap.size,
        warnings=mismatches(a, b, len(truth.timelines)),
        no_intervals=no_intervals,
    )


def why_no_intervals(runs: Sequence[Run], conversations: int) -> str | None:
    """Why no difference of these runs could be believed, if that is so."""
    if not all(map(is_held_out, runs)):
        return "a run was scored on recordings that are not held out"
    if conversations == 1:
        return "only one conversation was scored"
    for run in runs:
        if run.record.is_trained and len(run.settings.seeds) == 1:
            if run.settings.row.outside:
                return "a table of predictions has only one seed, and was scored without --fixed"
            return "a trained run has only one seed"
    return None


def mismatches(a: Run, b: Run, common: int) -> tuple[str, ...]:
    """Warnings about anything besides the model that could explain a difference."""
    found = []
    if max(len(a.record.scored_on), len(b.record.scored_on)) > common:
        found.append(f"the runs scored different recordings; only the {common} that both have are compared")
    both_trained = a.record.trained_on and b.record.trained_on
    trained_alike = sorted(a.record.trained_on) == sorted(b.record.trained_on) and a.settings.folds == b.settings.folds
    same_amount = a.record.trained_hours == b.record.trained_hours and learnt_alike(a.record, b.record)
    if both_trained and not (trained_alike and same_amount):
        found.append("the runs were trained on different recordings")
    if use_of_other_media(a, b):
        found.append("the runs' media differ")
    if bool(a.record.frozen_thresholds) != bool(b.record.frozen_thresholds):
        found.append("one run's thresholds come from dev, and the other's from the other scored conversations")
    return tuple(found)

"""Loads several runs to compare them without their caches, and checks that they can be compared."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from egocache import EgocacheError
from heads.labels.truth import Truth
from heads.runs import folder
from heads.runs.folder import record_of
from heads.runs.forecasts import read_probabilities, read_timelines
from heads.runs.judging import frozen_thresholds, is_trained
from heads.runs.run import Run
from heads.scores.intervals import Bootstrap, Estimates
from heads.scores.metrics import entry_scores, estimate_run
from heads.scores.threads import in_threads

DIFFERENT = {"media": "other media", "labels": "other speech labels or another wearer"}
DIFFERENT |= {"split": "another split", "group": "another group"}
READ_AT_ONCE = 3  # runs, since reading a seed takes several times the memory that it keeps


@dataclass(frozen=True, eq=False)
class LoadedRun:
    run: Run
    truth: Truth
    probabilities: np.ndarray  # [seeds, rows, horizons, classes]; zero where a pair doesn't count

    @property
    def scores(self) -> np.ndarray:
        return entry_scores(self.probabilities)

    def only(self, ids: Sequence[str]) -> "LoadedRun":
        numbers = {timeline.id: number for number, timeline in enumerate(self.truth.timelines)}
        if list(numbers) == list(ids):
            return self
        truth, rows = self.truth.part(numbers[name] for name in ids)
        return LoadedRun(self.run, truth, self.probabilities[:, rows])

    def estimates(self, bootstrap: Bootstrap) -> Estimates:
        """Every measure, on a bootstrap of the same recordings."""
        record = record_of(self.run)
        frozen = frozen_thresholds(record)
        return estimate_run(bootstrap, self.run.settings.seeds, self.probabilities, frozen, is_trained(record))


def load_runs(runs: Sequence[Run]) -> list[LoadedRun]:
    """Runs whose timelines and label rules are the same share one truth."""
    truths: dict[tuple[bytes, str], Truth] = {}
    of_each = []
    for run in runs:
        require_timelines(run)
        path = run.path / folder.TIMELINES_FILE
        key = hashlib.sha256(folder.read_file(run, path)).digest(), run.settings.label_rule
        if key not in truths or [each.id for each in truths[key].timelines] != record_of(run)["scored_on"]:
            truths[key] = Truth(read_timelines(run), run.settings.label_rule)
        of_each.append(truths[key])
    return in_threads(_with_forecasts, runs, of_each, most=READ_AT_ONCE)


def _with_forecasts(run: Run, truth: Truth) -> LoadedRun:
    return LoadedRun(run, truth, read_probabilities(run, truth))


def require_timelines(run: Run) -> None:
    if record_of(run)["format_version"] == 1:
        raise EgocacheError(
            f"{run.path}: is in format 1, which holds no speech times. "
            f"`heads eval {run.path} --features CACHE` writes a run that does"
        )


def common_recordings(a: Run, b: Run) -> list[str]:
    """The recordings that both runs scored. Runs that disagree about a recording that both read are refused."""
    require_timelines(a)
    require_timelines(b)
    refusal = f"{a.path} and {b.path} can't be compared"
    if a.settings.label_rule != b.settings.label_rule:
        raise EgocacheError(f"{refusal}: their label rules are {a.settings.label_rule} and {b.settings.label_rule}")
    if a.settings.wearer != b.settings.wearer:
        raise EgocacheError(f"{refusal}: only one of them was scored with --wearer each")
    ours, scored = dict(record_of(a)["recordings"]), list(record_of(a)["scored_on"])
    theirs, also_scored = record_of(b)["recordings"], set(record_of(b)["scored_on"])
    for name in sorted(ours.keys() & theirs.keys()):
        for key, cause in DIFFERENT.items():
            if ours[name][key] != theirs[name][key]:
                raise EgocacheError(f"{refusal}: in the second, {name} has {cause}")
    if not (common := [name for name in scored if name in also_scored]):
        raise EgocacheError(f"{refusal}: no recording was scored by both")
    return common

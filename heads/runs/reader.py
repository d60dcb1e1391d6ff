"""Reads a run's forecasts and labels back as arrays, to compare runs without their caches."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
import numpy as np

from egocache import EgocacheError
from heads.labels.targets import CLASSES
from heads.labels.timelines import SCHEMA, Timeline, parse_timelines
from heads.labels.truth import Truth
from heads.runs import folder
from heads.runs.checks import damaged
from heads.runs.folder import Run, record_of
from heads.scores.average_precision import dense_measures
from heads.scores.bootstrap import Resamples
from heads.scores.metrics import entry_scores, event_measures, thresholds_for
from heads.scores.thresholds import Measures

DIFFERENT = {"media": "other media", "labels": "other speech labels or another wearer"}
DIFFERENT |= {"split": "another split", "group": "another group"}
ROUNDING = 1e-3  # how far a mean mAP in percent may be from the stored one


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
        truth, rows = self.truth.part(numbers[name] for name in ids)
        return LoadedRun(self.run, truth, self.probabilities[:, rows])

    def measures(self, resamples: Resamples) -> Measures:
        """Every measure, as the mean over the seeds."""

        def measure(seed: int, probabilities: np.ndarray) -> Measures:
            frozen = thresholds_for(self.run.thresholds, seed)
            dense = dense_measures(probabilities, self.truth.targets, resamples)
            return dense | event_measures(self.truth, entry_scores(probabilities), frozen, resamples)

        with ThreadPoolExecutor(4) as pool:
            by_seed = list(pool.map(measure, self.run.settings.seeds, self.probabilities))
        return {name: np.mean([each[name] for each in by_seed], 0) for name in by_seed[0]}


def load_run(run: Run) -> LoadedRun:
    require_timelines(run)
    truth = Truth(_read_timelines(run), run.settings.label_rule)
    counted = truth.targets.any(2)
    probabilities = np.zeros((len(run.settings.seeds), *truth.targets.shape), np.float32)
    for own, seed in zip(probabilities, run.settings.seeds, strict=True):
        table = run.predictions(seed)
        scores, labels = (np.column_stack([table[f"{kind}_{name}"] for name in CLASSES]) for kind in "py")
        path = folder.seed_folder(run.path, seed) / folder.PREDICTIONS_FILE
        left_out = np.isnan(scores) & run.settings.row.outside
        if not (left_out | ((scores >= 0) & (scores <= 1))).all():
            raise damaged(path, "it has scores that are NaN or outside 0 to 1")
        if not np.array_equal(labels, truth.targets[counted]):
            raise EgocacheError(f"{path}: is not of the recordings in {folder.TIMELINES_FILE}")
        own[counted] = scores
    if np.isnan(entry_scores(probabilities)).any():
        raise damaged(run.path, "its predictions lack the wearer's score at 0.2 s")
    if not folder.has_hashes(run):
        whole = Resamples.plain(len(truth.targets))
        found = np.mean([dense_measures(own, truth.targets, whole)["mean_map"] for own in probabilities])
        if abs(found - (run.metrics["mean_map"] or 0)) > ROUNDING:
            raise damaged(run.path, f"its predictions don't give the scores in its {folder.METRICS_FILE}")
    return LoadedRun(run, truth, probabilities)


def _read_timelines(run: Run) -> list[Timeline]:
    path, record = run.path / folder.TIMELINES_FILE, record_of(run)
    try:
        timelines = parse_timelines(folder.read_table(run, path, {field.name: field.type for field in SCHEMA}))
    except msgspec.ValidationError as error:
        raise damaged(path, error) from None
    if [each.id for each in timelines] != record["scored_on"]:
        raise damaged(path, "its recordings are not those that the run scored")
    return timelines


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
    ours, scored = dict(record_of(a)["recordings"]), list(record_of(a)["scored_on"])
    theirs, also_scored = record_of(b)["recordings"], set(record_of(b)["scored_on"])
    for name in sorted(ours.keys() & theirs.keys()):
        for key, cause in DIFFERENT.items():
            if ours[name][key] != theirs[name][key]:
                raise EgocacheError(f"{refusal}: in the second, {name} has {cause}")
    if not (common := [name for name in scored if name in also_scored]):
        raise EgocacheError(f"{refusal}: no recording was scored by both")
    return common

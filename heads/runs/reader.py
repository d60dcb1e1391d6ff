"""Reads a run's forecasts and labels back as arrays, to compare runs without their caches."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from heads.scores.metrics import entry_scores, event_measures, score_pauses, thresholds_for
from heads.scores.next_speaker import pause_measures, pause_scores
from heads.scores.threads import in_threads
from heads.scores.thresholds import Measures

DIFFERENT = {"media": "other media", "labels": "other speech labels or another wearer"}
DIFFERENT |= {"split": "another split", "group": "another group"}
READ_AT_ONCE = 3  # runs, since reading a seed takes several times the memory that it keeps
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
        if list(numbers) == list(ids):
            return self
        truth, rows = self.truth.part(numbers[name] for name in ids)
        return LoadedRun(self.run, truth, self.probabilities[:, rows])

    def measures(self, resamples: Resamples) -> Measures:
        """Every measure, as the mean over the seeds."""

        def measure(seed: int, probabilities: np.ndarray) -> Measures:
            frozen = thresholds_for(self.run.thresholds, seed)
            at_pauses = pause_measures(self.truth, pause_scores(self.truth, probabilities), resamples)
            return event_measures(self.truth, entry_scores(probabilities), frozen, resamples) | at_pauses

        dense = [dense_measures(own, self.truth.targets, resamples) for own in self.probabilities]
        at_events = in_threads(measure, self.run.settings.seeds, self.probabilities)
        by_seed = [first | second for first, second in zip(dense, at_events, strict=True)]
        return {name: np.mean([each[name] for each in by_seed], 0) for name in by_seed[0]}


def load_runs(runs: Sequence[Run]) -> list[LoadedRun]:
    """Runs whose timelines and label rules are the same share one truth."""
    truths: dict[tuple[bytes, str], Truth] = {}
    of_each = []
    for run in runs:
        require_timelines(run)
        path = run.path / folder.TIMELINES_FILE
        key = hashlib.sha256(folder.read_file(run, path)).digest(), run.settings.label_rule
        if key not in truths or [each.id for each in truths[key].timelines] != record_of(run)["scored_on"]:
            truths[key] = Truth(_read_timelines(run), run.settings.label_rule)
        of_each.append(truths[key])
    return in_threads(_with_forecasts, runs, of_each, most=READ_AT_ONCE)


def _with_forecasts(run: Run, truth: Truth) -> LoadedRun:
    counted = truth.targets.any(2)
    probabilities = np.zeros((len(run.settings.seeds), *truth.targets.shape), np.float32)
    for own, seed in zip(probabilities, run.settings.seeds, strict=True):
        path = folder.seed_folder(run.path, seed) / folder.PREDICTIONS_FILE
        # Reading a column checks it, which only a file without a hash needs.
        table = folder.read_table(run, path, folder.PREDICTION_COLUMNS, others=not folder.has_hashes(run))
        for kind, name in enumerate(CLASSES):
            scores, labels = (table[f"{column}_{name}"].to_numpy() for column in "py")
            left_out = np.isnan(scores) & run.settings.row.outside
            if not (left_out | ((scores >= 0) & (scores <= 1))).all():
                raise damaged(path, "it has scores that are NaN or outside 0 to 1")
            if not np.array_equal(labels, truth.targets[..., kind][counted]):
                raise EgocacheError(f"{path}: is not of the recordings in {folder.TIMELINES_FILE}")
            own[..., kind][counted] = scores
    if np.isnan(entry_scores(probabilities)).any():
        raise damaged(run.path, "its predictions lack the wearer's score at 0.2 s")
    if not folder.has_hashes(run):
        whole = Resamples.plain(len(truth.targets))
        found = np.mean([dense_measures(own, truth.targets, whole)["mean_map"] for own in probabilities])
        if abs(found - (run.metrics["mean_map"] or 0)) > ROUNDING:
            raise damaged(run.path, f"its predictions don't give the scores in its {folder.METRICS_FILE}")
    if "pauses" not in run.metrics:  # an earlier release wrote it
        run = replace(run, metrics={**run.metrics, "pauses": score_pauses(truth, run.settings.seeds, probabilities)})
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

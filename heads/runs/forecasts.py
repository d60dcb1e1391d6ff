"""Reads a run's predictions and timelines back, and checks that they belong together."""

import msgspec
import numpy as np

from egocache import EgocacheError
from heads.labels.targets import CLASSES
from heads.labels.timelines import SCHEMA, Timeline, parse_timelines
from heads.labels.truth import Truth
from heads.runs import folder
from heads.runs.checks import damaged
from heads.runs.folder import RunFolder, record_of
from heads.runs.judging import in_conversations
from heads.scores.average_precision import dense_measures
from heads.scores.bootstrap import Resamples
from heads.scores.metrics import entry_scores

ROUNDING = 1e-3  # how far a mean mAP in percent may be from the stored one


def read_probabilities(run: RunFolder, truth: Truth) -> np.ndarray:
    """As [seeds, rows, horizons, classes], with zero where a pair doesn't count."""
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
        if abs(found - (folder.stored_metrics(run)["mean_map"] or 0)) > ROUNDING:
            raise damaged(run.path, f"its predictions don't give the scores in its {folder.METRICS_FILE}")
    return probabilities


def read_timelines(run: RunFolder) -> list[Timeline]:
    path, record = run.path / folder.TIMELINES_FILE, record_of(run)
    try:
        timelines = parse_timelines(folder.read_table(run, path, {field.name: field.type for field in SCHEMA}))
    except msgspec.ValidationError as error:
        raise damaged(path, error) from None
    if [each.id for each in timelines] != record["scored_on"]:
        raise damaged(path, "its recordings are not those that the run scored")
    return in_conversations(record, timelines)

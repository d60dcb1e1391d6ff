"""Reads a run's predictions and timelines back, and checks that they belong together."""

import msgspec
import numpy as np

from egocache import EgocacheError
from heads.labels.targets import CLASSES, has_target
from heads.labels.timelines import SCHEMA, Timeline, parse_timelines
from heads.labels.truth import Truth
from heads.runs import folder
from heads.runs.consistency import damaged
from heads.runs.folder import RunFolder
from heads.runs.judging import in_conversations
from heads.scores.average_precision import mean_map
from heads.scores.forecast import entry_scores

ROUNDING = 1e-3  # how far a mean mAP in percent may be from the stored one


def read_probabilities(run: RunFolder, truth: Truth) -> np.ndarray:
    """As [seeds, rows, horizons, classes], with zero where a pair doesn't count."""
    seeds = run.settings.seeds
    probabilities = np.zeros((len(seeds), *truth.targets.shape), np.float32)
    counted = has_target(truth.targets)
    for of_seed, seed in zip(probabilities, seeds, strict=True):
        path = folder.seed_folder(run.path, seed) / folder.PREDICTIONS_FILE
        # Reading a column checks it, which only a file without a hash needs.
        read_all = not run.record.holds.every_hash
        table = folder.read_table(run, path, folder.PREDICTION_COLUMNS, others=read_all)
        for kind, name in enumerate(CLASSES):
            scores = table[f"p_{name}"].to_numpy()
            targets = table[f"y_{name}"].to_numpy()
            in_range = (scores >= 0) & (scores <= 1)
            left_out = np.isnan(scores) & run.settings.row.outside
            if not (in_range | left_out).all():
                raise damaged(path, "it has scores that are NaN or outside 0 to 1")
            if not np.array_equal(targets, truth.targets[..., kind][counted]):
                raise EgocacheError(f"{path}: is not of the recordings in {folder.TIMELINES_FILE}")
            of_seed[..., kind][counted] = scores
    needed = truth.pauses["row"] if truth.pauses.size else slice(None)  # another program may score only the pauses
    if np.isnan(entry_scores(probabilities[:, needed])).any():
        raise damaged(run.path, "its predictions lack the wearer's score at 0.2 s")
    if not run.record.holds.every_hash:
        _require_stored_score(run, truth, probabilities)
    return probabilities


def _require_stored_score(run: RunFolder, truth: Truth, probabilities: np.ndarray) -> None:
    """Without a hash, the stored mean mAP shows whether the predictions were changed."""
    found = np.mean([mean_map(of_seed, truth.targets) for of_seed in probabilities])
    stored = run.stored_metrics["mean_map"] or 0
    if abs(found - stored) > ROUNDING:
        raise damaged(run.path, f"its predictions don't give the scores in its {folder.METRICS_FILE}")


def read_timelines(run: RunFolder) -> list[Timeline]:
    path = run.path / folder.TIMELINES_FILE
    table = folder.read_table(run, path, {field.name: field.type for field in SCHEMA})
    try:
        timelines = parse_timelines(table)
    except msgspec.ValidationError as error:
        raise damaged(path, error) from None
    if [timeline.id for timeline in timelines] != run.record.scored_on:
        raise damaged(path, "its recordings are not those that the run scored")
    return in_conversations(run.record, timelines)

"""Shows a paper's scores beside ours, but only if ours come from the same dataset and weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from egocache import Cache, EgocacheError
from egocache.constants import LOCAL_WEIGHTS
from egocache.errors import blaming
from heads.reporting.score_tables import DENSE, cell, statistics_of
from heads.reporting.table import Cell, Number, Table
from heads.runs.caveats import marked
from heads.runs.reader import load_runs
from heads.runs.run import Run
from heads.scores.average_precision import raw_boundary_measures
from heads.scores.bootstrap import Resamples
from heads.scores.metrics import over_seeds
from heads.studies.recipe import Recipe

# A dataset counts as complete if it has at least this many recordings and cutoffs.
COMPLETE = {"easycom": (24, 95_000), "ego4d": (433, 640_000)}
RAW = {"raw_onset_ap": "Raw onset AP", "raw_offset_ap": "Raw offset AP"}
MEASURES = DENSE | {"map_1.0": "mAP, 1 s", "map_2.0": "mAP, 2 s"} | RAW
ABOUT_RAW = " Raw onset AP and raw offset AP mostly reward hearing a start or stop that has already happened."
NOTE = (
    "Published figures are copied from {source}, and were not measured here. Historical ones appear only in tables "
    "that its authors commented out. Their heads and training are not fully known, so ours are not exact reruns."
)


class PublishedScore(NamedTuple):
    dataset: str
    row: str  # an arm's name, or a system that we don't run
    measure: str
    value: float
    status: str  # "published" or "historical"


def read_scores(recipe: Recipe) -> list[PublishedScore]:
    def entries(table: object, allowed: Mapping[str, object] | None) -> Iterator[tuple[str, object]]:
        if not isinstance(table, dict):
            raise EgocacheError('write figures as [published.easycom] and then "Arm" = { "map_0.2" = 81.7 }')
        if allowed and (unknown := table.keys() - allowed.keys()):
            raise EgocacheError(f"{min(unknown)!r} is not one of {', '.join(map(repr, allowed))}")
        yield from table.items()

    scores = []
    with blaming(recipe.path):
        for status, table in recipe.published.items():
            for dataset, rows in entries(table, COMPLETE):
                for row, values in entries(rows, None):
                    for measure, value in entries(values, MEASURES):
                        if not isinstance(value, int | float) or not 0 <= value <= 100:
                            raise EgocacheError(f"{row}: {measure} = {value!r}: give a number in percent")
                        scores.append(PublishedScore(dataset, row, measure, value, status))
        if scores and not recipe.source:
            raise EgocacheError("give the source of its published figures")
    return scores


def why_withheld(caches: Sequence[Cache], runs: Mapping[str, Run], changed: bool) -> str | None:
    """Why our scores can't be set beside theirs, if so. `changed` says that the recipe was overridden."""
    (recordings, cutoffs), present = COMPLETE[caches[0].dataset], caches[0].recordings.values()
    sources = {stream.source for cache in caches for stream in cache.streams.values()}
    causes = {
        "the weights are random": any(run.random_weights for run in runs.values()),
        "the data are synthetic": any(run.synthetic for run in runs.values()),
        "the labels are machine-made": any(run.labels_by for run in runs.values()),
        "the boxes were detected": any(each.boxes_by for each in present),
        "weights came from a local folder, and so may not be the released ones": LOCAL_WEIGHTS in sources,
        "part of the dataset is missing": len(present) < recordings or sum(r.cutoffs for r in present) < cutoffs,
        "the recipe was changed": changed,
        "the test split was not scored": any(run.settings.eval != "test" for run in runs.values()),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def beside_ours(
    scores: list[PublishedScore], source: str, caches: Sequence[Cache], runs: Mapping[str, Run], changed: bool
) -> list[Table | str]:
    if not (scores := [each for each in scores if each.dataset == caches[0].dataset]):
        return []
    if cause := why_withheld(caches, runs, changed):
        return [f"No published figure is shown beside these, because {cause}."]
    order = list(dict.fromkeys([*runs, *(each.row for each in scores)]))
    rows: list[list[Cell]] = [
        [
            marked(row, runs[row]) if row in runs else row,
            MEASURES[key],
            _ours(runs[row], key) if row in runs else None,
            Number(value, 2),
            status,
        ]
        for _, row, key, value, status in sorted(scores, key=lambda each: order.index(each.row))
    ]
    header = ["Run", "Measure", "Ours", "Theirs", "Their figure is"]
    note = NOTE.format(source=source)
    if any(score.measure in RAW for score in scores):
        note += ABOUT_RAW
    return [Table("published", "Beside the published figures", header, rows, note)]


def _ours(run: Run, measure: str) -> Cell:
    """A run doesn't store the raw measures, since they belong only in this table."""
    if measure not in RAW:
        return cell(statistics_of(run), measure, 2)
    (loaded,) = load_runs([run])
    whole = Resamples.plain(len(loaded.truth.targets))
    by_seed = np.concatenate([raw_boundary_measures(loaded.truth, q, whole)[measure] for q in loaded.scores])
    return cell(over_seeds({measure: by_seed}), measure, 2)

"""Shows a paper's scores beside ours, but only if ours come from the same dataset and weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from egocache import Cache, EgocacheError
from egocache.constants import LOCAL_WEIGHTS
from egocache.errors import blaming
from heads.reporting.score_tables import statistics_of
from heads.reporting.table import Cell, Number, Table, number
from heads.runs.caveats import marked
from heads.runs.comparable import load_runs
from heads.runs.run import Run
from heads.scores.average_precision import raw_boundary_measures
from heads.scores.bootstrap import Resamples
from heads.scores.measures import Place, headings
from heads.scores.metrics import over_seeds
from heads.studies.recipe import Recipe

# A dataset counts as complete if it has at least this many recordings and cutoffs.
COMPLETE = {"easycom": (24, 95_000), "ego4d": (433, 640_000)}
RAW = {"raw_onset_ap": "Raw onset AP", "raw_offset_ap": "Raw offset AP"}
MEASURES = headings(Place.PUBLISHED) | RAW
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
    scores = []
    with blaming(recipe.path):
        for status, datasets in recipe.published.items():
            for dataset, rows in _checked_table(datasets, COMPLETE).items():
                for row, values in _checked_table(rows).items():
                    for measure, value in _checked_table(values, MEASURES).items():
                        if not isinstance(value, int | float) or not 0 <= value <= 100:
                            raise EgocacheError(f"{row}: {measure} = {value!r}: give a number in percent")
                        scores.append(PublishedScore(dataset, row, measure, value, status))
        if scores and not recipe.source:
            raise EgocacheError("give the source of its published figures")
    return scores


def _checked_table(table: object, allowed: Mapping[str, object] | None = None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise EgocacheError('write figures as [published.easycom] and then "Arm" = { "map_0.2" = 81.7 }')
    if allowed:
        unknown = table.keys() - allowed.keys()
        if unknown:
            raise EgocacheError(f"{min(unknown)!r} is not one of {', '.join(map(repr, allowed))}")
    return table


def why_withheld(caches: Sequence[Cache], runs: Mapping[str, Run], changed: bool) -> str | None:
    """Why our scores can't be set beside theirs, if so. `changed` says that the recipe was overridden."""
    least_recordings, least_cutoffs = COMPLETE[caches[0].dataset]
    recordings = caches[0].recordings.values()
    cutoffs = sum(recording.cutoffs for recording in recordings)
    sources = {stream.source for cache in caches for stream in cache.streams.values()}
    causes = {
        "the weights are random": any(run.random_weights for run in runs.values()),
        "the data are synthetic": any(run.synthetic for run in runs.values()),
        "the labels are machine-made": any(run.labels_by for run in runs.values()),
        "the boxes were detected": any(recording.boxes_by for recording in recordings),
        "weights came from a local folder, and so may not be the released ones": LOCAL_WEIGHTS in sources,
        "part of the dataset is missing": len(recordings) < least_recordings or cutoffs < least_cutoffs,
        "the recipe was changed": changed,
        "the test split was not scored": any(run.settings.eval != "test" for run in runs.values()),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def beside_ours(
    scores: list[PublishedScore], source: str, caches: Sequence[Cache], runs: Mapping[str, Run], changed: bool
) -> list[Table | str]:
    """A table, or a sentence on why there is none, or nothing if no score is of this dataset."""
    scores = [score for score in scores if score.dataset == caches[0].dataset]
    if not scores:
        return []
    cause = why_withheld(caches, runs, changed)
    if cause:
        return [f"No published figure is shown beside these, because {cause}."]
    order = list(dict.fromkeys([*runs, *(score.row for score in scores)]))
    scores.sort(key=lambda score: order.index(score.row))
    rows = [_table_row(score, runs.get(score.row)) for score in scores]
    header = ["Run", "Measure", "Ours", "Theirs", "Their figure is"]
    note = NOTE.format(source=source)
    if any(score.measure in RAW for score in scores):
        note += ABOUT_RAW
    return [Table("published", "Beside the published figures", header, rows, note, keys=2, folded=False)]


def _table_row(score: PublishedScore, run: Run | None) -> list[Cell]:
    name = marked(score.row, run) if run else score.row
    ours = _ours(run, score.measure) if run else None
    return [name, MEASURES[score.measure], ours, Number(score.value, 2), score.status]


def _ours(run: Run, measure: str) -> Cell:
    """A run doesn't store the raw measures, since they belong only in this table."""
    statistics: Mapping[str, Any]
    if measure in RAW:
        (loaded,) = load_runs([run])
        whole = Resamples.plain(len(loaded.truth.targets))
        by_seed = [raw_boundary_measures(loaded.truth, scores, whole)[measure] for scores in loaded.scores]
        statistics = over_seeds({measure: np.concatenate(by_seed)})
    else:
        statistics = statistics_of(run)
    return number(statistics["mean"][measure], 2, statistics["std"][measure])

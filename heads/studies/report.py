"""A finished study's report: its runs, a table for each recipe in it, and the published scores beside ours."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import egocache
from egocache.files.outputs import Reservation
from heads.reporting.contents import Outline, Results
from heads.reporting.report import write_named
from heads.reporting.table import Table
from heads.runs.run import Run
from heads.settings import RESAMPLES
from heads.studies import published
from heads.studies.job import StudyJob
from heads.studies.recipe import Recipe


def check_published(recipe: Recipe) -> None:
    """A mistake in the published scores must not wait for the report."""
    for table in recipe.tables:
        published.read_scores(table.recipe)


def write_study_report(
    job: StudyJob,
    runs: Mapping[str, Run],
    overrides: Mapping[str, Any],
    reservation: Reservation,
    choices: Sequence[Table] = (),
) -> Path:
    caveats = []
    if overrides:
        changes = "; ".join(f"{key} is {value}" for key, value in overrides.items())
        caveats.append(f"Not the recipe as written: in every arm, {changes}.")
    results = _results_of_recipes(job, runs, changed=bool(overrides))
    chosen = {arm.name: list(arm.candidates[0].values) for arm in job.recipe.arms if arm.candidates}
    outline = Outline(job.recipe.title, results, caveats, choices, chosen)
    return write_named(runs, reservation, outline, RESAMPLES, 0)


def _results_of_recipes(job: StudyJob, runs: Mapping[str, Run], changed: bool) -> list[Results]:
    """Each recipe's own table, with its published scores or the reason why they are left out."""
    caches = [egocache.open_cache(path) for path in job.caches]
    results = []
    for recipe, rows in job.recipe.tables:
        runs_by_row = {row: runs[arm] for row, arm in rows.items()}
        scores = published.read_scores(recipe)
        extras = published.beside_ours(scores, recipe.source, caches, runs_by_row, changed)
        results.append(Results(recipe.path.stem, recipe.title, rows, recipe.pairs, extras))
    return results

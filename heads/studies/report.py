"""A finished study's report: its runs, a table for each recipe in it, and the published scores beside ours."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import egocache
from egocache.files.outputs import Reservation
from heads.reporting.contents import Outline
from heads.reporting.report import write_named
from heads.reporting.score_tables import main_table
from heads.reporting.table import Table
from heads.runs.caveats import marked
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
    job: StudyJob, runs: Mapping[str, Run], overrides: Mapping[str, Any], reservation: Reservation
) -> Path:
    caveats = []
    if overrides:
        changes = "; ".join(f"{key} is {value}" for key, value in overrides.items())
        caveats.append(f"Not the recipe as written: in every arm, {changes}.")
    extras = _tables_of_recipes(job, runs, changed=bool(overrides))
    outline = Outline(job.recipe.title, job.recipe.pairs, extras, caveats)
    return write_named(runs, reservation, outline, RESAMPLES, 0)


def _tables_of_recipes(job: StudyJob, runs: Mapping[str, Run], changed: bool) -> list[Table | str]:
    """Each included recipe's own table, and each recipe's published scores or the reason why they are left out."""
    caches = [egocache.open_cache(path) for path in job.caches]
    parts: list[Table | str] = []
    for number, (recipe, rows) in enumerate(job.recipe.tables, 1):
        runs_by_row = {row: runs[arm] for row, arm in rows.items()}
        suffix = ""
        if job.recipe.included:
            suffix = f"-{number}"
            results = main_table({marked(row, run): run for row, run in runs_by_row.items()})
            parts.append(replace(results, name=f"table{suffix}", title=recipe.title))
        scores = published.read_scores(recipe)
        for part in published.beside_ours(scores, recipe.source, caches, runs_by_row, changed):
            if isinstance(part, Table):
                part = replace(part, name=part.name + suffix)
            parts.append(part)
    return parts

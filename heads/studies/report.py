"""A finished study's report: its runs, a table for each recipe in it, and the published scores beside ours."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from egocache import Cache
from egocache.files.outputs import Reservation
from heads.reporting.contents import Outline
from heads.reporting.report import write_named
from heads.reporting.score_tables import main_table
from heads.reporting.table import Table
from heads.runs.caveats import marked
from heads.runs.run import Run
from heads.settings import RESAMPLES
from heads.studies import published
from heads.studies.recipe import Recipe


def write_study_report(
    written: Recipe,
    fitted: Mapping[str, Run],
    used: Sequence[Cache],
    overrides: Mapping[str, Any],
    reservation: Reservation,
) -> Path:
    scores = [published.read_scores(table) for table, _ in written.tables]
    extras: list[Table | str] = []
    for number, ((table, rows), own) in enumerate(zip(written.tables, scores, strict=True), 1):
        runs, mark = {row: fitted[arm] for row, arm in rows.items()}, f"-{number}" * bool(written.included)
        if written.included:
            results = main_table({marked(row, run): run for row, run in runs.items()})
            extras.append(replace(results, name=f"table{mark}", title=table.title))
        beside = published.beside_ours(own, table.source, used, runs, bool(overrides))
        extras += [replace(each, name=each.name + mark) if isinstance(each, Table) else each for each in beside]
    changes = "; ".join(f"{key} is {value}" for key, value in overrides.items())
    caveats = [f"Not the recipe as written: in every arm, {changes}."] * bool(changes)
    outline = Outline(written.title, written.pairs, extras, caveats)
    return write_named(fitted, reservation, outline, RESAMPLES, 0)

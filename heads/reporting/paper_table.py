"""`heads table`: one table for a paper, with the columns and row names that the user picks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

from egocache import EgocacheError, counted
from egocache.files import outputs
from egocache.terminal.wording import listed
from heads.comparison import mismatches
from heads.notices import log
from heads.reporting import score_tables
from heads.reporting.formats import TABLE_FORMATS
from heads.reporting.table import Cell, Number, Table
from heads.reporting.verdicts import pauses_lead
from heads.runs.caveats import caveats, marked, names_of, scored_part
from heads.runs.comparable import require_same_recordings
from heads.runs.run import Run, as_run
from heads.scores.measure import PERCENT, Measure, Place
from heads.scores.measures import FALSE_ENTRIES, MEASURES, PAUSE_AUC

MAX_RUNS = 64
PARAMETERS = "parameters"  # the one column that is not a measure, so it has no best


def write_table(
    runs: Iterable[Run | str | Path], out: str | Path, *, columns: Sequence[str] = (), names: Sequence[str] = ()
) -> Path:
    """Write one table as LaTeX, Markdown or CSV, by the suffix of `out`. `names` has a name for each run's row."""
    if isinstance(runs, str | Path | Run):
        runs = [runs]
    save_table(paper_table([as_run(run) for run in runs], columns, names), Path(out))
    return Path(out)


def save_table(table: Table, out: Path) -> None:
    """The file's name gives the format, and LaTeX's label."""
    suffix = out.suffix.lower().removeprefix(".")
    if suffix not in TABLE_FORMATS or out.is_dir():
        raise EgocacheError(f"--out {out}: give a file name that ends in .tex, .md or .csv")
    as_format, encoding = TABLE_FORMATS[suffix]
    text = as_format(replace(table, name=out.stem), " ".join(table.caveats or ()))
    outputs.write_single_file(out, text.encode(encoding))


def paper_table(runs: Sequence[Run], columns: Sequence[str], names: Sequence[str]) -> Table:
    if not 1 <= len(runs) <= MAX_RUNS:
        raise EgocacheError(f"a table takes 1 to {MAX_RUNS} runs, not {len(runs)}")
    named = _named(runs, names)
    scored = require_same_recordings(list(runs))
    for warning in dict.fromkeys(warning for run in runs[1:] for warning in mismatches(runs[0], run, len(scored))):
        log.warning(warning)
    measures = {measure.name: measure for measure in MEASURES}
    cells: dict[str, list[Cell]] = {}
    for column in dict.fromkeys(columns or _default_columns(runs[0])):
        if column == PARAMETERS:
            cells[column] = [score_tables.parameter_cell(run) for run in runs]
        elif column in measures:
            cells[column] = _with_the_best(score_tables.column_of(measures[column], named), measures[column])
        else:
            raise EgocacheError(f"--columns: {column!r} is not one of {', '.join([*measures, PARAMETERS])}")

    empty = [column for column in cells if not any(map(_is_a_value, cells[column]))]
    kept = [column for column in cells if column not in empty]
    if not kept:
        raise EgocacheError(f"--columns: no run has a value for {listed(empty)}, so the table would be empty")
    if empty:
        log.warning(f"left out, because no run has a value: {listed(empty)}")
    shown = [measures[column] for column in kept if column != PARAMETERS]
    header = ["Parameters" if column == PARAMETERS else _heading(measures[column], shown) for column in kept]
    rows = [list(row) for row in zip(named, *(cells[column] for column in kept), strict=True)]
    title = f"Results on {runs[0].record.dataset} data, scored on {scored_part(runs[0])}"
    return Table("table", title, ["Run", *header], rows, _note(named, shown, rows), caveats=caveats(runs, names))


def _named(runs: Sequence[Run], names: Sequence[str]) -> dict[str, Run]:
    """A name that the user picks keeps the run's marks."""
    if names and len(names) != len(runs):
        given = f"{counted(len(names), 'name')} for {counted(len(runs), 'run')}"
        raise EgocacheError(f"--name: there are {given}; give it once for each run, in their order")
    named = {marked(name, run): run for name, run in zip(names or names_of(runs), runs, strict=True)}
    if len(named) < len(runs) or not all(name.strip() for name in names):
        raise EgocacheError("--name: give each run a name of its own")
    return named


def _default_columns(run: Run) -> list[str]:
    """False entries mean little without the recall that they were measured at."""
    aps = ["map_0.2", "mean_map", "onset_ap"]
    if pauses_lead(score_tables.counts_of(run)):
        return [*aps, *(measure.name for measure in PAUSE_AUC.values())]
    return [*aps, FALSE_ENTRIES.name, f"onset_recall_{FALSE_ENTRIES.aim}"]


def _is_a_value(cell: Cell) -> TypeGuard[Number]:
    """A dash is not, and nor is "unreachable"."""
    return isinstance(cell, Number) and cell.shown


def _with_the_best(cells: list[Cell], measure: Measure) -> list[Cell]:
    """Values that are equal at the digits shown share the mark. Where none is worse, none gets it."""
    numbers = {row: cell for row, cell in enumerate(cells) if _is_a_value(cell)}
    losses = {row: measure.worse * round(cell.value, cell.digits) for row, cell in numbers.items()}
    if len(set(losses.values())) < 2:
        return cells
    least = min(losses.values())
    return [replace(numbers[row], best=True) if losses.get(row) == least else cell for row, cell in enumerate(cells)]


def _aims(measures: Sequence[Measure]) -> set[int]:
    return {measure.aim for measure in measures if measure.aim}


def _heading(measure: Measure, shown: Sequence[Measure]) -> str:
    """The note gives the aim, unless the columns have several."""
    heading = measure.heading(Place.COMPARISON)
    if len(_aims(shown)) == 1:
        return heading.removesuffix(f", aiming at {measure.aim}%")
    return heading


def _note(runs: score_tables.Runs, shown: Sequence[Measure], rows: Sequence[Sequence[Cell]]) -> str:
    sentences = []
    if any(measure.unit == PERCENT for measure in shown):
        sentences.append("Scores without a unit are in percent.")
    if any(isinstance(cell, Number) and cell.sd is not None for row in rows for cell in row):
        sentences.append(score_tables.SPREAD)
    aims = _aims(shown)
    if len(aims) == 1:
        sentences.append(f"Entries aim at {min(aims)}% onset recall.")
    if aims:
        sentences.append(score_tables.about_thresholds(runs))
    return " ".join(sentences)

"""Reads a table of predictions that another program made, and holds it against the pairs that a cache scores."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import egocache
from egocache import EgocacheError, counted
from egocache.constants import STEPS_PER_SECOND
from heads.labels.castings import MARK
from heads.labels.targets import CLASSES, HORIZONS, WEARER
from heads.labels.truth import Truth

SCORES = [f"p_{name}" for name in CLASSES]
REQUIRED, NUMBERS = ("recording", "p_wearer", "time"), ("time", "horizon", *SCORES)
GRID_TOLERANCE = 0.01  # in steps, which allows for times in float32
EXAMPLES = 3
TEMPLATE = "`heads pairs` writes every row that is needed"


class OutsideTable:
    """The rows of a table, each placed on a recording, a cutoff and a horizon. `lengths` are the cache's cutoffs."""

    def __init__(self, table: Any, lengths: Mapping[str, int]) -> None:
        self.name = table if isinstance(table, str | Path) else "the table"
        columns, self.marks = _read(Path(table)) if isinstance(table, str | Path) else _from_memory(table)
        if missing := [name for name in REQUIRED if name not in columns]:
            raise EgocacheError(f"{self.name}: has no column {missing[0]}; {TEMPLATE}")
        self._columns, count = columns, len(columns["time"])
        if not count:
            raise EgocacheError(f"{self.name}: has no rows")
        defaults = {"horizon": np.full(count, 1 / STEPS_PER_SECOND)}
        numbers = {name: self._numbers(name) for name in NUMBERS if name in columns}
        time, horizon, *scores = ((defaults | numbers).get(name, np.full(count, np.nan)) for name in NUMBERS)

        self._ids = {name: number for number, name in enumerate(lengths)}
        known = {_as_typed(name): number for name, number in self._ids.items()} | self._ids
        found = {name: known.get(name, known.get(_as_typed(name), -1)) for name in set(columns["recording"])}
        self._recording = np.array([found[name] for name in columns["recording"]])
        lacked = f"with a recording that the cache lacks (it has {next(iter(lengths))}, say)"
        if any(MARK in name for name in found) != any(MARK in name for name in lengths):
            lacked += "; give `heads score` the same --wearer as `heads pairs`"
        self._refuse(self._recording < 0, lacked)
        cutoffs = np.array(list(lengths.values()))[self._recording]
        self._row = self._steps(time, cutoffs, "whose time is not 0.2 s, 0.4 s and so on up to the recording's end")
        self._horizon = self._steps(horizon, HORIZONS, "whose horizon is not one of 0.2, 0.4 and so on up to 2 seconds")
        self._scores = np.column_stack(scores)
        self._refuse(np.isinf(self._scores).any(1), "with a score that is not finite")
        outside = ((self._scores < 0) | (self._scores > 1)).any(1)
        self._refuse(outside, "with a score outside 0 to 1 (pass logits through a sigmoid first)")
        _, first = np.unique((self._recording * cutoffs.max() + self._row) * HORIZONS + self._horizon, True)
        self._refuse(~np.isin(np.arange(count), first), "that repeat an earlier one's recording, time and horizon")

    def covers(self, recordings: Sequence[str]) -> bool:
        """Whether it has any score for these recordings."""
        return not np.isnan(self._scores[np.isin(self._recording, [self._ids[name] for name in recordings])]).all()

    def probabilities(self, truth: Truth, events_only: bool = False) -> np.ndarray:
        """[rows, horizons, classes], with NaN for a class that the table leaves out, or for all later horizons."""
        first_rows = np.full(len(self._ids), -1)
        first_rows[[self._ids[each.id] for each in truth.timelines]] = truth.first_rows[:-1]
        own, scores = first_rows[self._recording] >= 0, np.full(truth.targets.shape, np.nan, np.float32)
        places = first_rows[self._recording[own]] + self._row[own], self._horizon[own]
        scores[places], listed = self._scores[own], np.zeros(scores.shape[:2], bool)
        listed[places] = True
        scored, filled = np.asarray(truth.targets.any(2)), ~np.isnan(scores)
        needed = np.zeros((HORIZONS, len(CLASSES)), bool)
        if not events_only:
            needed[: HORIZONS if filled[:, 1:].any() else 1] = filled.any((0, 1))
        needed[0, WEARER] = True
        lacking = scored & (needed & ~filled).any(2)
        for wrong, cause in (
            (lacking & ~listed, f"missing; {TEMPLATE}"),
            (lacking, "with a score that is empty or not finite"),
        ):
            if wrong.any():
                shown = [
                    _describe(
                        truth.timelines[truth.recording[row]].id,
                        *np.divide([truth.cutoff[row], k + 1], STEPS_PER_SECOND),
                    )
                    for row, k in np.argwhere(wrong)[:EXAMPLES]
                ]
                raise self._error(int(wrong.sum()), cause, shown)
        return np.where(scored[..., None], np.where(needed, scores, np.nan), 0).astype(np.float32)

    def _numbers(self, column: str) -> np.ndarray:
        if isinstance(cells := self._columns[column], np.ndarray):
            return cells
        parsed = list(map(_number, cells))
        self._refuse(np.array([each is None for each in parsed]), f"whose {column} is not a number")
        return np.array(parsed)

    def _steps(self, seconds: np.ndarray, most: Any, cause: str) -> np.ndarray:
        steps = np.nan_to_num(seconds, posinf=0, neginf=0).clip(0, 1e9) * STEPS_PER_SECOND
        whole = steps.round()
        self._refuse((abs(steps - whole) > GRID_TOLERANCE) | (whole < 1) | (whole > most), cause)
        return whole.astype(int) - 1

    def _refuse(self, wrong: Any, cause: str) -> None:
        if wrong.any():
            keys = [self._columns[name] for name in ("recording", "time", "horizon") if name in self._columns]
            shown = [_describe(*(key[row] for key in keys)) for row in np.flatnonzero(wrong)[:EXAMPLES]]
            raise self._error(int(wrong.sum()), cause, shown)

    def _error(self, count: int, cause: str, shown: list[str]) -> EgocacheError:
        heading = f"{self.name}: has {counted(count, 'row')} {cause}. For example:"
        return EgocacheError("\n  ".join([heading, *shown]))


def _describe(recording: str, time: object, horizon: object = None) -> str:
    return f"recording {recording!r:.100}, time {time!s:.30}" + f", horizon {horizon!s:.30}" * (horizon is not None)


def _as_typed(name: str) -> str:
    """Our own CSV files put a quote before a name that a spreadsheet would run."""
    return unicodedata.normalize("NFC", name).strip().replace("'", "")


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".")) if cell not in ("", "NA") else np.nan
    except ValueError:
        return None


def _read(path: Path) -> tuple[dict[str, Any], dict[str, bool]]:
    if not path.is_file():
        raise EgocacheError(f"{path}: is not a CSV or Parquet file of predictions. {egocache.explain_path(path)}")
    if path.suffix.lower() in (".parquet", ".pq"):
        try:
            return _from_arrow(pq.ParquetFile(path).read())
        except (OSError, pa.ArrowException) as error:
            raise EgocacheError(f"{path}: can't be read as a Parquet table of predictions: {error}") from None
    columns: dict[str, list[str]] = {name: [] for name in ("recording", *NUMBERS)}
    for row in egocache.read_rows(path, REQUIRED):
        for name, cells in columns.items():
            cells.append(row.get(name, ""))
    return {name: cells for name, cells in columns.items() if name in REQUIRED or any(cells)}, {}


def _from_memory(table: Any) -> tuple[dict[str, Any], dict[str, bool]]:
    try:
        return _from_arrow(pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise EgocacheError(f"the table needs columns of equal length, as lists or NumPy arrays: {error}") from None


def _from_arrow(table: pa.Table) -> tuple[dict[str, Any], dict[str, bool]]:
    """The columns, and the warnings that a run's own predictions.parquet carries."""
    columns: dict[str, Any] = {}
    for name, cells in zip((name.strip().casefold() for name in table.column_names), table.columns, strict=True):
        if name in NUMBERS and pa.types.is_floating(cells.type):
            columns[name] = cells.to_numpy().astype(float)
        elif name in ("recording", *NUMBERS):
            columns[name] = ["" if cell is None else str(cell) for cell in cells.to_pylist()]
    notes = (table.schema.metadata or {}).items()
    return columns, {
        key.decode(errors="replace"): json.loads(value) for key, value in notes if value in (b"true", b"false")
    }

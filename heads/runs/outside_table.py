"""Reads another program's table of predictions, and holds it against the pairs that are scored."""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import egocache
from egocache import EgocacheError, counted
from egocache.constants import STEPS_PER_SECOND
from heads.labels.castings import MARK
from heads.labels.targets import CLASSES, HORIZONS, WEARER, has_target
from heads.labels.truth import Truth

SCORES = [f"p_{name}" for name in CLASSES]
REQUIRED = ("recording", "p_wearer", "time")
NUMBERS = ("time", "horizon", *SCORES)
GRID_TOLERANCE = 0.01  # in steps, which allows for times in float32
EXAMPLES = 3
TEMPLATE = "`heads pairs` writes every row that is needed"


class _Content(NamedTuple):
    columns: dict[str, Any]  # each is a list of text, or an array of numbers
    marks: dict[str, bool]  # the warnings that a run's own predictions.parquet carries


class OutsideTable:
    """The rows of a table, each placed on a recording, a cutoff and a horizon.

    `lengths` has the number of cutoffs in each of the cache's recordings.
    """

    def __init__(self, table: Any, lengths: Mapping[str, int]) -> None:
        is_file = isinstance(table, str | Path)
        self.name = table if is_file else "the table"
        self._columns, self.marks = _read(Path(table)) if is_file else _from_memory(table)
        self._require_rows()
        numbers = {name: self._numbers(name) for name in NUMBERS}

        self._ids = {name: number for number, name in enumerate(lengths)}
        self._recording = self._find_recordings()
        cutoffs = np.array(list(lengths.values()))[self._recording]
        self._row = self._steps(
            numbers["time"], cutoffs, "whose time is not 0.2 s, 0.4 s and so on up to the recording's end"
        )
        self._horizon = self._steps(
            numbers["horizon"], HORIZONS, "whose horizon is not one of 0.2, 0.4 and so on up to 2 seconds"
        )
        self._scores = np.column_stack([numbers[name] for name in SCORES])
        self._require_probabilities()
        self._require_no_repeats(longest=cutoffs.max())

    def covers(self, recordings: Sequence[str]) -> bool:
        """Whether it has any score for these recordings."""
        rows = np.isin(self._recording, [self._ids[name] for name in recordings])
        return not np.isnan(self._scores[rows]).all()

    def probabilities(self, truth: Truth, events_only: bool = False) -> np.ndarray:
        """The scores, as [rows, horizons, classes].

        They are NaN for a class that the table leaves out, and for all later horizons if it has
        only the first.
        """
        scores, listed = self._placed_on(truth)
        filled = ~np.isnan(scores)
        needed = np.zeros((HORIZONS, len(CLASSES)), bool)
        if not events_only:
            horizons = HORIZONS if filled[:, 1:].any() else 1
            needed[:horizons] = filled.any((0, 1))
        needed[0, WEARER] = True

        scored = has_target(truth.targets)
        lacking = scored & (needed & ~filled).any(2)
        self._refuse_pairs(lacking & ~listed, truth, f"missing; {TEMPLATE}")
        self._refuse_pairs(lacking, truth, "with a score that is empty or not finite")
        scores = np.where(needed, scores, np.nan)
        return np.where(scored[..., None], scores, 0).astype(np.float32)

    def _placed_on(self, truth: Truth) -> tuple[np.ndarray, np.ndarray]:
        """The scores in the shape of the truth's targets, and which pairs the table has a row for."""
        first_rows = np.full(len(self._ids), -1)
        first_rows[[self._ids[timeline.id] for timeline in truth.timelines]] = truth.first_rows[:-1]
        in_truth = first_rows[self._recording] >= 0
        rows = first_rows[self._recording[in_truth]] + self._row[in_truth]
        horizons = self._horizon[in_truth]
        scores = np.full(truth.targets.shape, np.nan, np.float32)
        scores[rows, horizons] = self._scores[in_truth]
        listed = np.zeros(scores.shape[:2], bool)
        listed[rows, horizons] = True
        return scores, listed

    def _require_rows(self) -> None:
        for name in REQUIRED:
            if name not in self._columns:
                raise EgocacheError(f"{self.name}: has no column {name}; {TEMPLATE}")
        if not len(self._columns["time"]):
            raise EgocacheError(f"{self.name}: has no rows")

    def _numbers(self, column: str) -> np.ndarray:
        """A table without horizons is of the first one, and a score that it leaves out is NaN."""
        if column not in self._columns:
            default = 1 / STEPS_PER_SECOND if column == "horizon" else np.nan
            return np.full(len(self._columns["time"]), default)
        cells = self._columns[column]
        if isinstance(cells, np.ndarray):
            return cells
        parsed = list(map(_number, cells))
        self._refuse(np.array([number is None for number in parsed]), f"whose {column} is not a number")
        return np.array(parsed)

    def _find_recordings(self) -> np.ndarray:
        """The number of each row's recording."""
        names = self._columns["recording"]
        known = {_as_typed(name): number for name, number in self._ids.items()} | self._ids
        found = {name: known.get(name, known.get(_as_typed(name), -1)) for name in set(names)}
        numbers = np.array([found[name] for name in names])
        cause = f"with a recording that the cache lacks (it has {next(iter(self._ids))}, say)"
        if any(MARK in name for name in found) != any(MARK in name for name in self._ids):
            cause += "; give `heads score` the same --wearer as `heads pairs`"
        self._refuse(numbers < 0, cause)
        return numbers

    def _steps(self, seconds: np.ndarray, most: Any, cause: str) -> np.ndarray:
        """Times as indices, where 0.2 s is the first."""
        steps = np.nan_to_num(seconds, posinf=0, neginf=0).clip(0, 1e9) * STEPS_PER_SECOND
        whole = steps.round()
        off_grid = abs(steps - whole) > GRID_TOLERANCE
        self._refuse(off_grid | (whole < 1) | (whole > most), cause)
        return whole.astype(int) - 1

    def _require_probabilities(self) -> None:
        self._refuse(np.isinf(self._scores).any(1), "with a score that is not finite")
        outside = ((self._scores < 0) | (self._scores > 1)).any(1)
        self._refuse(outside, "with a score outside 0 to 1 (pass logits through a sigmoid first)")

    def _require_no_repeats(self, longest: int) -> None:
        pairs = (self._recording * longest + self._row) * HORIZONS + self._horizon
        _, first_rows = np.unique(pairs, return_index=True)
        repeats = np.ones(len(pairs), bool)
        repeats[first_rows] = False
        self._refuse(repeats, "that repeat an earlier one's recording, time and horizon")

    def _refuse(self, wrong: Any, cause: str) -> None:
        """`wrong` has a flag for each of the table's rows."""
        if not wrong.any():
            return
        keys = [self._columns[name] for name in ("recording", "time", "horizon") if name in self._columns]
        examples = [_describe(*(key[row] for key in keys)) for row in np.flatnonzero(wrong)[:EXAMPLES]]
        raise self._error(int(wrong.sum()), cause, examples)

    def _refuse_pairs(self, wrong: np.ndarray, truth: Truth, cause: str) -> None:
        """`wrong` has a flag for each of the truth's rows and horizons."""
        if not wrong.any():
            return
        examples = []
        for row, horizon in np.argwhere(wrong)[:EXAMPLES]:
            recording = truth.timelines[truth.recording[row]].id
            time = truth.cutoff[row] / STEPS_PER_SECOND
            examples.append(_describe(recording, time, (horizon + 1) / STEPS_PER_SECOND))
        raise self._error(int(wrong.sum()), cause, examples)

    def _error(self, count: int, cause: str, examples: list[str]) -> EgocacheError:
        heading = f"{self.name}: has {counted(count, 'row')} {cause}. For example:"
        return EgocacheError("\n  ".join([heading, *examples]))


def _describe(recording: str, time: object, horizon: object = None) -> str:
    text = f"recording {recording!r:.100}, time {time!s:.30}"
    return text if horizon is None else f"{text}, horizon {horizon!s:.30}"


def _as_typed(name: str) -> str:
    """Our own CSV files put a quote before a name that a spreadsheet would run."""
    return unicodedata.normalize("NFC", name).strip().replace("'", "")


def _number(cell: str) -> float | None:
    if cell in ("", "NA"):
        return np.nan
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _read(path: Path) -> _Content:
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
    given = {name: cells for name, cells in columns.items() if name in REQUIRED or any(cells)}
    return _Content(given, marks={})


def _from_memory(table: Any) -> _Content:
    try:
        if isinstance(table, list):
            return _from_arrow(pa.Table.from_pylist(table))
        return _from_arrow(pa.table(table))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise EgocacheError(f"the table needs columns of equal length, as lists or NumPy arrays: {error}") from None


def _from_arrow(table: pa.Table) -> _Content:
    columns: dict[str, Any] = {}
    for heading, cells in zip(table.column_names, table.columns, strict=True):
        name = heading.strip().casefold()
        if name in NUMBERS and pa.types.is_floating(cells.type):
            columns[name] = cells.to_numpy().astype(float)
        elif name in ("recording", *NUMBERS):
            columns[name] = ["" if cell is None else str(cell) for cell in cells.to_pylist()]
    marks = {}
    for key, value in (table.schema.metadata or {}).items():
        if value in (b"true", b"false"):
            marks[key.decode(errors="replace")] = value == b"true"
    return _Content(columns, marks)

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
from heads.runs.outside_clock import as_microseconds, cutoff_served

SCORES = [f"p_{name}" for name in CLASSES]
REQUIRED = ("recording", "p_wearer", "time")
NUMBERS = ("time", "horizon", *SCORES)
GRID_TOLERANCE = 0.01  # in steps, which allows for horizons in float32
MARGIN = 2  # in seconds: a model may pad its input, but a row further outside the recording is on a wrong clock
MAX_CSV_BYTES = 256e6  # the most that `egocache.read_rows` reads
EXAMPLES = 3
TEMPLATE = "`heads pairs` writes every row that is needed"
MISSING = (
    f"missing, since a cutoff needs a row at its time or under 0.2 s before it; {TEMPLATE}, "
    "or with --pauses, those for pause AUC alone"
)


class _Content(NamedTuple):
    columns: dict[str, Any]  # each is a sequence of text, or an array of floats
    marks: dict[str, bool]  # the warnings that a run's own predictions.parquet carries


class OutsideTable:
    """The rows of a table, which come at any rate. Each cutoff and horizon takes the latest that isn't after it.

    `lengths` has the number of cutoffs in each of the cache's recordings.
    """

    def __init__(self, table: Any, lengths: Mapping[str, int]) -> None:
        is_file = isinstance(table, str | Path)
        self.name = table if is_file else "the table"
        self._columns, self.marks = _read(Path(table)) if is_file else _from_memory(table)
        self._require_rows()
        self._ids = {name: number for number, name in enumerate(lengths)}
        recording = self._find_recordings()
        cutoffs = np.array(list(lengths.values()), np.int32)[recording]
        times = self._times(cutoffs)
        horizon = self._horizons()
        scores = self._probabilities()

        cutoff = cutoff_served(times).astype(np.int32)
        latest = self._latest(recording * HORIZONS + horizon, times, cutoff)
        taken = latest & (cutoff >= 1) & (cutoff <= cutoffs)
        self._recording = recording[taken]
        self._row = cutoff[taken] - 1
        self._horizon = horizon[taken]
        self._scores = scores[taken]
        del self._columns  # they are large, and only the refusals above quote them

    def covers(self, recordings: Sequence[str]) -> bool:
        """Whether it has any score for these recordings."""
        rows = np.isin(self._recording, [self._ids[name] for name in recordings])
        return not np.isnan(self._scores[rows]).all()

    def is_of_pauses(self, truth: Truth) -> bool:
        """Whether it has scores only where these recordings' pauses are judged."""
        rows = self._rows_in(truth)
        given = rows[(rows >= 0) & ~np.isnan(self._scores).all(1)]
        return bool(given.size and np.isin(given, truth.pauses["row"]).all())

    def probabilities(self, truth: Truth, events_only: bool = False) -> np.ndarray:
        """The scores, as [rows, horizons, classes].

        They are NaN for a class that the table leaves out, for all later horizons if it has
        only the first, and between the pauses if it has only those.
        """
        scores, listed = self._placed_on(truth)
        filled = ~np.isnan(scores)
        needed = np.zeros((HORIZONS, len(CLASSES)), bool)
        if not events_only:
            horizons = HORIZONS if filled[:, 1:].any() else 1
            needed[:horizons] = filled.any((0, 1))
        needed[0, WEARER] = True

        scored = has_target(truth.targets)
        asked = np.ones(len(scored), bool)
        if not events_only and self.is_of_pauses(truth):
            asked = np.isin(np.arange(len(scored)), truth.pauses["row"])
        lacking = scored & asked[:, None] & (needed & ~filled).any(2)
        self._refuse_pairs(lacking & ~listed, truth, MISSING)
        self._refuse_pairs(lacking, truth, "with a score that is empty or not finite")
        scores[:, ~needed] = np.nan
        scores[~scored] = 0
        return scores

    def _rows_in(self, truth: Truth) -> np.ndarray:
        """The truth's row for each of the table's, or -1 if it is of another recording."""
        first_rows = np.full(len(self._ids), -1)
        first_rows[[self._ids[timeline.id] for timeline in truth.timelines]] = truth.first_rows[:-1]
        first = first_rows[self._recording]
        return np.where(first >= 0, first + self._row, -1)

    def _placed_on(self, truth: Truth) -> tuple[np.ndarray, np.ndarray]:
        """The scores in the shape of the truth's targets, and which pairs the table has a row for."""
        rows = self._rows_in(truth)
        in_truth = rows >= 0
        pairs = rows[in_truth], self._horizon[in_truth]
        scores = np.full(truth.targets.shape, np.nan, np.float32)
        scores[pairs] = self._scores[in_truth]
        listed = np.zeros(scores.shape[:2], bool)
        listed[pairs] = True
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
        if isinstance(cells, np.ndarray) and cells.dtype.kind == "f":
            return cells
        parsed = list(map(_number, cells))
        self._refuse(np.array([number is None for number in parsed]), f"whose {column} is not a number")
        return np.array(parsed)

    def _find_recordings(self) -> np.ndarray:
        """The number of each row's recording."""
        names = self._columns["recording"]
        known = {_as_typed(name): number for name, number in self._ids.items()} | self._ids
        found = {name: known.get(name, known.get(_as_typed(name), -1)) for name in set(names)}
        numbers = np.fromiter(map(found.get, names), np.int32, len(names))
        cause = f"with a recording that the cache lacks (it has {next(iter(self._ids))}, say)"
        if any(MARK in name for name in found) != any(MARK in name for name in self._ids):
            cause += "; give `heads score` the same --wearer as `heads pairs`"
        self._refuse(numbers < 0, cause)
        return numbers

    def _times(self, cutoffs: np.ndarray) -> np.ndarray:
        """Each row's time in microseconds. `cutoffs` has the length of each row's recording."""
        seconds = self._numbers("time")
        inside = (seconds >= -MARGIN) & (seconds <= cutoffs / STEPS_PER_SECOND + MARGIN)
        self._refuse(~inside, "whose time is not within the recording, in seconds from its start")
        return as_microseconds(seconds)

    def _horizons(self) -> np.ndarray:
        """Each row's horizon as an index, where 0.2 s is the first."""
        steps = np.nan_to_num(self._numbers("horizon")).clip(0, HORIZONS) * STEPS_PER_SECOND
        whole = steps.round()
        wrong = (abs(steps - whole) > GRID_TOLERANCE) | (whole < 1) | (whole > HORIZONS)
        self._refuse(wrong, "whose horizon is not one of 0.2, 0.4 and so on up to 2 seconds")
        return whole.astype(np.int8) - 1

    def _probabilities(self) -> np.ndarray:
        scores = np.column_stack([self._numbers(name) for name in SCORES])
        self._refuse(np.isinf(scores).any(1), "with a score that is not finite")
        outside = ((scores < 0) | (scores > 1)).any(1)
        self._refuse(outside, "with a score outside 0 to 1 (pass logits through a sigmoid first)")
        return scores.astype(np.float32, copy=False)

    def _latest(self, series: np.ndarray, times: np.ndarray, cutoff: np.ndarray) -> np.ndarray:
        """Which rows are the last for their cutoff. A series is the rows of one recording and horizon."""
        order = np.lexsort((times, series))
        same_series = np.diff(series[order]) == 0
        repeats = np.zeros(len(order), bool)
        repeats[order[1:]] = same_series & (np.diff(times[order]) == 0)
        self._refuse(repeats, "that repeat an earlier one's recording, time and horizon")
        superseded = np.zeros(len(order), bool)
        superseded[order[:-1]] = same_series & (np.diff(cutoff[order]) == 0)
        return ~superseded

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
    if path.stat().st_size > MAX_CSV_BYTES:
        raise EgocacheError(f"{path}: is over the {MAX_CSV_BYTES / 1e6:g}-MB limit for a CSV file; save it as Parquet")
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


def _as_text(cells: pa.ChunkedArray) -> np.ndarray:
    """Equal cells share one string, since millions of rows name a few recordings."""
    parts = [np.empty(0, object)]
    for chunk in cells.chunks:
        encoded = chunk.dictionary_encode()
        texts = ["" if cell is None else str(cell) for cell in encoded.dictionary.to_pylist()]
        places = encoded.indices.cast(pa.int64()).fill_null(len(texts)).to_numpy()
        parts.append(np.array([*texts, ""], object)[places])
    return np.concatenate(parts)


def _from_arrow(table: pa.Table) -> _Content:
    columns: dict[str, Any] = {}
    for heading, cells in zip(table.column_names, table.columns, strict=True):
        name = heading.strip().casefold()
        if name in NUMBERS and pa.types.is_floating(cells.type):
            columns[name] = cells.to_numpy()
        elif name in ("recording", *NUMBERS):
            columns[name] = _as_text(cells)
    marks = {}
    for key, value in (table.schema.metadata or {}).items():
        if value in (b"true", b"false"):
            marks[key.decode(errors="replace")] = value == b"true"
    return _Content(columns, marks)

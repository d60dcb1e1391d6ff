"""A CSV or Parquet table of signals, as its times and its columns of numbers."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egocache.datasets.manifest.columns import MILLISECONDS, SECONDS
from egocache.datasets.text import MAYBE_THOUSANDS, Row, Spellings, as_printable, read_table
from egocache.errors import EgocacheError
from egocache.files.parquet import open_parquet
from egocache.plan import MICROSECONDS
from egocache.store.metadata import MAX_WIDTH
from egocache.terminal.wording import first_line, some_of

TIME_UNITS = {"": ""} | dict.fromkeys(SECONDS, "seconds") | dict.fromkeys(MILLISECONDS, "milliseconds")
TIMES = {stem + suffix: unit for stem in ("time", "timestamp", "t") for suffix, unit in TIME_UNITS.items()}
TIME = Spellings(TIMES)
NUMBER = r"^[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf|infinity)$"
NO_VALUE = ["", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"]
ROW_NUMBERS = ("unnamed: 0", "__index_level_0__")  # what pandas calls its index when it saves one
CELLS_AT_ONCE = 500_000
MAX_VALUES = 5 * 10**8
MAX_PARQUET_BYTES = 2 * 10**9
LATEST_TIME = 10**9  # as in any other table. Unix times lie beyond it.
T = TypeVar("T")


class SignalTable(NamedTuple):
    times: np.ndarray  # as written, in the file's order
    unit: str  # of the times, if the file states one
    columns: dict[str, np.ndarray]  # in the file's order, with NaN where a cell has no value
    text: list[str]  # the columns that hold something else


def read_signal_table(path: Path) -> SignalTable:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1" or path.suffix.casefold() == ".parquet"
    table = _read_parquet(path) if is_parquet else _read_csv(path)
    return table._replace(times=_as_meant(table.times))


def _as_meant(times: np.ndarray) -> np.ndarray:
    """In float32, 100.2 is 100.199997, which would pass for a time before the cutoff at 100.2 s."""
    single = times.astype(np.float32)
    return single.astype(str).astype(float) if (single == times).all() else times


def _is_signal(name: str) -> bool:
    return bool(name) and name not in ROW_NUMBERS


def _check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_WIDTH:
        raise EgocacheError(f"{path}: has {columns:,} columns of signals; the limit is {MAX_WIDTH:,}")
    if rows * columns > MAX_VALUES:
        raise EgocacheError(f"{path}: has over {MAX_VALUES:,} values, which is the limit; keep fewer rows or columns")


def _by_name(path: Path, columns: Sequence[tuple[str, T]]) -> dict[str, T]:
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise EgocacheError(f"{path}: has two columns named {name}")
    return dict(columns)


def _read_csv(path: Path) -> SignalTable:
    rows = read_table(path, [TIME])
    first = next(rows, None)
    if first is None:
        raise EgocacheError(f"{path}: has no row under its header. If there are no signals, leave its cell empty")
    time = TIME.choose(first.header)
    names = [name for name in first.header if name != time and _is_signal(name)]
    _check_size(path, 1, len(names))

    times = []
    parts = []
    strays = np.zeros(len(names), int)  # how many cells of each column are text
    first_stray: dict[int, Row] = {}  # by column
    for batch in _batches(itertools.chain([first], rows), CELLS_AT_ONCE // len(first.header) + 1):
        times += [float(row.number(time)) for row in batch]
        numbers, is_text = _parse_cells(batch, names)
        parts.append(numbers)
        strays += is_text.sum(0)
        for place in np.flatnonzero(is_text.any(0)).tolist():
            first_stray.setdefault(place, batch[is_text[:, place].argmax()])
    values = np.concatenate(parts)

    # A column of words may hold a few numbers, and a column of numbers a few slips.
    are_text = strays > (~np.isnan(values)).sum(0)
    for place, row in first_stray.items():
        if not are_text[place]:
            cell = row.get(names[place])
            raise EgocacheError(f"{row.where}: {names[place]} is {cell[:40]!r}; give a plain number, or leave it empty")
    columns = [(as_printable(name), values[:, place]) for place, name in enumerate(names) if not are_text[place]]
    text = [as_printable(name) for name in itertools.compress(names, are_text)]
    return SignalTable(np.array(times), TIMES[Spellings.plain(time)], _by_name(path, columns), text)


def _batches(rows: Iterator[Row], size: int) -> Iterator[list[Row]]:
    while batch := list(itertools.islice(rows, size)):
        yield batch


def _parse_cells(rows: Sequence[Row], names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers as [rows, columns], and which cells are text. Those, and the empty ones, are NaN."""
    cells = pc.ascii_lower(pa.array([row.cells.get(name, "") for row in rows for name in names], pa.string()))
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    for word, number in (("true", "1"), ("false", "0")):
        cells = pc.if_else(pc.equal(cells, word), number, cells)
    is_number = pc.match_substring_regex(cells, NUMBER)
    is_text = pc.invert(pc.or_(is_number, pc.is_in(cells, pa.array(NO_VALUE))))
    cells = pc.if_else(is_number, cells, "nan")

    # One example of each kind is enough to tell whether a mark may group thousands.
    may_group = pc.match_substring_regex(cells, f"^{MAYBE_THOUSANDS.pattern}$")
    for mark in ".,":
        has_mark = pc.match_substring(cells, mark)
        for kind in (has_mark, pc.and_(has_mark, may_group)):
            place = pc.index(kind, True).as_py()
            if place >= 0:
                rows[place // len(names)].note_marks(cells[place].as_py())

    numbers = pc.replace_substring(pc.ascii_ltrim(cells, "+"), ",", ".").cast(pa.float64())
    shape = len(rows), len(names)
    return numbers.to_numpy().reshape(shape), is_text.to_numpy(zero_copy_only=False).reshape(shape)


def _read_parquet(path: Path) -> SignalTable:
    stored = _open_table(path)
    names = [as_printable(name).casefold() for name in stored.column_names]
    time = TIME.choose(names)
    if not time:
        raise EgocacheError(f"{path}: has no column named time; it has {some_of(map(repr, names))}")
    columns = []
    text = []
    for name, column in _by_name(path, list(zip(names, stored.columns, strict=True))).items():
        if name == time:
            times, unit = _parquet_times(path, name, column)
        elif not _is_signal(name):
            continue
        elif _holds_numbers(column.type):
            columns.append((name, _as_numbers(column)))
        elif _is_list(column.type) and _holds_numbers(column.type.value_type):
            columns += _list_entries(path, name, column)
        else:
            text.append(name)
    _check_size(path, len(times), len(columns))
    return SignalTable(times, unit, _by_name(path, columns), text)


def _open_table(path: Path) -> pa.Table:
    if path.stat().st_size > MAX_PARQUET_BYTES:
        raise EgocacheError(f"{path}: is over the {MAX_PARQUET_BYTES // 10**9}-GB limit for a table of signals")
    try:
        file = open_parquet(path.read_bytes(), verify_pages=True)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        values = sum(group.column(place).num_values for group in groups for place in range(group.num_columns))
        _check_size(path, values, 1)
        table = file.read()
    except (OSError, pa.ArrowException) as error:
        raise EgocacheError(f"{path}: is not a whole Parquet file: {first_line(error)}") from None
    if not len(table):
        raise EgocacheError(f"{path}: has no rows. If there are no signals, leave its cell empty")
    return table


def _holds_numbers(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null
    return any(test(kind) for test in tests)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _as_numbers(column: pa.ChunkedArray) -> np.ndarray:
    if not pa.types.is_floating(column.type):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy()


def _parquet_times(path: Path, name: str, column: pa.ChunkedArray) -> tuple[np.ndarray, str]:
    unit = TIMES[Spellings.plain(name)]
    if pa.types.is_duration(column.type):
        times = column.to_numpy() / np.timedelta64(MICROSECONDS, "us")
        unit = "seconds"
    elif _holds_numbers(column.type):
        times = _as_numbers(column).astype(float)
    else:
        raise EgocacheError(f"{path}: {name} holds {column.type}; give numbers, counted from the recording's start")
    unusable = np.flatnonzero(~(abs(times) <= LATEST_TIME))
    if len(unusable):
        time = times[unusable[0]]
        found = "empty" if np.isnan(time) else f"{time:.0f}, which is too large; times count from the recording's start"
        raise EgocacheError(f"{path}, row {unusable[0] + 1}: {name} is {found}")
    return times, unit


def _list_entries(path: Path, name: str, column: pa.ChunkedArray) -> list[tuple[str, np.ndarray]]:
    """A column of vectors gives `name[0]`, `name[1]` and so on. An empty list has no values."""
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    width = int(lengths.max())
    _check_size(path, len(column), width)
    odd = np.flatnonzero((lengths > 0) & (lengths < width))
    if len(odd):
        raise EgocacheError(f"{path}, row {odd[0] + 1}: {name} has {lengths[odd[0]]} numbers, and others have {width}")
    numbers = _as_numbers(pc.list_flatten(column))
    vectors = np.full((len(column), width), np.nan, numbers.dtype)
    if width:
        vectors[lengths > 0] = numbers.reshape(-1, width)
    return [(f"{name}[{place}]", vectors[:, place]) for place in range(width)]

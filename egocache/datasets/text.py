"""Text files: tables as people and spreadsheets save them, and a public dataset's JSON."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from egocache.errors import EgocacheError
from egocache.files.validation import parse_json, refusing
from egocache.media.probe import LFS_CAUSE, is_lfs_pointer
from egocache.plan import MICROSECONDS
from egocache.terminal.text import printable
from egocache.terminal.wording import some_of

MAX_TEXT_MEGABYTES = 256
MAX_TITLE_LINES = 20
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that spreadsheets and Praat save
NUMBER = re.compile(r"[+-]?(\d{1,20}([.,]\d*)?|[.,]\d+)(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
WHOLE_NUMBER = re.compile(r"(\d+)[.,]0+")
FILE_NAME = re.compile(r".+\.[a-z]\w{1,4}", re.IGNORECASE)
MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def check_size(path: Path, megabytes: int = MAX_TEXT_MEGABYTES) -> None:
    if not path.is_file():
        raise EgocacheError(f"{path}: no such file")
    if path.stat().st_size > megabytes * 1e6:
        raise EgocacheError(f"{path}: is over the {megabytes}-MB limit for a text file")


def read_text(path: Path) -> str:
    check_size(path)
    # With one character to judge, validity alone decides. Judging more, it takes some valid UTF-8 for cp1252.
    guesses = charset_normalizer.from_path(path, steps=1, chunk_size=1, threshold=10, cp_isolation=ENCODINGS)
    text = guesses.best()
    if text is None:
        raise EgocacheError(f"{path}: is not text; save it as UTF-8")
    return str(text)


def as_name(text: str) -> str:
    """Names that look alike are alike, however an accent was typed."""
    return unicodedata.normalize("NFC", text)


def as_printable(text: str) -> str:
    """The name without odd spaces and invisible characters, so that they don't make it another name."""
    if not text.isprintable():
        text = printable(" ".join(text.split()), instead="")
    return as_name(text).strip()


def as_person(text: str) -> str:
    """A person's name without the ".0" that a spreadsheet may add to a column of numbers."""
    name = as_printable(text)
    whole = WHOLE_NUMBER.fullmatch(name)
    return whole[1] if whole else name


def parse_number(text: str, what: str, where: str) -> Decimal:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not NUMBER.fullmatch(text):
        raise EgocacheError(f"{where}: {what} is {text!r}, which is not a plain number such as 1234.5")
    number = Decimal(text.replace(",", "."))
    if abs(number) > 10**9:
        raise EgocacheError(f"{where}: {what} is {text}, which is too large; times count from the recording's start")
    return number


def parse_microseconds(text: str, what: str, where: str) -> int:
    return round(parse_number(text, f"{what} (in seconds)", where) * MICROSECONDS)


@dataclass(frozen=True)
class Row:
    where: str  # file and line, for messages
    cells: dict[str, str]
    marks: dict[str, str] = field(default_factory=dict)  # shared by a table's rows: a number with each of "." and ","
    # Only a row from Python has these: the parts of a cell that was a list, and a table given in place of a file.
    lists: dict[str, list[str]] = field(default_factory=dict)
    tables: dict[str, "GivenTable"] = field(default_factory=dict)
    header: Sequence[str] = ()  # only a row from a file has one
    is_overlong: bool = False  # it has empty cells beyond the header's

    def get(self, column: str) -> str:
        return self.cells.get(column, "")

    def require(self, column: str) -> str:
        if not self.get(column):
            raise EgocacheError(f"{self.where}: {column} is empty")
        return self.cells[column]

    def number(self, column: str, unit: str = "") -> Decimal:
        text = self.get(column)
        number = parse_number(text, column + unit, self.where)
        self.note_marks(text)
        return number

    def note_marks(self, text: str) -> None:
        """Refuse a table whose numbers so far leave it open which mark is the decimal one."""
        for mark in ".,":
            if mark in text and (mark not in self.marks or MAYBE_THOUSANDS.fullmatch(text)):
                self.marks[mark] = text
        if len(self.marks) > 1 and any(map(MAYBE_THOUSANDS.fullmatch, self.marks.values())):
            raise EgocacheError(
                f"{self.where}: the file has both {' and '.join(self.marks.values())}, so one mark may group "
                "thousands; save its numbers with one decimal mark and no grouping"
            )

    def microseconds(self, column: str) -> int:
        """A time in microseconds, or in millionths of another unit where the manifest states one."""
        return round(self.number(column, " (in seconds)") * MICROSECONDS)


@dataclass(frozen=True, eq=False)
class GivenTable:
    """Rows from Python, which are read just as those of a CSV file are."""

    where: str
    rows: Callable[[], Iterator[Row]]
    suffix = ".csv"

    def __str__(self) -> str:
        return self.where


Table = Path | GivenTable


class NoHeaderError(EgocacheError):
    """The file is not the kind of table that was looked for."""


class Spellings:
    """The headings that one column may have, the likeliest first. Spaces and punctuation in a heading don't count."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._ranks = {spelling: rank for rank, spelling in enumerate(spellings)}
        self.name = next(iter(self._ranks))

    @staticmethod
    def plain(heading: str) -> str:
        return "".join(filter(str.isalnum, heading))

    def __contains__(self, heading: str) -> bool:
        return self.plain(heading) in self._ranks

    def choose(self, header: Iterable[str]) -> str:
        """The likeliest of these headings, or an empty one if none fits."""
        fitting = [heading for heading in header if heading in self]
        return min(fitting, key=lambda heading: self._ranks[self.plain(heading)], default="")


Group = tuple[str, ...] | Spellings  # a header must name one of these columns


class _CsvRecord(NamedTuple):
    """What the CSV rules make one row of. A quoted cell can run over several lines."""

    number: int  # of its first line
    cells: list[str]
    lines: list[str]


def read_table(
    path: Table, required: Sequence[Group], values: re.Pattern[str] = NUMBER, hint: str = ""
) -> Iterator[Row]:
    """The rows under the first line that names one column from each group in `required`.

    The last group's cells look like `values`. That tells a row from a line of text inside a quoted cell.
    """
    if isinstance(path, GivenTable):
        yield from path.rows()
        return
    delimiter, top, records = find_header(path, read_text(path), required, hint)
    header = _column_names(top)
    value_columns = [place for place, name in enumerate(header) if name in required[-1]]
    checked = partial(_refuse_swallowed_rows, path, delimiter, value_columns, values)
    checked(top, rows=0)
    yield from _rows(path, header, map(checked, records))


def find_header(
    path: Path, text: str, required: Sequence[Group], hint: str = ""
) -> tuple[str, _CsvRecord, Iterator[_CsvRecord]]:
    """The table's delimiter, its header, and the records under that. `hint` is for a file with nothing like one."""
    fewest_missing = list(required)
    cause = hint
    for delimiter in ",;\t|":
        records = csv_records(path, text, delimiter)
        for record in itertools.islice(records, MAX_TITLE_LINES):
            header = _column_names(record)
            missing = [group for group in required if not any(name in group for name in header)]
            if not missing:
                return delimiter, record, records
            if len(missing) < len(fewest_missing):
                fewest_missing = missing
                present = some_of([repr(name[:40]) for name in header if name])
                cause = f". Line {record.number} lacks {_group_names(missing)}; it has {present}"
    raise NoHeaderError(f"{path}: found no CSV header line with the columns {_group_names(required)}{cause}")


def _group_names(groups: Sequence[Group]) -> str:
    return ", ".join(group.name if isinstance(group, Spellings) else " or ".join(group) for group in groups)


def _column_names(record: _CsvRecord) -> list[str]:
    return [cell.strip().casefold() for cell in record.cells]


def read_fields(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Where each line is, and its fields between spaces. Blank lines and comments are left out."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        fields = line.split()
        if fields and not fields[0].startswith((";", "#")):
            yield f"{path}, line {number}", fields


def read_rows(path: str | Path, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    """Each row of a CSV file that has these columns, as text by lower-case column name. The last must hold numbers."""
    return (row.cells for row in read_table(Path(path), [(column,) for column in columns]))


def csv_records(path: Path, text: str, delimiter: str) -> Iterator[_CsvRecord]:
    taken: list[str] = []

    def lines() -> Iterator[str]:
        # A quote that is never closed takes the added line too, and so spans several.
        for line in itertools.chain(io.StringIO(text, newline=None), ["\n"]):
            taken.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield _CsvRecord(reader.line_num - len(taken) + 1, cells, taken.copy())
            taken.clear()
    except csv.Error as error:
        if len(taken) > 1:
            raise _stray_quote(path, reader.line_num - len(taken) + 1) from None
        raise EgocacheError(f"{path}: is not a CSV file: {error}") from None


def _refuse_swallowed_rows(
    path: Path, delimiter: str, value_columns: list[int], values: re.Pattern[str], record: _CsvRecord, rows: int = 1
) -> _CsvRecord:
    """Return the record, unless a stray quote has run more than so many rows together into it."""

    def is_a_row(line: str) -> bool:
        cells = line.split(delimiter)
        return any(values.fullmatch(cells[place].strip(' "\n')) for place in value_columns if place < len(cells))

    if len(record.lines) > 1:
        try:
            next(csv.reader(record.lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise _stray_quote(path, record.number) from None
        holds_cells = any("\n" in cell and delimiter in cell for cell in record.cells)
        if holds_cells and sum(map(is_a_row, record.lines)) > rows:
            raise _stray_quote(path, record.number)
    return record


def _stray_quote(path: Path, line: int) -> EgocacheError:
    return EgocacheError(f'{path}, line {line}: opens a quote (") that swallows what follows it; close it or remove it')


def _rows(path: Path, header: list[str], records: Iterator[_CsvRecord]) -> Iterator[Row]:
    twice = [name for name, count in Counter(header).items() if name and count > 1]
    if twice:
        raise EgocacheError(f"{path}: has two columns named {twice[0]}")
    marks: dict[str, str] = {}
    for record in records:
        cells = [cell.strip() for cell in record.cells]
        where = f"{path}, line {record.number}"
        if any(cells[len(header) :]):
            raise EgocacheError(f"{where}: has more cells than the header; quote any value that holds the delimiter")
        if any(cells) and [cell.casefold() for cell in cells] != header:
            is_overlong = len(cells) > len(header)
            yield Row(where, dict(zip(header, cells, strict=False)), marks, header=header, is_overlong=is_overlong)


@contextmanager
def open_json(
    path: Path, dataset: str, shrink: Callable[[dict[str, Any]], Any] | None = None, megabytes: int = MAX_TEXT_MEGABYTES
) -> Iterator[Any]:
    """The file's content. If the block finds it `Malformed`, the error names the file."""
    check_size(path, megabytes)
    if is_lfs_pointer(path):
        raise EgocacheError(f"{path}: is {LFS_CAUSE}")
    with refusing(f"{path}: is not in {dataset}'s JSON format"):
        # Some transcripts are cp1252. Only their words differ, and we don't read those.
        yield parse_json(path.read_text("utf-8-sig", errors="replace"), shrink)

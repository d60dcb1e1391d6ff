"""A table, written as text, CSV or Markdown. Every format escapes its text, since names come from users."""

import csv
import io
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from egocache.terminal.tables import padded
from egocache.terminal.text import not_a_formula, printable

TEXT_WIDTH = 110
MIN_MINUTES = 0.1  # a rate a minute over less time than this is shown as a dash


@dataclass(frozen=True)
class Number:
    value: float
    digits: int = 1
    sd: float | None = None
    interval: tuple[float, float] | None = None
    signed: bool = False
    shown: bool = True  # false where there was too little to measure; a CSV file still has the value
    best: bool = False  # in its column

    def text(self, bold: str = "%s", plus_minus: str = "±") -> str:
        """`bold` is put round the value if it is the best."""
        if not self.shown:
            return "-"
        sign = "+" if self.signed else ""
        form = f"{sign}z,.{self.digits}f"
        text = f"{self.value:{form}}"
        if self.best:
            text = bold % text
        if self.sd is not None:
            text += f" {plus_minus} {self.sd:.{self.digits}f}"
        if self.interval is not None:
            low, high = self.interval
            text += f" [{low:{form}}, {high:{form}}]"
        return text


Cell = str | Number | None  # None is shown as a dash


def number(value: float | None, digits: int = 1, sd: float | None = None, minutes: float | None = None) -> Cell:
    """A cell for a value that may be undefined. For a rate, give the `minutes` that it was measured over."""
    if value is None or math.isnan(value):
        return None
    return Number(value, digits, sd, shown=is_long_enough(minutes))


def is_a_dash(cell: Cell) -> bool:
    return cell is None or (isinstance(cell, Number) and not cell.shown)


def is_long_enough(minutes: float | None) -> bool:
    """Whether a rate over this time is worth showing. None stands for a value that is not a rate."""
    return minutes is None or minutes >= MIN_MINUTES


@dataclass(frozen=True)
class Table:
    name: str  # the stem of its files, and its id in the page
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    panels: Sequence[Sequence[int]] = ()  # the columns of each panel, if a page or a terminal splits a wide table
    keys: int = 1  # how many of the first columns name a row. LaTeX repeats them wherever it splits the table.
    folded: bool | None = None  # whether a page hides it behind its title; by default, a long one is
    caveats: Sequence[str] | None = None  # for its files, if they are not those of the whole page

    def text_columns(self) -> list[bool]:
        """For each column, whether it holds only text."""
        return [all(isinstance(row[column], str) for row in self.rows) for column in range(len(self.header))]

    def values(self) -> list[list[str | float | None]]:
        """The rows as plain data, not rounded."""
        return [[cell.value if isinstance(cell, Number) else cell for cell in row] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        """A panel that is left with only the rows' names goes too. A table of nothing but dashes stays whole."""
        kept = [column for column in range(len(self.header)) if not all(is_a_dash(row[column]) for row in self.rows)]
        if len(kept) <= self.keys:
            return self
        panels = [[kept.index(column) for column in panel if column in kept] for panel in self.panels]
        return replace(
            self,
            header=[self.header[column] for column in kept],
            rows=[[row[column] for column in kept] for row in self.rows],
            panels=[panel for panel in panels if len(panel) > self.keys],
        )

    def note_with(self, mark: str) -> str:
        """The note, and what this mark means if any cell has it."""
        if any(isinstance(cell, Number) and cell.best for row in self.rows for cell in row):
            return f"{self.note} {mark} marks the best value in a column, however small its lead.".strip()
        return self.note

    def lines(self, escape: Callable[[str], str] = str, bold: str = "%s", plus_minus: str = "±") -> list[list[str]]:
        """Every cell as text, with the header as the first line."""

        def written(cell: Cell) -> str:
            if isinstance(cell, Number):
                return cell.text(bold, plus_minus)
            return escape(printable("-" if cell is None else cell))

        return [list(map(written, row)) for row in (self.header, *self.rows)]


def as_text(table: Table) -> str:
    lines = table.lines(str, "*%s", "+/-")
    is_text = table.text_columns()
    panels = []
    for columns in table.panels or [range(len(table.header))]:
        cells = [[line[column] for column in columns] for line in lines]
        left = [place for place, column in enumerate(columns) if is_text[column]]
        panels.append("\n".join(padded(cells, left)))
    note = textwrap.wrap(printable(table.note_with("A star")), TEXT_WIDTH)
    return "\n".join([printable(table.title), "\n\n".join(panels), *note])


def as_csv(table: Table, caveats: str) -> str:
    """Numbers are not rounded, and their spreads and intervals get columns of their own."""
    columns: list[list[object]] = []
    for index, name in enumerate(table.header):
        columns += _csv_columns(name, [row[index] for row in table.rows])
    if caveats:
        columns.append(["Caveat", *[caveats] * len(table.rows)])
    file = io.StringIO()
    writer = csv.writer(file)
    for row in zip(*columns, strict=True):
        writer.writerow(not_a_formula(cell) if isinstance(cell, str) else cell for cell in row)
    return file.getvalue()


def _csv_columns(name: str, cells: Sequence[Cell]) -> list[list[object]]:
    """One column with its heading, and then those of its spread and its interval, if it has any."""
    numbers = [cell if isinstance(cell, Number) else None for cell in cells]
    intervals = [cell.interval if cell else None for cell in numbers]
    extras = {
        "SD": [cell.sd if cell else None for cell in numbers],
        "low": [ends[0] if ends else None for ends in intervals],
        "high": [ends[1] if ends else None for ends in intervals],
    }
    columns: list[list[object]] = [[name, *(cell.value if isinstance(cell, Number) else cell for cell in cells)]]
    for suffix, values in extras.items():
        if any(value is not None for value in values):
            columns.append([f"{name} {suffix}", *values])
    return columns


def as_markdown(table: Table, caveats: str) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$!#@]|:(?=\S)|(?<=www)\.)", r"\\\1", printable(text))

    table = table.without_empty_columns()
    header, *rows = table.lines(escape, "**%s**")
    rule = ["---" if is_text else "---:" for is_text in table.text_columns()]
    body = "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))
    paragraphs = [f"**{escape(table.title)}**", body, escape(table.note_with("Bold")), escape(caveats)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"

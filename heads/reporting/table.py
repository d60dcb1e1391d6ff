"""A table, written as text, CSV, Markdown or LaTeX. Every format escapes its text, since names come from users."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from egocache.terminal.text import not_a_formula, printable

TEXT_WIDTH = 110
MIN_MINUTES = 0.1  # a rate a minute over less time than this is shown as a dash
LATEX_ESCAPES = {char: "\\" + char for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    **{char: "{" + char + "}" for char in "[]*"},  # after a row's end these would be its arguments
}


@dataclass(frozen=True)
class Number:
    value: float
    digits: int = 1
    sd: float | None = None
    interval: tuple[float, float] | None = None
    signed: bool = False
    shown: bool = True  # false where there was too little to measure; a CSV file still has the value

    def text(self, plus_minus: str = "±") -> str:
        if not self.shown:
            return "-"
        form = f"{'+' * self.signed}z,.{self.digits}f"
        spread = "" if self.sd is None else f" {plus_minus} {self.sd:.{self.digits}f}"
        ends = "" if self.interval is None else f" [{self.interval[0]:{form}}, {self.interval[1]:{form}}]"
        return f"{self.value:{form}}{spread}{ends}"


Cell = str | Number | None  # None is shown as a dash


def number(value: float | None, digits: int = 1, sd: float | None = None, minutes: float | None = None) -> Cell:
    """A cell for a value that may be undefined. For a rate, give the `minutes` that it was measured over."""
    if value is None or value != value:
        return None
    return Number(value, digits, sd, shown=minutes is None or minutes >= MIN_MINUTES)


@dataclass(frozen=True)
class Table:
    name: str  # the stem of its files, and its id in the page
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    panels: Sequence[Sequence[int]] = ()  # the columns of each panel, if a page or a terminal splits a wide table

    def is_text(self, column: int) -> bool:
        return all(isinstance(row[column], str) for row in self.rows)

    def lines(self, escape: Callable[[str], str] = str, plus_minus: str = "±") -> list[list[str]]:
        """Every cell as text, with the header as the first line."""

        def written(cell: Cell) -> str:
            return (
                cell.text(plus_minus) if isinstance(cell, Number) else escape(printable("-" if cell is None else cell))
            )

        return [list(map(written, row)) for row in (self.header, *self.rows)]


def as_text(table: Table) -> str:
    lines = table.lines(str, "+/-")
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.ljust if table.is_text(column) else str.rjust for column in range(len(widths))]

    def panel(columns: Sequence[int]) -> str:
        return "\n".join("  ".join(pads[at](line[at], widths[at]) for at in columns).rstrip() for line in lines)

    body = "\n\n".join(map(panel, table.panels or [range(len(widths))]))
    return "\n".join([printable(table.title), body, *textwrap.wrap(printable(table.note), TEXT_WIDTH)])


def as_csv(table: Table, caveats: str) -> str:
    """Numbers are not rounded, and their spreads and intervals get columns of their own."""
    columns: list[list[object]] = []
    for index, name in enumerate(table.header):
        cells = [row[index] for row in table.rows]
        columns.append([name, *(cell.value if isinstance(cell, Number) else cell for cell in cells)])
        extras = [(c.sd, *(c.interval or (None, None))) if isinstance(c, Number) else (None,) * 3 for c in cells]
        for suffix, values in zip(("SD", "low", "high"), zip(*extras, strict=True), strict=False):
            if any(value is not None for value in values):
                columns.append([f"{name} {suffix}", *values])
    if caveats:
        columns.append(["Caveat", *[caveats] * len(table.rows)])
    file = io.StringIO()
    rows = (
        [not_a_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in zip(*columns, strict=True)
    )
    csv.writer(file).writerows(rows)
    return file.getvalue()


def as_markdown(table: Table, caveats: str) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$!#@]|:(?=\S)|(?<=www)\.)", r"\\\1", printable(text))

    header, *rows = table.lines(escape)
    rule = ["---" if table.is_text(column) else "---:" for column in range(len(header))]
    body = "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))
    return "\n\n".join(filter(None, [f"**{escape(table.title)}**", body, escape(table.note), escape(caveats)])) + "\n"


def as_latex(table: Table, caveats: str) -> str:
    """The table needs no LaTeX package."""

    def escape(text: str) -> str:
        return printable(text).translate(str.maketrans(LATEX_ESCAPES))

    header, *rows = (" & ".join(line) + r" \\" for line in table.lines(escape, r"$\pm$"))
    alignment = "".join("l" if table.is_text(column) else "r" for column in range(len(table.header)))
    caption = escape(" ".join(filter(None, [f"{table.title}.", table.note, caveats])))
    opening = [r"\begin{table*}", r"\centering\footnotesize", rf"\caption{{{caption}}}"]
    grid = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join([*opening, *grid, r"\end{table*}", ""])

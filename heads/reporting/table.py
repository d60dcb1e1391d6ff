"""A table, and its forms. Each form escapes every text, since names come from users' files."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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

    def text(self, plus_minus: str = "±") -> str:
        form = f"{'+' * self.signed}z,.{self.digits}f"
        spread = "" if self.sd is None else f" {plus_minus} {self.sd:.{self.digits}f}"
        ends = "" if self.interval is None else f" [{self.interval[0]:{form}}, {self.interval[1]:{form}}]"
        return f"{self.value:{form}}{spread}{ends}"


Cell = str | Number | None


def number(value: float | None, digits: int = 1, sd: float | None = None) -> Number | None:
    return None if value is None or value != value else Number(value, digits, sd)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    panels: Sequence[Sequence[int]] = ()  # the columns of each piece, where the page shows a wide table in pieces

    def is_text(self, column: int) -> bool:
        return all(isinstance(row[column], str) for row in self.rows)

    def lines(self, escape: Callable[[str], str], plus_minus: str = "±") -> list[list[str]]:
        """The header first."""

        def written(cell: Cell) -> str:
            return cell.text(plus_minus) if isinstance(cell, Number) else escape(printable(cell or "-"))

        return [list(map(written, row)) for row in (self.header, *self.rows)]


def as_text(table: Table) -> str:
    lines = table.lines(str, "+/-")
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pad = [str.ljust if table.is_text(column) else str.rjust for column in range(len(widths))]
    body = ("  ".join(f(cell, width) for f, cell, width in zip(pad, line, widths, strict=True)) for line in lines)
    return "\n".join([printable(table.title), *map(str.rstrip, body), *textwrap.wrap(printable(table.note), 110)])


def as_csv(table: Table, caveats: str) -> str:
    """Numbers unrounded, with spreads and intervals in columns of their own."""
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
    rows = ([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in zip(*columns, strict=True))
    csv.writer(file).writerows(rows)
    return file.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run it as a formula, also where it splits cells at semicolons."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(text))


def as_markdown(table: Table, caveats: str) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$!#@]|:(?=\S)|(?<=www)\.)", r"\\\1", printable(text))

    header, *rows = table.lines(escape)
    rule = ["---" if table.is_text(column) else "---:" for column in range(len(header))]
    body = "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))
    return "\n\n".join(filter(None, [f"**{escape(table.title)}**", body, escape(table.note), escape(caveats)])) + "\n"


def as_latex(table: Table, caveats: str) -> str:
    """It needs no package."""

    def escape(text: str) -> str:
        return printable(text).translate(str.maketrans(LATEX_ESCAPES))

    header, *rows = (" & ".join(line) + r" \\" for line in table.lines(escape, r"$\pm$"))
    alignment = "".join("l" if table.is_text(column) else "r" for column in range(len(table.header)))
    caption = escape(" ".join(filter(None, [f"{table.title}.", table.note, caveats])))
    opening = [r"\begin{table*}", r"\centering\footnotesize", rf"\caption{{{caption}}}"]
    grid = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join([*opening, *grid, r"\end{table*}", ""])


def as_html(table: Table) -> str:
    styles = [' class="text"' * table.is_text(column) for column in range(len(table.header))]
    header, *rows = table.lines(html.escape)

    def panel(columns: Sequence[int]) -> str:
        def row(tag: str, line: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}{styles[column]}>{line[column]}</{tag}>" for column in columns) + "</tr>"

        body = "\n".join(row("td", line) for line in rows)
        return f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>"

    panels = "".join(map(panel, table.panels or [range(len(header))]))
    return f'<div class="wide" id="{table.name}">{panels}</div>'

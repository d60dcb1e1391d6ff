"""Writes a table as LaTeX that fits a two-column page, and needs no package.

A table takes one column if it fits there, and else both. Headings and long names are broken into lines. What is still
too wide is split into panels, and what is too tall goes on in another float. Widths are in ems, and are estimated from
above, so that they hold in Computer Modern and in Times.
"""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from egocache.terminal.text import printable
from heads.reporting.latex_text import escape, spelled_out, width_of
from heads.reporting.table import Cell, Number, Table

# ACL's page is the narrowest of the usual ones: a column has 219 points, the page 455, and an em up to 9.25.
COLUMN = 23.6
PAGE = 49.1
GAP = 0.8  # between columns
WIDEST_GAP = 1.6  # where there is room
NARROWEST_TEXT = 9  # a name is broken into lines no narrower than this
WIDEST_TEXT = 30
NARROWEST_HEADING = 4.5
PLUS_MINUS = 0.8  # its width, and a minus sign's
BOLDER = 1.16
LINES = 42  # in a float, with its caption
CAPTION_SIZE = 1.25  # its type, against the table's
WAITING_FLOATS = 12  # LaTeX stops with an error if many more wait for a page
LONG_TABLE = 3  # floats. After so many, the page is cleared, so that they don't hold up those that follow.
NO_BREAK = re.compile(r"(?<=\d) (?=[a-z]{1,2}\b)|(?<=\(not) ")  # the spaces in "0.2 s" and "(not deployable)"


class Panel(NamedTuple):
    """Columns that stand side by side."""

    widths: dict[int, float]  # by column
    gap: float
    fits: bool


class Row(NamedTuple):
    code: str
    lines: int


def as_latex(table: Table, caveats: str) -> str:
    table = table.without_empty_columns()
    layout = _Layout(table)
    in_a_column = layout.panel(range(len(table.header)), COLUMN)
    # A table with panels is wide, and a column is no place for a name that had to be broken more than once.
    is_narrow = in_a_column.fits and len(table.panels) <= 1 and all(row.lines <= 2 for row in layout.rows(in_a_column))
    panels = [in_a_column] if is_narrow else list(layout.across_the_page())
    environment = "table" if is_narrow else "table*"

    caption = " ".join(filter(None, [_sentence(table.title), table.note_with("Bold"), caveats]))
    caption_lines = math.ceil(CAPTION_SIZE * width_of(spelled_out(caption)) / (COLUMN if is_narrow else PAGE))
    room = max(LINES - math.ceil(CAPTION_SIZE * caption_lines), LINES // 4)
    code = []
    floats = list(_floats(layout, panels, room))
    for number, tabulars in enumerate(floats):
        if number and not number % WAITING_FLOATS:
            code.append(r"\clearpage")
        code.append(rf"\begin{{{environment}}}[tp]")
        if number:
            code += [r"\addtocounter{table}{-1}", _caption(f"{table.title} (continued). {caveats}")]
        else:
            code += [_caption(caption), rf"\label{{{_label(table)}}}"]
        code.append(r"\smallskip\centering\footnotesize\renewcommand{\arraystretch}{1.15}")
        code.append("\n\\par\\medskip\n".join(tabulars))
        code.append(rf"\end{{{environment}}}")
    if len(floats) >= LONG_TABLE:
        code.append(r"\clearpage")
    return "\n".join(code) + "\n"


def _label(table: Table) -> str:
    return "tab:" + re.sub(r"[^A-Za-z0-9_.-]+", "-", table.name)


def _sentence(title: str) -> str:
    return title if title.endswith((".", "?", "!")) else f"{title}."


def _caption(text: str) -> str:
    """A very long word, such as a file's name, may be broken anywhere."""
    pieces = re.sub(r"\S{20}(?=\S)", "\\g<0>\n", spelled_out(printable(text.strip()))).split("\n")
    return r"\caption{" + r"\hspace{0pt}".join(map(escape, pieces)) + "}"


def _floats(layout: "_Layout", panels: Sequence[Panel], room: int) -> Iterator[list[str]]:
    """The tabulars of each float, which has room for this many lines."""
    tabulars: list[str] = []
    left = room
    for panel in panels:
        header = layout.header(panel)
        rows = layout.rows(panel)
        above = header.lines + 1  # with the gap between panels
        if tabulars and above + sum(row.lines for row in rows) > left:
            yield tabulars
            tabulars = []
            left = room
        left -= above
        taken: list[Row] = []
        for row in rows:
            if taken and row.lines > left:
                yield [*tabulars, layout.tabular(panel, header, taken)]
                tabulars = []
                taken = []
                left = room - above
            taken.append(row)
            left -= row.lines
        tabulars.append(layout.tabular(panel, header, taken))
    yield tabulars


class _Layout:
    """Gives a table's columns their widths, and writes its cells within them."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._is_text = table.text_columns()
        self._header, *self._texts = table.lines(spelled_out)
        self._wanted = []  # by column, the width that it takes if there is room
        self._least = []
        for column, heading in enumerate(self._header):
            widths = [_width(row[column], texts[column]) for row, texts in zip(table.rows, self._texts, strict=True)]
            widest = min(max(widths, default=0), WIDEST_TEXT)
            longest_word = max(map(width_of, heading.split()), default=0)
            for_heading = min(max(longest_word, min(width_of(heading), NARROWEST_HEADING)), NARROWEST_TEXT)
            self._wanted.append(max(widest, min(width_of(heading), NARROWEST_TEXT)))
            self._least.append(max(min(widest, NARROWEST_TEXT) if self._is_text[column] else widest, for_heading))

    def panel(self, columns: Sequence[int], room: float) -> Panel:
        """Each column gets the least that it needs. The rest goes to the texts, and then to the headings."""
        widths = {column: self._least[column] for column in columns}
        spare = room - sum(widths.values()) - GAP * (len(widths) - 1)
        fits = spare >= 0
        for is_text in (True, False):
            alike = [column for column in columns if self._is_text[column] == is_text]
            lacking = sum(self._wanted[column] - widths[column] for column in alike)
            if lacking > 0 and spare > 0:
                for column in alike:
                    missing = self._wanted[column] - widths[column]
                    widths[column] = self._wanted[column] - missing * max(1 - spare / lacking, 0)
                spare -= lacking
        gap = min(GAP + max(spare, 0) / len(widths), WIDEST_GAP)
        return Panel(widths, gap, fits)

    def across_the_page(self) -> Iterator[Panel]:
        """Each of the table's own panels, split evenly into as few as fit."""
        keys = range(self._table.keys)
        for columns in self._table.panels or [range(len(self._header))]:
            rest = [column for column in columns if column not in keys]
            for count in range(1, max(len(rest), 1) + 1):
                shares = [rest[n * len(rest) // count : (n + 1) * len(rest) // count] for n in range(count)]
                panels = [self.panel([*keys, *share], PAGE) for share in shares]
                if all(panel.fits for panel in panels):
                    break
            yield from panels

    def header(self, panel: Panel) -> Row:
        return self._row(panel, self._table.header, self._header, "b")

    def rows(self, panel: Panel) -> list[Row]:
        return [self._row(panel, row, texts, "t") for row, texts in zip(self._table.rows, self._texts, strict=True)]

    def tabular(self, panel: Panel, header: Row, rows: Sequence[Row]) -> str:
        sides = "".join(map(self._side, panel.widths))
        body = [r"\hline", header.code, r"\hline", *(row.code for row in rows), r"\hline"]
        spacing = rf"\setlength{{\tabcolsep}}{{{math.floor(50 * panel.gap) / 100}em}}"
        return "\n".join([spacing, rf"\begin{{tabular}}{{@{{}}{sides}@{{}}}}", *body, r"\end{tabular}"])

    def _side(self, column: int) -> str:
        return "l" if self._is_text[column] else "r"

    def _row(self, panel: Panel, cells: Sequence[Cell], texts: Sequence[str], anchor: str) -> Row:
        """`anchor` says whether cells of several lines align at the top or the bottom."""
        written = []
        most_lines = 1
        for column, width in panel.widths.items():
            cell = cells[column]
            if isinstance(cell, Number):
                written.append(_number(cell))
                continue
            lines = _broken(texts[column], width)
            most_lines = max(most_lines, len(lines))
            code = r"\\".join(map(escape, lines))
            if len(lines) > 1:
                code = rf"\begin{{tabular}}[{anchor}]{{@{{}}{self._side(column)}@{{}}}}{code}\end{{tabular}}"
            written.append(code)
        return Row(" & ".join(written) + r" \\", most_lines)


def _number(cell: Number) -> str:
    code = cell.text(r"\textbf{%s}").replace(" ± ", r"$\pm$")
    return re.sub(r"-(?=\d)", "$-$", code)


def _width(cell: Cell, text: str) -> float:
    if not (isinstance(cell, Number) and cell.shown):
        return width_of(text)
    signs = text.count("-") + text.count("±")
    width = width_of(text.replace(" ± ", "").replace("-", "")) + signs * PLUS_MINUS
    if cell.best:
        width += (BOLDER - 1) * width_of(text.split()[0])
    return width


@lru_cache(maxsize=4096)  # a long table repeats its names
def _broken(text: str, width: float) -> list[str]:
    """The text as lines that are no wider than this."""
    if width_of(text) <= width:
        return [text]
    characters = min(len(text), int(3 * width))
    while True:
        lines = [line.replace("\0", " ") for line in textwrap.wrap(NO_BREAK.sub("\0", text), characters)]
        if characters == 1 or all(width_of(line) <= width for line in lines):
            return lines
        characters -= 1

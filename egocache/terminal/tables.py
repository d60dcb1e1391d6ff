"""Rows of text as padded columns."""

from collections.abc import Collection, Sequence

from egocache.terminal.text import printable


def padded(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """A line for each row. The columns numbered in `left` are aligned to the left, and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, cell: str) -> str:
        return cell.ljust(widths[column]) if column in left else cell.rjust(widths[column])

    return ["  ".join(pad(column, cell) for column, cell in enumerate(row)).rstrip() for row in cells]

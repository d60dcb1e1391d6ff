"""Recordings described in Python, as the rows of a manifest. From there on, the manifest's own checks apply."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from numbers import Integral, Real
from typing import Any

from egocache.datasets.manifest.labels import CORNERS
from egocache.datasets.manifest.paths import MEDIA
from egocache.datasets.text import GivenTable, Row
from egocache.errors import EgocacheError

# The columns that may hold a table in place of its file, and those that may hold several names.
TABLE_COLUMNS = {"labels": ("speaker", "start", "end"), "boxes": ("time", "person", *CORNERS)}
LIST_COLUMNS = (*MEDIA, *TABLE_COLUMNS, "tiers")


def as_descriptions(recordings: Any) -> tuple[dict[str, Any], ...]:
    """A copy in which every generator has become a list, since the inputs may be read more than once."""
    if not _is_several(recordings):
        raise EgocacheError(f"recordings is {recordings!r:.60}; give a list with a dict for each recording")
    descriptions = []
    for number, described in enumerate(recordings):
        if not isinstance(described, Mapping):
            raise EgocacheError(f"recordings[{number}] is {described!r:.60}; give a dict such as {{'audio': 'a.wav'}}")
        descriptions.append(described)
    return tuple(map(_with_lists, descriptions))


def _with_lists(described: Mapping[str, Any]) -> dict[str, Any]:
    return {key: list(value) if _is_several(value) else value for key, value in described.items()}


def described_rows(recordings: Sequence[Mapping[str, Any]]) -> Iterator[Row]:
    for number, described in enumerate(recordings):
        row = Row(f"recordings[{number}]", {})
        for key, value in described.items():
            column = str(key).casefold()
            where = f"{row.where}[{key!r}]"
            if column == "channel" and isinstance(value, list):
                row.cells[column] = "|".join(_cell(part, where) for part in value)
            elif column not in LIST_COLUMNS or not isinstance(value, list):
                row.cells[column] = _cell(value, where)
            elif column in TABLE_COLUMNS and not (value and _are_paths(value)):
                row.tables[column] = GivenTable(where, partial(_table_rows, value, TABLE_COLUMNS[column], where))
            elif column in MEDIA and not _are_paths(value):
                raise EgocacheError(f"{where} must name files; to use samples or frames, save them in a file first")
            else:
                parts = (_cell(part, where) for part in value)
                row.lists[column] = list(dict.fromkeys(filter(None, parts)))
                row.cells[column] = "|".join(row.lists[column])
        yield row


def _table_rows(rows: list[Any], columns: tuple[str, ...], table: str) -> Iterator[Row]:
    for number, given in enumerate(rows):
        where = f"{table}[{number}]"
        values = list(given) if _is_several(given) else []
        if isinstance(given, Mapping):
            values = [given[column] for column in columns if column in given]
        if len(values) != len(columns):
            raise EgocacheError(f"{where} is {given!r:.80}; give ({', '.join(columns)}), or a dict with those keys")
        yield Row(where, {column: _cell(value, where) for column, value in zip(columns, values, strict=True)})


def _are_paths(values: list[Any]) -> bool:
    return all(isinstance(value, str | os.PathLike) for value in values)


def _is_several(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _cell(value: Any, where: str) -> str:
    """The value as a CSV file would hold it. None and NaN are empty cells, as they are in pandas."""
    if getattr(value, "ndim", None) == 0:  # one number from NumPy or PyTorch
        value = value.item()
    if value is None or isinstance(value, str | os.PathLike):
        return os.fsdecode(value or "").strip()
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise EgocacheError(f"{where} holds {value!r:.60}; give text, a path or a number")
    if isinstance(value, Integral):
        return str(value)
    return "" if math.isnan(value) else repr(round(float(value), 12))

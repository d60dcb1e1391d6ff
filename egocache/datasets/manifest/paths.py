"""The files that a manifest's cells name."""

import os
import unicodedata
from pathlib import Path

from egocache.datasets.text import Row, Table, as_name
from egocache.errors import EgocacheError
from egocache.recordings import MediaError

MEDIA = ("video", "audio")
MAX_FILES = 1000
LIST_SEPARATORS = "|\n;,"  # the first that a cell holds is the one

_is_file = os.path.isfile  # Path's raises on a name that is too long


def split_list(cell: str) -> list[str]:
    """The distinct parts of a cell that lists several things."""
    separator = next((mark for mark in LIST_SEPARATORS if mark in cell), LIST_SEPARATORS[0])
    parts = (part.strip() for part in cell.split(separator))
    return list(dict.fromkeys(filter(None, parts)))


def listed_paths(row: Row, column: str, folder: Path) -> list[Path]:
    """The paths in a cell, whether or not there are files at them."""
    cell = row.get(column)
    parts = row.lists.get(column) or split_list(cell)
    if cell and column not in row.lists:
        # A file's own name may hold a separator.
        is_one_name = _is_file(_path(cell, folder)) or not all(Path(part).suffix for part in parts)
        if is_one_name:
            parts = [cell]
    if len(parts) > MAX_FILES:
        raise EgocacheError(f"{row.where}: {column} lists {len(parts):,} files; the limit is {MAX_FILES:,}")
    return [_path(part, folder) for part in parts]


def existing_files(row: Row, column: str, folder: Path) -> list[Path]:
    """Missing media costs only its own recording. Any other missing file stops the command."""
    paths = listed_paths(row, column, folder)
    for path in paths:
        if not _is_file(path):
            fault = MediaError if column in MEDIA else EgocacheError
            raise fault(f"{row.where}: {column} names {path}, and there is no such file")
    return paths


def listed_tables(row: Row, column: str, folder: Path) -> list[Table]:
    """The cell's files, or the table that Python gave in their place."""
    if column in row.tables:
        return [row.tables[column]]
    return [*existing_files(row, column, folder)]


def first_media(row: Row, folder: Path) -> list[Path]:
    """The first file of each column. They name the recording, and labels count from their start."""
    paths = [path for column in MEDIA for path in listed_paths(row, column, folder)[:1]]
    if not paths and not row.get("length"):
        raise EgocacheError(f"{row.where}: names neither a video nor an audio file, and gives no length in their place")
    return paths


def has_all_media(row: Row, folder: Path) -> bool:
    return all(_is_file(path) for column in MEDIA for path in listed_paths(row, column, folder))


def _path(text: str, folder: Path) -> Path:
    text = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's raises on "~$a.csv")
    # A Mac stores accents decomposed, and elsewhere that is another name.
    spellings = (text, as_name(text), unicodedata.normalize("NFD", text))
    paths = [folder / spelling for spelling in spellings]
    found = next(filter(_is_file, paths), None)
    return _without_detours(found) if found else paths[0]


def _without_detours(path: Path) -> Path:
    """raw/a.wav for study/../raw/a.wav, unless a link makes that another place."""
    if ".." not in path.parts:
        return path
    plain = Path(os.path.normpath(path))
    folder = path.parent.resolve()
    return plain if plain.parent.resolve() == folder else folder / path.name

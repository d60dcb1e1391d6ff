"""The folder that `prepare` writes: a manifest that belongs to the user, and our note of what we have done."""

import csv
import io
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from egocache.datasets.manifest.paths import MEDIA
from egocache.datasets.manifest.reader import FILE_OR_LENGTH, REQUIRED
from egocache.datasets.text import Row, csv_records, find_header, read_table, read_text
from egocache.errors import EgocacheError
from egocache.files.hashes import hash_file
from egocache.files.outputs import is_as_written
from egocache.files.validation import read_json, refusing, typed
from egocache.files.writing import PARTIAL, replacing, write_atomically
from egocache.store.sources import hash_media
from egocache.terminal.text import FORMULA_STARTS

MANIFEST = "manifest.csv"
NOTE = ".prepared.json"
MADE = {"labels": "labels/{}.csv", "boxes": "boxes/{}.csv", "audio": "sound/{}.wav"}  # by the column that names it
HEADER = ("id", *MEDIA, "labels", "wearer", "split", "group", "boxes", "labels_by", "boxes_by")


class MadeFile(msgspec.Struct):
    by: str
    media: list[str]  # what it was made from
    # An earlier release noted none of these.
    media_hashes: list[str] | None = None
    sha256: str | None = None  # of the file as it was written, which tells whether the user has edited it
    track: int | None = None  # of the sound, for a file that was made from it


class Note(msgspec.Struct):
    ids: dict[str, str] = {}  # by each media file's path within the source folder
    filled: dict[str, list[str]] = {}  # by id: the columns that its row has had, so an empty one was cleared by hand
    made: dict[str, MadeFile] = {}  # by path
    microphones: bool = False  # once sound files were paired as microphones, they stay so
    group_by: str | None = None  # the grouping that was last chosen
    drawn: dict[str, tuple[str, str]] = {}  # by id: the group and the split that its row was given


class StudyFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / MANIFEST
        self.note = Note()
        if (root / NOTE).exists():
            with refusing(f"{root / NOTE}: is damaged, so choose another --out"):
                self.note = typed(read_json(root / NOTE), Note)
        elif os.path.lexists(self.manifest):
            raise EgocacheError(f"{self.manifest}: was not written by `egocache prepare`, so choose another --out")
        if not self.manifest.exists():
            self.note = msgspec.structs.replace(self.note, filled={}, group_by=None, drawn={})

    def save_note(self) -> None:
        write_atomically(self.root / NOTE, msgspec.json.encode(self.note))

    def cell(self, paths: Iterable[Path]) -> str:
        """How the manifest names these files."""
        names = []
        for path in paths:
            name = Path(os.path.relpath(located(path), self.root.resolve())).as_posix()
            if name[0] in FORMULA_STARTS + "~":  # or it would pass for a formula, or for a home folder
                name = f"./{name}"
            names.append(name)
        return "|".join(names)

    def make(self, name: str, by: str, media: Sequence[Path], track: int | None, write: Callable[[Path], None]) -> str:
        """Write a file, unless an earlier run did. Returns what made it."""
        path = self.root / name
        if os.path.lexists(path):
            if name not in self.note.made:
                raise EgocacheError(f"{path}: was not written by `egocache prepare`; move it, or name it in a row")
            return self.note.made[name].by
        cells = [self.cell([source]) for source in dict.fromkeys(media)]
        media_hashes = _hashes(media)
        with replacing(path, self.root / f"{PARTIAL}-file") as partial:
            write(partial)
            # The note comes first, so that a kill can't leave a file of ours that passes for the user's.
            self.note.made[name] = MadeFile(by, cells, media_hashes, hash_file(partial), track)
            self.save_note()
        return by

    def drop_if_outdated(self, name: str, origins: Sequence[Sequence[Path]], track: int | None) -> None:
        """Delete a file that we made, unless it was made from one of these lists of media, as they are now.

        A file that may hold the user's work, or that can't be made again, is left alone and is a fault.
        """
        path = self.root / name
        made = self.note.made.get(name)
        if made is None or not path.is_file():
            return
        made.track = made.track or track
        if made.track == track and any(made.media_hashes == _hashes(media) for media in origins):
            return
        gone = [cell for cell in made.media if not (self.root / cell).exists()]
        if made.sha256 is None:
            reason = "you may have edited it"
        elif not is_as_written(path, {path: made.sha256}):
            reason = "you have edited it"
        elif gone:
            reason = f"{gone[0]} is gone"
        else:
            path.unlink()
            return
        if made.media_hashes is None:
            doubt = "no hash was noted that could show whether that has changed"
        else:
            doubt = "its recording's media has changed since"
        raise EgocacheError(
            f"{path}: was made from {', '.join(made.media)}, and {doubt}. It is left alone because {reason}. "
            "Delete it to have it made again. To keep it, rename it and put the new name in the manifest"
        )

    def rows(self) -> list[Row]:
        if not self.manifest.exists():
            return []
        return list(read_table(self.manifest, REQUIRED, FILE_OR_LENGTH))

    def write(self, changed: Iterable[tuple[Row, dict[str, str]]], added: Sequence[dict[str, str]]) -> None:
        """Set some cells of `rows()` and add rows. The user's other cells, lines and delimiter stay as they are."""
        delimiter, header_number, lines = self._lines()
        header = lines[header_number]
        edits = [(lines[_line_number(row)], cells) for row, cells in changed if cells]
        last_number = max(lines)
        for number, cells in enumerate(added, last_number + 1):
            lines[number] = []
            edits.append((lines[number], cells))
        if not edits:
            return
        for line, cells in edits:
            for column, text in cells.items():
                place = _column_place(header, column)
                _pad(line, place + 1)
                line[place] = text
        for number, line in lines.items():
            if number > header_number:  # the lines above are a title
                _pad(line, len(header))
        write_atomically(self.manifest, as_csv(lines.values(), delimiter))

    def _lines(self) -> tuple[str, int, dict[int, list[str]]]:
        """The delimiter, the header's line, and every row's cells by the line on which the row starts."""
        text = read_text(self.manifest) if self.manifest.exists() else ",".join(HEADER)
        delimiter, header, _ = find_header(self.manifest, text, REQUIRED)
        records = csv_records(self.manifest, text, delimiter)
        lines = {record.number: record.cells for record in records if record.cells}
        return delimiter, header.number, lines


def _line_number(row: Row) -> int:
    return int(row.where.rpartition(" ")[2])


def _column_place(header: list[str], column: str) -> int:
    """Where the column is. The header gains it if need be."""
    columns = [name.strip().casefold() for name in header]
    if column in columns:
        return columns.index(column)
    header.append(column)
    return len(columns)


def _pad(line: list[str], length: int) -> None:
    line += [""] * (length - len(line))


def as_csv(rows: Iterable[Sequence[object]], delimiter: str = ",") -> bytes:
    """Excel takes a file for UTF-8 only if it starts with a byte order mark."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
    text = buffer.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def located(path: Path) -> Path:
    """One spelling for each place. A link to a file keeps its own name, by which it was paired."""
    return path.parent.resolve() / path.name


def _hashes(media: Sequence[Path]) -> list[str]:
    return [hash_media(path) for path in dict.fromkeys(media)]

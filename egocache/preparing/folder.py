"""The folder that `prepare` writes: a manifest that belongs to the user, and our note of what we have done."""

import csv
import hashlib
import io
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from egocache.datasets.manifest.reader import FILE_OR_LENGTH, MEDIA, REQUIRED
from egocache.datasets.text import Row, csv_records, find_header, read_table, read_text
from egocache.errors import EgocacheError
from egocache.files.validation import read_json, refusing, typed
from egocache.files.writing import PARTIAL, write_atomically
from egocache.store.sources import hash_media

MANIFEST, NOTE = "manifest.csv", ".prepared.json"
MADE = {"labels": "labels/{}.csv", "boxes": "boxes/{}.csv", "audio": "sound/{}.wav"}  # by the column that names it
HEADER = ("id", *MEDIA, "labels", "wearer", "split", "group", "boxes", "labels_by", "boxes_by")
FORMULA = "=+-@"  # a spreadsheet runs a cell that starts with one of these
SAMPLED_BYTES = 2**16


class MadeFile(msgspec.Struct):
    by: str
    media: list[str]  # what it was made from
    fingerprint: str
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
        self.root, self.manifest, self.note = root, root / MANIFEST, Note()
        if (root / NOTE).exists():
            with refusing(f"{root / NOTE}: is damaged, so choose another --out"):
                self.note = typed(read_json(root / NOTE), Note)
        elif os.path.lexists(self.manifest):
            raise EgocacheError(f"{self.manifest}: was not written by `egocache prepare`, so choose another --out")
        if not self.manifest.exists():
            self.note = msgspec.structs.replace(self.note, filled={}, group_by=None, drawn={})

    def save_note(self) -> None:
        write_atomically(self.root / NOTE, msgspec.json.encode(self.note), self.root)

    def cell(self, paths: Iterable[Path]) -> str:
        """How the manifest names these files."""
        names = (Path(os.path.relpath(located(path), self.root.resolve())).as_posix() for path in paths)
        return "|".join("./" * (name[0] in FORMULA + "~") + name for name in names)

    def make(self, name: str, by: str, media: Sequence[Path], track: int | None, write: Callable[[Path], None]) -> str:
        """Write a file, unless an earlier run did. Returns what made it."""
        path, scratch = self.root / name, self.root / f"{PARTIAL}-file"
        if os.path.lexists(path):
            if not (earlier := self.note.made.get(name)):
                raise EgocacheError(f"{path}: was not written by `egocache prepare`; move it, or name it in a row")
            return earlier.by
        media = list(dict.fromkeys(media))
        hashes = list(map(hash_media, media))
        made = MadeFile(by, [self.cell([source]) for source in media], _fingerprint(media), hashes, track=track)
        try:
            scratch.unlink(missing_ok=True)
            write(scratch)
            made.sha256 = _sha256(scratch)
            self.note.made[name] = made
            self.save_note()
            path.parent.mkdir(exist_ok=True)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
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
        if made.track == track and any(self._is_from(made, list(dict.fromkeys(media))) for media in origins):
            return
        gone = [cell for cell in made.media if not (self.root / cell).exists()]
        if made.sha256 is None:
            reason = "you may have edited it"
        elif made.sha256 != _sha256(path):
            reason = "you have edited it"
        elif gone:
            reason = f"{gone[0]} is gone"
        else:
            path.unlink()
            return
        raise EgocacheError(
            f"{path}: was made from {', '.join(made.media)}, and its recording's media has changed since. It is left "
            f"alone because {reason}. Delete it to have it made again. To keep it, rename it and put the new name in "
            "the manifest"
        )

    def _is_from(self, made: MadeFile, media: Sequence[Path]) -> bool:
        hashes = list(map(hash_media, media))
        if made.media_hashes is None and made.fingerprint == _fingerprint(media):
            made.media_hashes = hashes  # so that any later change is seen
        return made.media_hashes == hashes

    def rows(self) -> list[Row]:
        if not self.manifest.exists():
            return []
        return list(read_table(self.manifest, REQUIRED, FILE_OR_LENGTH))

    def write(self, changed: Iterable[tuple[Row, dict[str, str]]], added: Sequence[dict[str, str]]) -> None:
        """Set some cells of `rows()` and add rows. The user's other cells, lines and delimiter stay as they are."""
        delimiter, top, lines = self._lines()
        header = lines[top]
        edits = [(lines[int(row.where.rpartition(" ")[2])], cells) for row, cells in changed if cells]
        edits += [(lines.setdefault(-number, []), cells) for number, cells in enumerate(added, 1)]
        for line, cells in edits:
            for column, text in cells.items():
                if column not in (columns := [name.strip().casefold() for name in header]):
                    header.append(column)
                place = [*columns, column].index(column)
                line += [""] * (place + 1 - len(line))
                line[place] = text
        if edits:
            for line in (line for number, line in lines.items() if not 0 < number < top):
                line += [""] * (len(header) - len(line))
            write_atomically(self.manifest, as_csv(lines.values(), delimiter), self.root)

    def _lines(self) -> tuple[str, int, dict[int, list[str]]]:
        """The delimiter, the header's line, and every row's cells by the line on which the row starts."""
        text = read_text(self.manifest) if self.manifest.exists() else ",".join(HEADER)
        delimiter, top, _ = find_header(self.manifest, text, REQUIRED)
        records = csv_records(self.manifest, text, delimiter)
        return delimiter, top.number, {each.number: each.cells for each in records if each.cells}


def as_csv(rows: Iterable[Sequence[object]], delimiter: str = ",") -> bytes:
    """Excel takes a file for UTF-8 only if it starts with a byte order mark."""
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")


def located(path: Path) -> Path:
    """One spelling for each place. A link to a file keeps its own name, by which it was paired."""
    return path.parent.resolve() / path.name


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fingerprint(paths: Sequence[Path]) -> str:
    """Of the sizes and a piece from the middle, which is all that an earlier release's note has."""
    found = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            file.seek((size := path.stat().st_size) // 2)
            found.update(b"%d" % size + file.read(SAMPLED_BYTES))
    return found.hexdigest()[:16]

"""Which files in a folder belong to one recording, going by their names."""

import mimetypes
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from egocache.datasets.manifest.labels import CORNERS, TABLES, TIERED
from egocache.datasets.text import NoHeaderError, as_name, read_table
from egocache.errors import EgocacheError
from egocache.media.probe import first_video, open_media
from egocache.recordings import MediaError
from egocache.terminal.wording import is_media

SEPARATORS = re.compile(r"[-_. ]+")
HEADERS = {"labels": ("speaker", "start", "end"), "boxes": ("time", "person", *CORNERS)}
# Python's own table of types lacks these, and not every system adds them.
MORE_MEDIA = (".m2ts", ".m4v", ".mxf", ".ts", ".flv", ".wmv", ".w64", ".caf", ".wma")
PREFERRED = (".wav", ".flac", *reversed(TIERED), ".rttm")  # among files of one name and kind


@dataclass
class Paired:
    """One recording's files."""

    name: str
    folder: Path
    files: dict[str, list[Path]] = field(default_factory=dict)  # by the manifest's column
    microphones: dict[str, Path] = field(default_factory=dict)  # by person
    twins: list[Path] = field(default_factory=list)  # its media again, in other formats

    @property
    def media(self) -> list[Path]:
        return [*self.files.get("video", ()), *self.files.get("audio", ()), *self.microphones.values(), *self.twins]


class Pairing:
    """The recordings under a folder, and why each other file is left out.

    With `microphones`, a sound file called NAME_PERSON is that person's microphone in the recording NAME.
    """

    def __init__(self, source: Path, microphones: bool) -> None:
        self.left_out: dict[Path, str] = {}
        self._by_name: dict[str, list[Paired]] = defaultdict(list)
        self._folders: set[Path] = set()  # those with recordings of their own, whose files pair with no others
        kinds: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(self._walk(source), key=_preference):
            try:
                kinds[_kind(path)].append(path)
            except EgocacheError as error:
                self.left_out[path] = str(error).removeprefix(f"{path}: ")
        for path in kinds["video"]:
            self._add_media("video", path, self._beside(path.stem, path))
        self._folders = {path.parent for path in kinds["video"]}
        self._add_sounds(kinds["audio"], microphones)
        self.recordings = [each for named in self._by_name.values() for each in named]
        self.recordings.sort(key=lambda each: (each.folder, each.name))
        self._folders |= {each.folder for each in self.recordings}
        for column in HEADERS:
            self._add_annotations(column, kinds[column])

    def _walk(self, source: Path) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self.left_out[Path(error.filename)] = f"can't be read: {error.strerror}"

        visited = set()
        for folder, folders, files in os.walk(source, onerror=unreadable, followlinks=True):
            if (real := Path(folder).resolve()) in visited or real in source.resolve().parents:
                self.left_out[Path(folder)] = "is a link to a folder that is already read, or that holds this one"
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (Path(folder, name) for name in files if not name.startswith((".", "~$")))

    def _beside(self, name: str, path: Path) -> Paired:
        """The recording of this name in the file's own folder, which is begun if there is none."""
        named = self._by_name[_key(name)]
        if not (found := next((each for each in named if each.folder == path.parent), None)):
            named.append(found := Paired(name, path.parent))
        return found

    def _nearest(self, name: str, path: Path) -> Paired | None:
        """The recording of this name that shares the most folders with the file, unless two are equally near."""
        named = self._by_name.get(_key(name), [])
        if (beside := [each for each in named if each.folder == path.parent]) or path.parent in self._folders:
            return next(iter(beside), None)
        for folder in path.parents:
            if near := [each for each in named if each.folder.is_relative_to(folder)]:
                near = [each for each in near if each.folder.name == path.parent.name] or near
                return None if near[1:] else near[0]
        return None

    def _add_media(self, column: str, path: Path, recording: Paired) -> None:
        if (first := recording.files.setdefault(column, [path])[0]) != path:
            recording.twins.append(path)
            self.left_out[path] = f"{first.name} has the same name, and is used"

    def _add_sounds(self, paths: list[Path], microphones: bool) -> None:
        owners, rest = {path: self._nearest(path.stem, path) for path in paths}, []
        for path in sorted(paths, key=lambda path: path.parent not in self._folders):
            owner = owners[path]
            if owner and owner.files.get("audio", [path])[0].parent == path.parent:
                self._add_media("audio", path, owner)
            else:
                rest.append(path)
        if microphones:
            rest = self._add_microphones(rest)
        for path in rest:
            self._add_media("audio", path, self._beside(path.stem, path))

    def _add_microphones(self, paths: list[Path]) -> list[Path]:
        """Returns the files that are nobody's microphone."""
        begun = {(path.parent, _key(name)) for path in paths for name, _ in _cuts(path.stem)}
        for path in (whole := [path for path in paths if (path.parent, _key(path.stem)) in begun]):
            self._add_media("audio", path, self._beside(path.stem, path))
        rest, owners = [], {path: self._owner(path) for path in paths if path not in whole}
        cuts = {path: cut for path in owners if not owners[path] and (cut := next(_cuts(path.stem), None))}
        sharing = Counter((path.parent, _key(name)) for path, (name, _) in cuts.items())
        for path, owner in owners.items():
            if (cut := cuts.get(path)) and sharing[path.parent, _key(cut[0])] > 1:
                owner = self._beside(cut[0], path), cut[1]
            if not owner:
                rest.append(path)
            elif (first := owner[0].microphones.setdefault(owner[1], path)) != path:
                self.left_out[path] = f"{first.name} has the same name, and is used"
        return rest

    def _owner(self, path: Path) -> tuple[Paired, str] | None:
        """The recording with the longest name that the file's name begins with, and the rest of the file's name."""
        return next(((found, rest) for name, rest in _cuts(path.stem) if (found := self._nearest(name, path))), None)

    def _add_annotations(self, column: str, paths: list[Path]) -> None:
        exact = {path: self._nearest(path.stem, path) for path in paths}
        for path in sorted(paths, key=lambda path: (not exact[path], path.parent not in self._folders)):
            recording, rest = (whole, "") if (whole := exact[path]) else self._owner(path) or (None, "")
            # lunch_2.rttm is more likely the labels of a missing lunch_2.mp4 than a part of those of lunch.mp4.
            if not recording or rest[:1].isdigit():
                self.left_out[path] = "its name doesn't single out a recording"
                continue
            taken = recording.files.setdefault(column, [])
            # Each speaker may have a label file.
            if taken and (column == "boxes" or exact[taken[0]] or taken[0].suffix.lower() != path.suffix.lower()):
                self.left_out[path] = f"{taken[0].name} already gives the {column} of {recording.name}"
            else:
                taken.append(path)


def _key(name: str) -> str:
    return as_name(name).casefold().strip()


def _cuts(stem: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name in two at a separator, the latest first."""
    marks = [mark for mark in SEPARATORS.finditer(stem) if mark.start() and mark.end() < len(stem)]
    return ((stem[: mark.start()], stem[mark.end() :]) for mark in reversed(marks))


def _preference(path: Path) -> tuple[int, Path]:
    return (*PREFERRED, path.suffix.lower()).index(path.suffix.lower()), path


def _kind(path: Path) -> str:
    """The manifest's column for this file."""
    suffix = path.suffix.lower()
    if re.search(r"[\\\x00-\x1f\ud800-\udfff]", str(path.as_posix())):
        raise EgocacheError("a manifest can't hold its name; rename it")
    if is_media(path) or suffix in MORE_MEDIA:
        return "video" if _has_picture(path) else "audio"
    if suffix not in (".rttm", *TIERED, *TABLES):
        raise EgocacheError("is not video, sound, labels or boxes")
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise EgocacheError("can't be read")
    if suffix not in TABLES:
        return "labels"
    for column, header in HEADERS.items():
        try:
            next(read_table(path, [(name,) for name in header]), None)
        except NoHeaderError:
            continue
        except EgocacheError as error:
            if not str(error).startswith(f"{path}, line"):  # a bad row is reported with its recording
                raise
        return column
    raise EgocacheError(f"has neither the header {' nor '.join(','.join(each) for each in HEADERS.values())}")


def _has_picture(path: Path) -> bool:
    """A file that can't be opened is judged by its name, so that its fault is reported with its recording."""
    try:
        if path.is_file():
            with open_media(path) as media:
                return first_video(media) is not None
    except MediaError:
        pass
    return not (mimetypes.guess_type(path.name)[0] or "").startswith("audio/") and path.suffix.lower() != ".flac"

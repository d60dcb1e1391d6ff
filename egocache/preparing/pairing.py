"""Which files in a folder belong to one recording, going by their names."""

import mimetypes
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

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
UNWRITABLE = re.compile(r"[\\\x00-\x1f\ud800-\udfff]")  # a manifest can't hold a path with one of these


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


class Owner(NamedTuple):
    """The recording whose name begins a file's name."""

    recording: Paired
    rest: str  # of the file's name, such as the person in NAME_PERSON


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
        self.recordings = [recording for named in self._by_name.values() for recording in named]
        self.recordings.sort(key=lambda recording: (recording.folder, recording.name))
        self._folders |= {recording.folder for recording in self.recordings}
        for column in HEADERS:
            self._add_annotations(column, kinds[column])

    def _walk(self, source: Path) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self.left_out[Path(error.filename)] = f"can't be read: {error.strerror}"

        visited = set()
        for folder, folders, files in os.walk(source, onerror=unreadable, followlinks=True):
            real = Path(folder).resolve()
            if real in visited or real in source.resolve().parents:
                self.left_out[Path(folder)] = "is a link to a folder that is already read, or that holds this one"
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (Path(folder, name) for name in files if not name.startswith((".", "~$")))

    def _beside(self, name: str, path: Path) -> Paired:
        """The recording of this name in the file's own folder, which is begun if there is none."""
        named = self._by_name[_key(name)]
        for recording in named:
            if recording.folder == path.parent:
                return recording
        named.append(Paired(name, path.parent))
        return named[-1]

    def _nearest(self, name: str, path: Path) -> Paired | None:
        """The recording of this name that shares the most folders with the file, unless two are equally near."""
        named = self._by_name.get(_key(name), [])
        for recording in named:
            if recording.folder == path.parent:
                return recording
        if path.parent in self._folders:
            return None
        for folder in path.parents:
            near = [recording for recording in named if recording.folder.is_relative_to(folder)]
            if near:
                nearest = [recording for recording in near if recording.folder.name == path.parent.name] or near
                return nearest[0] if len(nearest) == 1 else None
        return None

    def _add_media(self, column: str, path: Path, recording: Paired) -> None:
        first = recording.files.setdefault(column, [path])[0]
        if first != path:
            recording.twins.append(path)
            self.left_out[path] = f"{first.name} has the same name, and is used"

    def _add_sounds(self, paths: list[Path], microphones: bool) -> None:
        owners = {path: self._nearest(path.stem, path) for path in paths}
        rest = []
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
        # A file whose whole name begins the name of another beside it is the recording's own sound.
        beginnings = {(path.parent, _key(name)) for path in paths for name, _ in _cuts(path.stem)}
        whole = [path for path in paths if (path.parent, _key(path.stem)) in beginnings]
        for path in whole:
            self._add_media("audio", path, self._beside(path.stem, path))
        owners = {path: self._owner(path) for path in paths if path not in whole}

        # Files without an owner make a recording of their own if their names differ only in the last part.
        last_cuts = {}
        for path, owner in owners.items():
            cut = next(_cuts(path.stem), None)
            if cut and not owner:
                last_cuts[path] = cut
        sharing = Counter((path.parent, _key(name)) for path, (name, _) in last_cuts.items())
        for path, (name, person) in last_cuts.items():
            if sharing[path.parent, _key(name)] > 1:
                owners[path] = Owner(self._beside(name, path), person)

        for path, owner in owners.items():
            if owner:
                first = owner.recording.microphones.setdefault(owner.rest, path)
                if first != path:
                    self.left_out[path] = f"{first.name} has the same name, and is used"
        return [path for path, owner in owners.items() if not owner]

    def _owner(self, path: Path) -> Owner | None:
        """The recording with the longest name that the file's name begins with."""
        for name, rest in _cuts(path.stem):
            recording = self._nearest(name, path)
            if recording:
                return Owner(recording, rest)
        return None

    def _add_annotations(self, column: str, paths: list[Path]) -> None:
        exact = {path: self._nearest(path.stem, path) for path in paths}
        for path in sorted(paths, key=lambda path: (not exact[path], path.parent not in self._folders)):
            namesake = exact[path]
            owner = Owner(namesake, "") if namesake else self._owner(path)
            # lunch_2.rttm is more likely the labels of a missing lunch_2.mp4 than a part of those of lunch.mp4.
            if not owner or owner.rest[:1].isdigit():
                self.left_out[path] = "its name doesn't single out a recording"
                continue
            recording = owner.recording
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
    suffix = path.suffix.lower()
    rank = PREFERRED.index(suffix) if suffix in PREFERRED else len(PREFERRED)
    return rank, path


def _kind(path: Path) -> str:
    """The manifest's column for this file."""
    suffix = path.suffix.lower()
    if UNWRITABLE.search(path.as_posix()):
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
    headers = " nor ".join(",".join(header) for header in HEADERS.values())
    raise EgocacheError(f"has neither the header {headers}")


def _has_picture(path: Path) -> bool:
    """A file that can't be opened is judged by its name, so that its fault is reported with its recording."""
    try:
        if path.is_file():
            with open_media(path) as media:
                return first_video(media) is not None
    except MediaError:
        pass
    kind = mimetypes.guess_type(path.name)[0] or ""
    return not kind.startswith("audio/") and path.suffix.lower() != ".flac"

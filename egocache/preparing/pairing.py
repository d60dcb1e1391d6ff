"""Which files in a folder belong to one recording."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from egocache.datasets.manifest.labels import TIERED
from egocache.errors import EgocacheError
from egocache.preparing import exports
from egocache.preparing.clues import Clues
from egocache.preparing.kinds import is_named_as_media, kind_of
from egocache.preparing.microphone_sets import MicrophoneSet, find_sets, is_general, is_one_person
from egocache.preparing.names import SEPARATORS, name_key

PREFERRED = (".wav", ".flac", *reversed(TIERED), ".rttm")  # among files of one name and kind
MIX = re.compile(r"mix|mixed|mixdown|master|combined|merged|room")  # in the place of a person's name


@dataclass
class Paired:
    """One recording's files."""

    name: str
    folder: Path
    files: dict[str, list[Path]] = field(default_factory=dict)  # by the manifest's column
    microphones: dict[str, Path] = field(default_factory=dict)  # by person
    twins: list[Path] = field(default_factory=list)  # its media again, in other formats
    doubt: str = ""  # why its files can't be paired for certain, which makes it a fault

    @property
    def media(self) -> list[Path]:
        return [*self.files.get("video", ()), *self.files.get("audio", ()), *self.microphones.values(), *self.twins]


class Owner(NamedTuple):
    """The recording whose name is a part of a file's name."""

    recording: Paired
    rest: str  # of the file's name, such as the person in NAME_PERSON


class Pairing:
    """The recordings under a folder, and why each other file is left out.

    With `microphones`, sound files that differ only in a person's name are the microphones of one recording.
    """

    def __init__(self, source: Path, microphones: bool) -> None:
        self.left_out: dict[Path, str] = {}
        self._source = source
        self._clues = Clues(listens=True)
        self._by_folder: dict[Path, list[Paired]] = defaultdict(list)
        self._by_name: dict[str, list[Paired]] = defaultdict(list)
        self._folders: set[Path] = set()  # those with recordings of their own, whose files pair with no others
        kinds: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(self._walk(source), key=_preference):
            try:
                kinds[kind_of(path)].append(path)
            except EgocacheError as error:
                self.left_out[path] = str(error).removeprefix(f"{path}: ")
        self._add_videos(kinds["video"])
        self._folders = set(self._by_folder)
        self._labelled = {name_key(path.stem) for path in kinds["labels"]}
        from_zoom = list(filter(exports.is_zoom_microphone, kinds["audio"]))
        self._add_sounds([path for path in kinds["audio"] if not exports.is_zoom_microphone(path)], microphones)
        self._add_zoom_microphones(from_zoom)
        self.recordings = [recording for beside in self._by_folder.values() for recording in beside]
        self.recordings.sort(key=lambda recording: (recording.folder, recording.name))
        self._folders |= {recording.folder for recording in self.recordings}
        for column in ("labels", "boxes"):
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
        named = self._by_name[name_key(name)]
        for recording in named:
            if recording.folder == path.parent:
                return recording
        named.append(Paired(name, path.parent))
        self._by_folder[path.parent].append(named[-1])
        return named[-1]

    def _nearest(self, name: str, path: Path) -> Paired | None:
        """The recording of this name that shares the most folders with the file, unless two are equally near."""
        named = self._by_name.get(name_key(name), [])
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

    def _add_videos(self, paths: list[Path]) -> None:
        in_folder = defaultdict(list)
        for path in paths:
            in_folder[path.parent].append(path)
        for path in paths:
            original = exports.exported_from(path)
            if exports.is_eye_video(path, in_folder[path.parent]):
                self.left_out[path] = "by its name it is an eye tracker's video of the eyes"
            elif original and original in in_folder[original.parent]:
                self.left_out[path] = f"is an eye tracker's export of {original}"
            else:
                recording = self._beside(path.stem, path)
                self._add_media("video", path, recording)
                other_name = exports.other_name(path.stem)
                if other_name:
                    self._by_name[name_key(other_name)].append(recording)

    def _videos_in(self, folder: Path) -> list[Paired]:
        return [recording for recording in self._by_folder[folder] if "video" in recording.files]

    def _video_of(self, sound: Path) -> Paired | None:
        namesake = self._nearest(sound.stem, sound)
        if namesake:
            return namesake
        videos = [recording.name for recording in self._videos_in(sound.parent)]
        name = exports.video_of_sound(sound.stem, videos)
        return self._beside(name, sound) if name else None

    def _add_sounds(self, paths: list[Path], microphones: bool) -> None:
        owners = {path: self._video_of(path) for path in paths}
        if microphones:
            # ann/lunch.wav and bo/lunch.wav may be microphones, and not the sound of lunch.mp4.
            away = {path: owner for path, owner in owners.items() if owner and owner.folder != path.parent}
            claims = Counter(id(owner) for owner in away.values())
            contested = {path for path, owner in away.items() if claims[id(owner)] > 1}
            taken = self._add_microphones([path for path in paths if not owners[path] or path in contested])
            paths = [path for path in paths if path not in taken]
        for path in sorted(paths, key=lambda path: path.parent not in self._folders):
            owner = owners[path]
            if not owner or owner.files.get("audio", [path])[0].parent != path.parent:
                owner = self._beside(path.stem, path)
            self._add_media("audio", path, owner)

    def _add_microphones(self, paths: list[Path]) -> set[Path]:
        """Returns the files that were placed."""
        # A file whose whole name is a part of the name of another beside it is the recording's own sound.
        parts = {(path.parent, name_key(name)) for path in paths for name, _ in _either_end(path.stem)}
        whole = {path for path in paths if (path.parent, name_key(path.stem)) in parts}
        whole |= {path for path in paths if name_key(path.stem) == name_key(path.parent.name)}
        for path in filter(whole.__contains__, paths):
            self._add_media("audio", path, self._beside(path.stem, path))
        owners = {path: self._wearer_of(path) for path in paths if path not in whole}

        unowned = [path for path, owner in owners.items() if not owner]
        named_folders = {path.parent for path in unowned if self._named_like(path.parent)}
        found = list(filter(self._is_wanted, find_sets(unowned, self._source, self._clues, named_folders)))
        for group in found:
            recording = self._recording_of(group, found)
            recording.doubt = recording.doubt or group.doubt
            owners.update({path: Owner(recording, person) for path, person in group.people().items()})
        # A set's name may be found in another file's, as that of lunch_Ann and lunch_Bo is in Cy_lunch.
        owners = {path: owner or self._wearer_of(path) for path, owner in owners.items()}

        for path, owner in owners.items():
            if owner:
                self._add_microphone(path, owner)
        return whole | {path for path, owner in owners.items() if owner}

    def _add_microphone(self, path: Path, owner: Owner) -> None:
        if MIX.fullmatch(name_key(owner.rest)):
            self._add_media("audio", path, owner.recording)
            return
        first = owner.recording.microphones.setdefault(owner.rest, path)
        if first == path:
            return
        if first.with_suffix("") == path.with_suffix(""):
            self.left_out[path] = f"{first.name} has the same name, and is used"
        else:
            owner.recording.twins.append(path)
            owner.recording.doubt = f"{first} and {path} both seem to be the microphone of {owner.rest}"

    def _wearer_of(self, path: Path) -> Owner | None:
        """The recording whose name begins or ends the file's name."""
        for name, person in _either_end(path.stem):
            recording = self._home(name, path)
            if recording and is_one_person(person):
                return Owner(recording, person)
        return None

    def _home(self, name: str, path: Path) -> Paired | None:
        """The nearest recording of this name, unless it is just microphones in another folder."""
        recording = self._nearest(name, path)
        return recording if recording and (recording.files or recording.folder == path.parent) else None

    def _named_like(self, folder: Path) -> Paired | None:
        """The recording that has the folder's name, and lies in it or beside it."""
        named = self._by_name.get(name_key(folder.name), [])
        return next((recording for recording in named if recording.folder in (folder, folder.parent)), None)

    def _is_wanted(self, group: MicrophoneSet) -> bool:
        """Files that share only a folder are recordings, if each has its own labels."""
        return bool(group.name) or not all(name_key(path.stem) in self._labelled for path in group.cuts)

    def _recording_of(self, group: MicrophoneSet, found: list[MicrophoneSet]) -> Paired:
        """Microphones without a name of their own take their folder's, or join the one video that is there."""
        folder = group.first.folder
        if group.name:
            return self._home(group.name, folder / group.name) or self._beside(group.name, folder / group.name)
        if folder != self._source and is_general(folder.name) and not self._videos_in(folder):
            neighbours = [other for other in found if other.first.folder.parent == folder.parent]
            if len(neighbours) == 1:
                folder = folder.parent
        namesake = self._named_like(folder)
        if namesake and not namesake.microphones:
            return namesake
        videos = self._videos_in(folder)
        if len(videos) == 1 and not videos[0].microphones:
            if not any(self._clues.are_of_one_time([videos[0].media[0], path]) for path in group.cuts):
                video = videos[0].media[0]
                videos[0].doubt = f"the microphones in {group.first.folder} lack the name, length and sound of {video}"
            return videos[0]
        name = folder.resolve().name if folder == self._source else folder.name
        return self._beside(name, folder / name)

    def _add_zoom_microphones(self, paths: list[Path]) -> None:
        above = {path: path.parent if path.parent == self._source else path.parent.parent for path in paths}
        known = {folder: [recording.name for recording in self._by_folder[folder]] for folder in above.values()}
        people = Counter(above.values())
        for path, folder in above.items():
            name, person = exports.zoom_owner(path, known[folder], people[folder])
            recording = self._beside(name or folder.resolve().name, folder / path.name)
            if name is None and known[folder]:
                recording.doubt = f"the name of {path} doesn't say which recording in {folder} it belongs to"
            self._add_microphone(path, Owner(recording, person))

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


def _cuts(stem: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name in two at a separator, the latest first."""
    marks = [mark for mark in SEPARATORS.finditer(stem) if mark.start() and mark.end() < len(stem)]
    return ((stem[: mark.start()], stem[mark.end() :]) for mark in reversed(marks))


def _either_end(stem: str) -> Iterator[tuple[str, str]]:
    """Each way to read a name as a recording's and a person's. The recording comes first, and is long, if it can."""
    cuts = list(_cuts(stem))
    yield from cuts
    yield from ((name, person) for person, name in reversed(cuts) if not name.isdecimal())


def _preference(path: Path) -> tuple[int, bool, Path]:
    suffix = path.suffix.lower()
    rank = PREFERRED.index(suffix) if suffix in PREFERRED else len(PREFERRED)
    return rank, not is_named_as_media(path), path

"""Which recordings must stay in one split. Where names leave a doubt they stay together, since a leak is worse."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from egocache.preparing.clues import Clues
from egocache.preparing.microphone_sets import find_sets
from egocache.preparing.names import DATE, KIND_FOLDER, SEPARATORS, SESSION_WORD, tokens_of
from egocache.preparing.pairing import Paired
from egocache.recordings import MediaError, ami_series
from egocache.store.sources import hash_media

AMI_MEETING = re.compile(r"(?:ES|IS|TS|EN|IB|IN)\d{4}[a-z]?(?![^\W_])")
GOPRO_VIDEO = re.compile(r"(?:GOPR|G[HLPSX]\d\d)(\d{4})(?!\d)", re.IGNORECASE)  # the chapter comes before the number
# What follows one of these words only tells the parts of a session apart.
PART_WORD = re.compile(
    r"(part|pt|chapter|clip|segment|seg|chunk|take|cam|camera|mic|channel|track)[a-z]?|ch|tr|lr|copy"
)
FORMAT_WORD = re.compile(r"audio|video|raw|synced|cfr")  # these tell apart the files of one person or device
ROMAN_NUMBER = re.compile(r"x{0,3}(ix|iv|v?i{0,3})")


class Place(NamedTuple):
    """Where a recording lies under the source."""

    id: str
    name: str
    folders: tuple[str, ...]


def _session_marks(place: Place) -> list[str]:
    folder = next((name for name in place.folders if not KIND_FOLDER.fullmatch(name.casefold())), None)
    if folder is None:
        return [_session_name(place.name, is_folder=False)]
    # Every session's folder may hold a world.mp4, so only a name that is known to be unique reaches across folders.
    marks = [_session_name(folder, is_folder=True)]
    known = _known_session(place.name)
    if known:
        marks.append(known)
    return marks


# For each --group-by, a recording's marks. Recordings that share a mark are one group.
GROUPINGS: dict[str, Callable[[Place], list[str]]] = {
    "session": _session_marks,
    "recording": lambda place: [place.id],
    "folder": lambda place: [place.folders[0] if place.folders else place.id],
    "prefix": lambda place: [SEPARATORS.split(place.name)[0] or place.id],
}


def find_groups(recordings: Mapping[str, Paired], source: Path, group_by: str) -> dict[str, str]:
    """The name of each recording's group, by id."""
    places = [Place(id, paired.name, paired.folder.relative_to(source).parts) for id, paired in recordings.items()]
    marks = {place.id: GROUPINGS[group_by](place) for place in places}
    links = [(listed[0], mark) for listed in marks.values() for mark in listed]
    links += [(marks[one][0], marks[other][0]) for one, other in _identical(recordings)]
    if group_by == "session":
        links += _longer_names(places, marks)
        links += [(marks[one][0], marks[other][0]) for one, other in _one_for_each_person(recordings, source)]
    joined = _Joined()
    for one, other in links:
        joined.join(one, other)
    return {id: joined.name_of(listed[0]) for id, listed in marks.items()}


def _known_session(name: str) -> str | None:
    meeting = AMI_MEETING.match(name)
    if meeting:
        return ami_series(meeting[0])
    video = GOPRO_VIDEO.match(name)
    return f"GoPro {video[1]}" if video else None


def _session_name(name: str, is_folder: bool) -> str:
    """A name without whatever may count parts, people or devices: "talk" for talk_01, talk-part2 and talk (3)."""
    known = _known_session(name)
    if known:
        return known
    dates = ["-".join(date) for date in DATE.findall(name)]
    tokens = tokens_of(DATE.sub(" ", name))
    if is_folder and not dates and all(token.isdecimal() for token in tokens):
        return name  # a recorder's 000, 001 and so on
    # meeting_01.wav may be a part of the meeting. A folder meeting_01, or meeting_01_part2.wav, is of the first one.
    words: list[str] = []
    numbered = False  # an earlier number tells its files apart, as in s01_meeting1
    previous_tokens = ["", *tokens]
    next_tokens = [*tokens[1:], ""]
    for before, token, after in zip(previous_tokens, tokens, next_tokens, strict=False):
        if words and PART_WORD.fullmatch(token):
            break
        if token.isdecimal() or (words and ROMAN_NUMBER.fullmatch(token)):
            if SESSION_WORD.fullmatch(before) and (is_folder or numbered or PART_WORD.fullmatch(after)):
                words.append(token.lstrip("0") or "0")
            numbered = True
        elif len(token) > 1 or not words or (is_folder and not before.isdecimal()):  # talk_a and talk1b are parts too
            words.append(token)
    words = [word for word in words if not FORMAT_WORD.fullmatch(word)] or words
    return " ".join([*words, *dates]) or "numbered"


def _longer_names(places: list[Place], marks: Mapping[str, list[str]]) -> Iterator[tuple[str, str]]:
    """Link lunch_edited to lunch, and meeting1_part2 to meeting1: one whole name begins the other."""
    by_name: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for place in places:
        if all(KIND_FOLDER.fullmatch(name.casefold()) for name in place.folders):
            by_name[tuple(tokens_of(place.name))].append(marks[place.id][0])
    for tokens, longer in by_name.items():
        for length in range(1, len(tokens)):
            yield from ((shorter, longer[0]) for shorter in by_name.get(tokens[:length], ()))


def _one_for_each_person(recordings: Mapping[str, Paired], source: Path) -> Iterator[tuple[str, str]]:
    """Pairs such as ann_lunch and bo_lunch, which are equally long and may be two people's files of one talk."""
    ids = {paired.media[0]: id for id, paired in recordings.items() if not paired.microphones}
    clues = Clues(listens=False)
    videos = [path for path, id in ids.items() if "video" in recordings[id].files]
    sounds = [path for path, id in ids.items() if "video" not in recordings[id].files]
    for group in find_sets(videos, source, clues) + find_sets(sounds, source, clues):
        first, *others = group.cuts
        shares_a_word = not group.first.is_folder and any(map(str.isalpha, group.name))
        if group.is_counted or (shares_a_word and clues.are_equally_long(group.cuts)):
            yield from ((ids[first], ids[other]) for other in others)


def _identical(recordings: Mapping[str, Paired]) -> Iterator[tuple[str, str]]:
    """Pairs of recordings that hold the same file. Only files of equal size are read."""
    by_size: dict[int, list[tuple[str, Path]]] = defaultdict(list)
    for id, paired in recordings.items():
        for path in filter(Path.is_file, paired.media):
            by_size[path.stat().st_size].append((id, path))
    for size, files in by_size.items():
        if not size or len({id for id, _ in files}) == 1:
            continue
        first_with: dict[str, str] = {}
        for id, path in files:
            try:
                yield first_with.setdefault(hash_media(path), id), id
            except MediaError:
                continue  # it is reported with its recording


class _Joined:
    """Marks that are joined, directly or through others. Each set is named after its first mark in sorted order."""

    def __init__(self) -> None:
        self._earlier: dict[str, str] = {}

    def name_of(self, mark: str) -> str:
        while mark in self._earlier:
            mark = self._earlier[mark]
        return mark

    def join(self, one: str, other: str) -> None:
        first, last = sorted((self.name_of(one), self.name_of(other)))
        if first != last:
            self._earlier[last] = first

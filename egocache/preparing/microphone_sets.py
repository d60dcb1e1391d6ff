"""Which files are the microphones of one conversation.

Their paths are equal but for one stretch, which is the person. It may lie anywhere in a file's name, or be a folder's.
Paths can often be read in several such ways, so each reading is ranked by its files' lengths, words and sound.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from egocache.preparing.clues import Clues
from egocache.preparing.names import DATE, KIND_FOLDER, SEPARATORS, SESSION_WORD, name_key, tokens_of

PERSON_WORD = re.compile(r"p|person|participant|speaker|spk|host|guest|(mic|microphone|headset|lapel|track|stem)s?")
PART_WORD = re.compile(r"part|pt|chapter|clip|segment|seg|chunk|take|day")
COUNTED_PERSON = re.compile(r"([1-9]\d?)-(\D.*)")  # as the Craig bot names its files
FIELD_SEPARATOR = re.compile(r"_| - ")


class Cut(NamedTuple):
    """A path, cut round the stretch that may be the person."""

    folder: Path  # which holds every microphone of the conversation
    before: str
    person: str
    after: str
    is_folder: bool = False  # whether the person is a folder's name


@dataclass
class MicrophoneSet:
    cuts: dict[Path, Cut]
    doubt: str = ""  # why these may not be exactly one conversation's microphones

    @property
    def first(self) -> Cut:
        return next(iter(self.cuts.values()))

    @property
    def name(self) -> str:
        """What the files' names share. It is empty if that says nothing, as with mic_1 and mic_2."""
        cut = self.first
        name = (cut.before + cut.after.lstrip("-_. ")).strip("-_. ")
        return "" if is_general(name) else name

    @property
    def is_counted(self) -> bool:
        """Whether the files are called 1-ann, 2-bo and so on. A bot's files end when each person leaves."""
        matches = [COUNTED_PERSON.fullmatch(path.stem) for path in self.cuts]
        numbers = sorted(int(match[1]) for match in matches if match)
        return not self.name and numbers == list(range(1, len(matches) + 1))

    def people(self) -> dict[Path, str]:
        people = {path: cut.person for path, cut in self.cuts.items()}
        uncounted = {path: COUNTED_PERSON.sub(r"\2", path.stem) for path in people}
        if self.is_counted and len(set(uncounted.values())) == len(people):
            return uncounted
        return people


SetOf = dict[Path, MicrophoneSet]


def find_sets(
    paths: Sequence[Path], source: Path, clues: Clues, named_folders: Collection[Path] = ()
) -> list[MicrophoneSet]:
    """Sets of two or more of these files, of which no two overlap. `named_folders` have the name of a recording."""
    readings = [reading for reading in _readings(paths, source) if _is_possible(reading, clues, named_folders)]
    chosen = _choose(readings, clues)
    set_of = {path: found for found in chosen for path in found.cuts}
    if not chosen:
        return []
    # lunch_Ann and lunch_Bo are a set only once lunch_2_Ann and lunch_2_Bo are gone.
    later = find_sets([path for path in paths if path not in set_of], source, clues, named_folders)
    later_set_of = {path: found for found in later for path in found.cuts}
    for reading in readings:
        if clues.are_equally_long(reading.cuts):
            _doubt_parts(reading, set_of, later_set_of)
    return chosen + later


def _choose(readings: list[MicrophoneSet], clues: Clues) -> list[MicrophoneSet]:
    """The best readings that don't overlap."""
    by_path: dict[Path, list[MicrophoneSet]] = defaultdict(list)
    smallest: dict[Path, int] = {}
    for reading in sorted(readings, key=lambda reading: len(reading.cuts), reverse=True):
        for path in reading.cuts:
            by_path[path].append(reading)
        if not reading.first.is_folder and not _splits_a_full_name(reading.first):
            smallest.update(dict.fromkeys(reading.cuts, len(reading.cuts)))
    chosen = []
    taken: set[Path] = set()
    for reading in sorted(readings, key=lambda reading: _rank(reading, clues, smallest), reverse=True):
        if taken.isdisjoint(reading.cuts):
            rivals = [other for other in by_path[next(iter(reading.cuts))] if taken.isdisjoint(other.cuts)]
            if not _sound_says_otherwise(reading, rivals, clues):
                chosen.append(reading)
                taken.update(reading.cuts)
    return chosen


def _sound_says_otherwise(reading: MicrophoneSet, rivals: list[MicrophoneSet], clues: Clues) -> bool:
    """ann_lunch may go with ann_tea or with bo_lunch. Files that share sound go together."""
    crossing = [rival for rival in rivals if len(rival.cuts.keys() & reading.cuts.keys()) == 1]
    return any(clues.share_sound(rival.cuts) for rival in crossing) and not clues.share_sound(reading.cuts)


def _doubt_parts(whole: MicrophoneSet, set_of: SetOf, later_set_of: SetOf) -> None:
    """A set may be just a part of this one. The speech of a person who is missed would be given to someone else."""
    spare = next((path for path in whole.cuts if path not in set_of), None)
    if spare is None:
        return
    rest = later_set_of.get(spare) or MicrophoneSet({spare: whole.cuts[spare]})
    for part in (set_of[path] for path in whole.cuts if path in set_of):
        is_alike = whole.name or part.first.before.endswith(" ")
        is_another_talk = set(rest.people().values()) & set(part.people().values())
        if is_alike and not is_another_talk and part.cuts.keys() < whole.cuts.keys():
            part.doubt = f"{spare} is as long as the microphones of {part.name}, and may be one of them by its name"
            rest.doubt = part.doubt


def is_one_person(text: str) -> bool:
    """Unlike 2_Ann and Ann_part2, which also say which conversation it is."""
    first, *others = SEPARATORS.split(text)
    return not (_occasion(text) or (first.isdecimal() and others))


def is_general(name: str) -> bool:
    """Whether a name, such as "audio tracks", could be that of any conversation's microphones."""
    return all(map(_is_general, tokens_of(name)))


def _is_general(word: str) -> bool:
    is_known = PERSON_WORD.fullmatch(word) or KIND_FOLDER.fullmatch(word)
    return bool(is_known) or word in ("raw", "record", "separate", "individual", "speakers", "participants")


def _readings(paths: Sequence[Path], source: Path) -> Iterator[MicrophoneSet]:
    alike: dict[Cut, dict[Path, Cut]] = defaultdict(dict)
    for path in paths:
        for cut in _cuts(path, source):
            shared = cut._replace(before=_bare(cut.before), person="", after=_bare(cut.after))
            alike[shared][path] = cut
    return (MicrophoneSet(cuts) for cuts in alike.values() if len(cuts) > 1)


def _bare(text: str) -> str:
    return name_key(text).strip("-_. ")


def _cuts(path: Path, source: Path) -> Iterator[Cut]:
    stem = path.stem
    marks = [mark for mark in SEPARATORS.finditer(stem) if _divides(mark, stem)]
    starts = [0, *(mark.end() for mark in marks)]
    ends = [*(mark.start() for mark in marks), len(stem)]
    for start, end in itertools.product(starts, ends):
        if start < end:
            yield Cut(path.parent, stem[:start], stem[start:end], stem[end:])
    if path.parent != source and not KIND_FOLDER.fullmatch(name_key(path.parent.name)):
        yield Cut(path.parent.parent, "", path.parent.name, stem, is_folder=True)


def _divides(mark: re.Match[str], stem: str) -> bool:
    """A date is one word, and so is Ann Lee in lunch_Ann Lee."""
    if mark.start() == 0 or mark.end() == len(stem):
        return False
    if any(date.start() < mark.start() < date.end() for date in DATE.finditer(stem)):
        return False
    if mark[0] == " " and FIELD_SEPARATOR.search(stem):
        word_before = SEPARATORS.split(stem[: mark.start()])[-1]
        return not (word_before[0].isupper() and stem[mark.end()].isupper())
    return True


def _is_possible(reading: MicrophoneSet, clues: Clues, named_folders: Collection[Path]) -> bool:
    people = [cut.person for cut in reading.cuts.values()]
    if len({name_key(person) for person in people}) == 1 or len({_occasion(person) for person in people}) > 1:
        return False
    if reading.is_counted:
        return True
    if reading.first.is_folder or not (reading.first.before or reading.first.after):
        # Any two files would pass for this, so their lengths must bear it out.
        is_named = not reading.first.is_folder and reading.first.folder in named_folders
        return is_named or clues.are_of_one_time(reading.cuts)
    may_end_in_person = reading.first.after and not _names_an_occasion(reading.name)  # as lunch_Ann and tea_Ann do
    if may_end_in_person and not clues.are_of_one_time(reading.cuts):
        return False
    # A word that every file has at the person's start or end belongs to the conversation's name.
    fields = [_fields(path.stem, cut) for path, cut in reading.cuts.items()]
    return all(len({words[edge] for words in fields}) > 1 for edge in (0, -1))


def _fields(stem: str, cut: Cut) -> list[str]:
    """The person's words."""
    start = len(cut.before)
    end = start + len(cut.person)
    inner = [mark for mark in SEPARATORS.finditer(stem, start, end) if _divides(mark, stem)]
    starts = [start, *(mark.end() for mark in inner)]
    ends = [*(mark.start() for mark in inner), end]
    return [name_key(stem[first:last]) for first, last in zip(starts, ends, strict=True)]


def _occasion(text: str) -> tuple[str, ...]:
    """The dates, and the numbers of episodes or parts. One conversation's microphones can't differ in these."""
    numbers = [
        number
        for word, number in itertools.pairwise(tokens_of(text))
        if number.isdecimal() and (SESSION_WORD.fullmatch(word) or PART_WORD.fullmatch(word))
    ]
    return (*numbers, *map("".join, DATE.findall(text)))


def _names_an_occasion(name: str) -> bool:
    return any(SESSION_WORD.fullmatch(word) or (word.isdecimal() and len(word) > 3) for word in tokens_of(name))


def _rank(reading: MicrophoneSet, clues: Clues, smallest: dict[Path, int]) -> tuple[int, ...]:
    """The best reading has the highest. `smallest` is the size of the smallest set that each file could be in."""
    cut = reading.first
    size = len(reading.cuts)
    falls_into_sets = all(smallest.get(path, size) < size for path in reading.cuts)
    return (
        reading.is_counted,
        clues.are_equally_long(reading.cuts),
        not cut.is_folder,
        not (falls_into_sets and _has_long_people(reading)),
        not _splits_a_full_name(cut),
        bool(cut.before or cut.after),
        min(map(_likeness_to_person, reading.cuts.values())),
        # Where nothing else decides, the person is as late in the name as can be, as in NAME_PERSON.
        -len(tokens_of(cut.after)),
        len(tokens_of(cut.before)),
    )


def _has_long_people(reading: MicrophoneSet) -> bool:
    """Whether each person has several words, as when a session's name was taken for a part of theirs."""
    return all(len(_fields(path.stem, cut)) > 1 for path, cut in reading.cuts.items())


def _splits_a_full_name(cut: Cut) -> bool:
    """Ann Lee and Bo Lee may be a couple, and not two microphones of a conversation called Lee."""
    return cut.person.istitle() and cut.after.startswith(" ") and cut.after[1:].isalpha() and cut.after.istitle()


def _likeness_to_person(cut: Cut) -> int:
    words = tokens_of(cut.person)
    word_before = "".join(tokens_of(cut.before)[-1:])
    if any(SESSION_WORD.fullmatch(word) for word in words):
        return -1
    if cut.person.isdecimal():
        counts_occasions = SESSION_WORD.fullmatch(word_before) or PART_WORD.fullmatch(word_before)
        if counts_occasions or len(cut.person) > 3:
            return -1
    return int(len(SEPARATORS.split(cut.person)) == 1 and any(map(PERSON_WORD.fullmatch, words)))

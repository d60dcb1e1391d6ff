"""Who spoke when, and where each person is, from the files that a manifest names."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, TypeVar

import numpy as np

from egocache.datasets.manifest.columns import SPEECH_COLUMNS, speech_columns
from egocache.datasets.manifest.marks import is_nobody, is_not_speech, note_marks
from egocache.datasets.manifest.speakers import choose_speakers
from egocache.datasets.manifest.tiers import Tier, TierFile, read_elan, read_textgrid
from egocache.datasets.text import Row, Table, as_person, as_printable, parse_microseconds, read_fields, read_table
from egocache.errors import EgocacheError, log
from egocache.recordings import MAX_TRACKS, Utterance
from egocache.terminal.wording import counted, some_of

TABLES = (".csv", ".tsv", ".txt")
TIERED = (".textgrid", ".eaf")
RECORDING_COLUMNS = ("recording", "file", "filename", "uri")
UNNAMED = ("", "<NA>")
TOTALS = ("total", "totals", "grand total", "sum")
MAX_SPEAKERS = 1000
MAX_UTTERANCES = 10**6
CORNERS = ("x1", "y1", "x2", "y2")
OTHER_RTTM_ROWS = {
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}
ELAN_HINT = ". If it is ELAN's tab-delimited export, give the .eaf file itself"

T = TypeVar("T")


class SpeechInFile(NamedTuple):
    """One file's speech in one recording."""

    path: Table
    speech: list[Utterance]
    has_unit: bool  # its format or its header fixes the unit of its times
    named: tuple[str, ...]  # the recordings or media that it says it is for
    speakers: frozenset[str] = frozenset()


class BoxesInFile(NamedTuple):
    """One file's boxes in one recording, in the file's own units."""

    path: Table
    people: list[str]
    rows: np.ndarray  # [boxes, 6]: time in millionths, the person's place in `people`, and the corners
    named: tuple[str, ...]


class _Line(NamedTuple):
    """A row of an RTTM file or a table."""

    recording: str
    said: Utterance
    text: str
    has_unit: bool = False


@dataclass
class _FlatSpeech:
    """One recording's rows in a file without tiers."""

    speech: list[Utterance] = field(default_factory=list)
    speakers: set[str] = field(default_factory=set)  # with those who only cough or laugh
    has_unit: bool = False


class _PackedBoxes(NamedTuple):
    """One recording's boxes while its file is read. Millions of tuples would not fit in memory."""

    people: dict[str, int]  # each person's number
    values: array  # those of `BoxesInFile.rows`, one row after another


def is_one_of(name: str, ours: Sequence[str]) -> bool:
    """Whether a file's name for a recording is one of the row's, but for case, folders and suffixes."""
    file = PureWindowsPath(as_printable(name).casefold())
    plain_names = (as_printable(our_name).casefold() for our_name in ours)
    return any(plain == file.stem or f"{plain}.".startswith(f"{file.name}.") for plain in plain_names)


class LabelFiles:
    """The label and box files of one manifest. Each is parsed once, however many rows name it."""

    def __init__(self) -> None:
        self._tiered = cache(_read_tiered)
        self._speech = cache(_read_speech)
        self._boxes = cache(_read_boxes)

    def speech(
        self,
        paths: Sequence[Table],
        names: Sequence[str],
        media: Sequence[Path],
        tiers: Sequence[str] = (),
        wearer: str = "",
    ) -> tuple[list[SpeechInFile], list[str]]:
        """The speech in each file, and the speakers. One who has a tier, or is in `tiers`, may never speak."""
        tiered = [self._tiered(path) for path in paths if isinstance(path, Path) and path.suffix.lower() in TIERED]
        flat = [self._flat(path, names) for path in paths if path.suffix.lower() not in TIERED]
        tier_names = {tier.name for file in tiered for tier in file.tiers}
        flat_speakers = sorted({speaker for file in flat for speaker in file.speakers})

        # A name in `tiers` that is no tier's chooses among the speakers of the files without tiers.
        wanted = {as_person(name) for name in tiers if name not in tier_names} if flat else set()
        if wanted:
            absent = sorted(wanted - set(flat_speakers))
            if absent:
                log.warning(
                    f"{flat[0].path}: `tiers` names {absent[0]!r}, but its speakers are: {some_of(flat_speakers)}"
                )
            flat = [_only_speakers(file, wanted) for file in flat]
        named_tiers = [name for name in tiers if as_person(name) not in wanted]
        chosen = choose_speakers([file.on(media) for file in tiered], named_tiers, wearer)

        found = flat + [_speech_in_tiers(file, chosen) for file in tiered]
        tier_speakers = {as_person(tier.name) for tier in chosen if not tier.is_unknown}
        speakers = sorted(tier_speakers.union(wanted or flat_speakers))
        if len(speakers) > MAX_SPEAKERS:
            raise EgocacheError(f"{paths[0]}: has {len(speakers)} speakers; the limit is {MAX_SPEAKERS} a recording")
        if sum(len(file.speech) for file in found) > MAX_UTTERANCES:
            raise EgocacheError(f"{paths[0]}: has too many utterances; the limit is {MAX_UTTERANCES:,} a recording")
        return found, speakers

    def _flat(self, path: Table, names: Sequence[str]) -> SpeechInFile:
        chosen = _choose_recording(path, self._speech(path), names)
        name, rows = chosen or ("", _FlatSpeech())
        return SpeechInFile(path, rows.speech, rows.has_unit, _named(name), frozenset(rows.speakers))

    def boxes(self, path: Table, names: Sequence[str]) -> BoxesInFile:
        chosen = _choose_recording(path, self._boxes(path), names)
        name, boxes = chosen or ("", _PackedBoxes({}, array("d")))
        return BoxesInFile(path, list(boxes.people), np.array(boxes.values).reshape(-1, 6), _named(name))


def _only_speakers(file: SpeechInFile, speakers: set[str]) -> SpeechInFile:
    """The speech of unknown people stays too."""
    kept = [said for said in file.speech if said.speaker is None or said.speaker in speakers]
    return file._replace(speech=kept)


def _speech_in_tiers(file: TierFile, chosen: Sequence[Tier]) -> SpeechInFile:
    tiers = [tier for tier in chosen if tier.path == file.path]
    speech = []
    for tier in tiers:
        speaker = None if tier.is_unknown else as_person(tier.name)
        speech += [Utterance(speaker, start, end) for start, end in tier.spans]
    note_marks(file.path, Counter(mark for tier in tiers for mark in tier.marks))
    _note_unknown(file.path, speech, "interval")
    linked_media = dict.fromkeys(url.name for url, _ in file.origins if url.name)
    return SpeechInFile(file.path, speech, has_unit=True, named=tuple(linked_media))


def _named(name: str) -> tuple[str, ...]:
    return () if name in UNNAMED else (name,)


def _choose_recording(path: Table, by_name: Mapping[str, T], names: Sequence[str]) -> tuple[str, T] | None:
    """`names` are what the row's recording may be called, the likeliest first."""
    if len(by_name) <= 1:
        return next(iter(by_name.items()), None)
    if "" in by_name:
        raise EgocacheError(f"{path}: its first rows name no recording, though later ones do")
    for name in map(as_printable, names):
        if name in by_name:
            return name, by_name[name]
    alike = [name for name in by_name if is_one_of(name, names)]
    if len(alike) == 1:
        return alike[0], by_name[alike[0]]
    raise EgocacheError(f"{path}: holds several recordings ({some_of(by_name)}), and none is {names[0]}")


def _read_tiered(path: Path) -> TierFile:
    file = read_elan(path) if path.suffix.lower() == ".eaf" else read_textgrid(path)
    if not file.tiers:
        raise EgocacheError(f"{path}: has no tier of timed intervals")
    return file


def _read_speech(path: Table) -> dict[str, _FlatSpeech]:
    """Read the speech in an RTTM file or a table, grouped by the recording that it names."""
    if path.suffix.lower() not in (".rttm", *TABLES):
        raise EgocacheError(f"{path}: speech labels must be an .rttm, .TextGrid, .eaf or .csv file")
    by_recording: dict[str, _FlatSpeech] = {}
    marks = Counter[str]()
    is_mark = cache(is_nobody)
    is_rttm = path.suffix.lower() == ".rttm"
    lines = _rttm_lines(path) if is_rttm and isinstance(path, Path) else _table_lines(path)
    for line in lines:
        rows = by_recording.setdefault(line.recording, _FlatSpeech(has_unit=line.has_unit))
        speaker = line.said.speaker
        if speaker and is_mark(speaker):
            marks[speaker] += 1
            continue
        if speaker:
            rows.speakers.add(speaker)
        if is_not_speech(line.text):
            marks[line.text] += 1
        else:
            rows.speech.append(line.said)
    note_marks(path, marks)
    _note_unknown(path, (said for rows in by_recording.values() for said in rows.speech), "row")
    return by_recording


def _note_unknown(path: Table, speech: Iterable[Utterance], unit: str) -> None:
    unknown = sum(said.speaker is None for said in speech)
    if unknown:
        log.warning(f"{path}: names no speaker in {counted(unknown, unit)}; that speech counts as not the wearer's")


def _with_recordings(rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
    recording = ""
    for row in rows:
        # A merged cell is saved on its first row only.
        recording = next(filter(None, map(row.get, RECORDING_COLUMNS)), recording)
        yield as_printable(recording), row


def _table_lines(path: Table) -> Iterator[_Line]:
    columns = None
    for recording, row in _with_recordings(read_table(path, SPEECH_COLUMNS, hint=ELAN_HINT)):
        columns = columns or speech_columns(str(path), row.header or list(row.cells))
        start, end = columns.span(row)
        speaker = as_person(row.get(columns.speaker))
        title = speaker or next(iter(row.cells.values()))
        if title.casefold().rstrip(":") in TOTALS:
            raise EgocacheError(f"{row.where}: {title!r} is taken for a row of totals; delete or rename it")
        text = row.get(columns.text) if columns.text else ""
        has_unit = bool(columns.start_unit or columns.end_unit)
        yield _Line(recording, Utterance(speaker or None, start, end), text, has_unit)


def rttm_rows(path: Path) -> Iterator[tuple[str, Utterance]]:
    return ((line.recording, line.said) for line in _rttm_lines(path))


def _rttm_lines(path: Path) -> Iterator[_Line]:
    for where, fields in read_fields(path):
        if fields[0].upper() in OTHER_RTTM_ROWS:
            continue
        if fields[0].upper() != "SPEAKER" or not 8 <= len(fields) <= 10:
            raise EgocacheError(f"{where}: is not an RTTM row (SPEAKER and 7 to 9 more fields, no spaces in names)")
        start = parse_microseconds(fields[3], "the onset", where)
        length = parse_microseconds(fields[4], "the duration", where)
        if length < 0:
            raise EgocacheError(f"{where}: the duration is negative")
        speaker = None if fields[7] in UNNAMED else as_person(fields[7])
        text = "" if fields[5] in UNNAMED else fields[5]
        yield _Line(as_printable(fields[1]), Utterance(speaker, start, start + length), text)


def _read_boxes(path: Table) -> dict[str, _PackedBoxes]:
    """Read the boxes in a table, grouped by the recording that it names."""
    by_recording: dict[str, _PackedBoxes] = {}
    rows = read_table(path, [(name,) for name in ("time", "person", *CORNERS)])
    for recording, row in _with_recordings(rows):
        x1, y1, x2, y2 = (float(row.number(corner)) for corner in CORNERS)
        if x2 < x1 or y2 < y1:
            raise EgocacheError(f"{row.where}: x2,y2 must be the bottom right corner, not a width and height")
        if recording not in by_recording:
            by_recording[recording] = _PackedBoxes({}, array("d"))
        people, values = by_recording[recording]
        person = people.setdefault(as_person(row.require("person")), len(people))
        if person >= MAX_TRACKS:
            raise EgocacheError(f"{path}: too many people have boxes; the limit is {MAX_TRACKS} a recording")
        values.extend((row.microseconds("time"), person, x1, y1, x2, y2))
    return by_recording

"""Who spoke when, and where each person is, from the files that a manifest names."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, TypeVar

import numpy as np

from egocache.datasets.manifest.tiers import TierFile, choose_speakers, read_elan, read_textgrid
from egocache.datasets.text import Row, Table, as_person, as_printable, parse_microseconds, read_fields, read_table
from egocache.errors import EgocacheError, log
from egocache.recordings import MAX_TRACKS, Utterance
from egocache.terminal.wording import counted, some_of

TABLES, TIERED = (".csv", ".tsv", ".txt"), (".textgrid", ".eaf")
RECORDING_COLUMNS = ("recording", "file", "filename", "uri")
UNNAMED = ("", "<NA>")
TOTALS = ("total", "totals", "grand total", "sum")
MAX_SPEAKERS, MAX_UTTERANCES = 1000, 10**6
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
    has_unit: bool  # its format fixes the unit of its times
    named: tuple[str, ...]  # the recordings or media that it says it is for


class BoxesInFile(NamedTuple):
    """One file's boxes in one recording, in the file's own units."""

    path: Table
    people: list[str]
    rows: np.ndarray  # [boxes, 6]: time in millionths, the person's place in `people`, and the corners
    named: tuple[str, ...]


def is_one_of(name: str, ours: Sequence[str]) -> bool:
    """Whether a file's name for a recording is one of the row's, but for case, folders and suffixes."""
    file = PureWindowsPath(as_printable(name).casefold())
    return any(
        own == file.stem or f"{own}.".startswith(f"{file.name}.") for own in (as_printable(x).casefold() for x in ours)
    )


class LabelFiles:
    """The label and box files of one manifest. Each is parsed once, however many rows name it."""

    def __init__(self) -> None:
        self._tiered, self._speech, self._boxes = cache(_read_tiered), cache(_read_speech), cache(_read_boxes)

    def speech(
        self, paths: Sequence[Table], names: Sequence[str], media: Sequence[Path], tiers: Sequence[str] = ()
    ) -> tuple[list[SpeechInFile], list[str]]:
        """The speech in each file, and the speakers. One who has a tier, or is in `tiers`, may never speak."""
        tiered = [self._tiered(path) for path in paths if isinstance(path, Path) and path.suffix.lower() in TIERED]
        flat = [self._flat(path, names) for path in paths if path.suffix.lower() not in TIERED]
        tier_names = {tier.name for file in tiered for tier in file.tiers}
        flat_names = sorted({each.speaker for said in flat for each in said.speech if each.speaker})
        wanted = {as_person(name) for name in tiers if name not in tier_names} if flat else set()
        if wanted:
            if absent := sorted(wanted - set(flat_names)):
                log.warning(f"{flat[0].path}: `tiers` names {absent[0]!r}, but its speakers are: {some_of(flat_names)}")
            flat = [said._replace(speech=[u for u in said.speech if u.speaker in {*wanted, None}]) for said in flat]
        chosen = choose_speakers([file.on(media) for file in tiered], [n for n in tiers if as_person(n) not in wanted])
        found = flat + [
            SpeechInFile(
                file.path,
                [Utterance(as_person(t.name), *span) for t in chosen if t.path == file.path for span in t.spans],
                True,
                tuple(dict.fromkeys(url.name for url, _ in file.origins if url.name)),
            )
            for file in tiered
        ]
        speakers = sorted({*(wanted or flat_names), *(as_person(tier.name) for tier in chosen)})
        if len(speakers) > MAX_SPEAKERS:
            raise EgocacheError(f"{paths[0]}: has {len(speakers)} speakers; the limit is {MAX_SPEAKERS} a recording")
        if sum(len(said.speech) for said in found) > MAX_UTTERANCES:
            raise EgocacheError(f"{paths[0]}: has too many utterances; the limit is {MAX_UTTERANCES:,} a recording")
        return found, speakers

    def _flat(self, path: Table, names: Sequence[str]) -> SpeechInFile:
        name, speech = _choose_recording(path, self._speech(path), names) or ("", [])
        return SpeechInFile(path, speech, False, _named(name))

    def boxes(self, path: Table, names: Sequence[str]) -> BoxesInFile:
        name, (people, values) = _choose_recording(path, self._boxes(path), names) or ("", ({}, array("d")))
        return BoxesInFile(path, list(people), np.array(values).reshape(-1, 6), _named(name))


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
    if len(alike := [name for name in by_name if is_one_of(name, names)]) == 1:
        return alike[0], by_name[alike[0]]
    raise EgocacheError(f"{path}: holds several recordings ({some_of(by_name)}), and none is {names[0]}")


def _read_tiered(path: Path) -> TierFile:
    file = read_elan(path) if path.suffix.lower() == ".eaf" else read_textgrid(path)
    if not file.tiers:
        raise EgocacheError(f"{path}: has no tier of timed intervals")
    return file


def _read_speech(path: Table) -> dict[str, list[Utterance]]:
    """Read the speech in an RTTM file or a table, grouped by the recording that it names."""
    if path.suffix.lower() not in (".rttm", *TABLES):
        raise EgocacheError(f"{path}: speech labels must be an .rttm, .TextGrid, .eaf or .csv file")
    by_recording: dict[str, list[Utterance]] = {}
    rows = rttm_rows(path) if isinstance(path, Path) and path.suffix.lower() == ".rttm" else _table_rows(path)
    for recording, said in rows:
        by_recording.setdefault(recording, []).append(said)
    if unknown := sum(said.speaker is None for speech in by_recording.values() for said in speech):
        log.warning(f"{path}: names no speaker in {counted(unknown, 'row')}; that speech counts as not the wearer's")
    return by_recording


def _with_recordings(rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
    recording = ""
    for row in rows:
        # A merged cell is saved on its first row only.
        recording = next(filter(None, map(row.get, RECORDING_COLUMNS)), recording)
        yield as_printable(recording), row


def _table_rows(path: Table) -> Iterator[tuple[str, Utterance]]:
    for recording, row in _with_recordings(read_table(path, [("speaker",), ("start",), ("end",)], hint=ELAN_HINT)):
        start, end = row.microseconds("start"), row.microseconds("end")
        speaker = as_person(row.get("speaker"))
        if speaker.casefold().rstrip(":") in TOTALS:
            raise EgocacheError(f"{row.where}: {speaker!r} is taken for a row of totals; delete or rename it")
        if end < start:
            raise EgocacheError(f"{row.where}: ends before it starts; `end` is a time, not a duration")
        yield recording, Utterance(speaker or None, start, end)


def rttm_rows(path: Path) -> Iterator[tuple[str, Utterance]]:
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
        yield as_printable(fields[1]), Utterance(speaker, start, start + length)


def _read_boxes(path: Table) -> dict[str, tuple[dict[str, int], array]]:
    """By recording: each person's number, and the values of `BoxesInFile.rows`. Millions of tuples would not fit."""
    by_recording: dict[str, tuple[dict[str, int], array]] = {}
    for recording, row in _with_recordings(read_table(path, [(name,) for name in ("time", "person", *CORNERS)])):
        x1, y1, x2, y2 = (float(row.number(corner)) for corner in CORNERS)
        if x2 < x1 or y2 < y1:
            raise EgocacheError(f"{row.where}: x2,y2 must be the bottom right corner, not a width and height")
        people, values = by_recording.setdefault(recording, ({}, array("d")))
        if (person := people.setdefault(as_person(row.require("person")), len(people))) >= MAX_TRACKS:
            raise EgocacheError(f"{path}: too many people have boxes; the limit is {MAX_TRACKS} a recording")
        values.extend((row.microseconds("time"), person, x1, y1, x2, y2))
    return by_recording

"""Who spoke when, and where each person is, from the files that a manifest names."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from egocache.datasets.table import as_name, as_person, parse_microseconds, read_table, read_text
from egocache.datasets.tiers import choose_speakers, read_elan, read_textgrid
from egocache.errors import EgocacheError
from egocache.recordings import Box, Utterance, log

TABLES, TIERED = (".csv", ".tsv", ".txt"), (".textgrid", ".eaf")
RECORDING_COLUMNS = ("recording", "file", "filename", "uri")
TOTALS = ("total", "totals", "grand total", "sum")
MAX_SPEAKERS = 1000
CORNERS = ("x1", "y1", "x2", "y2")
OTHER_RTTM_ROWS = {
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}


def read_labels(
    paths: Sequence[Path], names: Sequence[str], media: Sequence[Path], tiers: Sequence[str] = ()
) -> tuple[list[Utterance], list[str]]:
    """The speech in all the files, and the speakers. One who has a tier may never speak."""
    speech, tiered = [], []
    for path in paths:
        if path.suffix.lower() not in TIERED:
            speech += read_speech(path, names)
        elif found := read_elan(path, media) if path.suffix.lower() == ".eaf" else read_textgrid(path):
            tiered.append(found)
        else:
            raise EgocacheError(f"{path}: has no tier of timed intervals")
    if tiers and not tiered:
        raise EgocacheError(f"{paths[0]}: has no tiers; the `tiers` column is for TextGrid and ELAN files")
    chosen = choose_speakers(tiered, tiers)
    speech += [Utterance(as_person(tier.name), start, end) for tier in chosen for start, end in tier.spans]
    speakers = sorted({said.speaker or "" for said in speech} | {as_person(tier.name) for tier in chosen})
    if len(speakers) > MAX_SPEAKERS:
        raise EgocacheError(f"{paths[0]}: has {len(speakers)} speakers; the limit is {MAX_SPEAKERS} a recording")
    if not speech:
        log.warning(f"{paths[0]}: marks no speech, so the recording counts as silent throughout")
    return speech, speakers


def read_speech(path: Path, names: Sequence[str]) -> list[Utterance]:
    """From RTTM or a table. `names` are what the recording may be called in a file that holds several."""
    if path.suffix.lower() not in (".rttm", *TABLES):
        raise EgocacheError(f"{path}: speech labels must be an .rttm, .TextGrid, .eaf or .csv file")
    by_recording: dict[str, list[Utterance]] = {}
    for recording, said in _rttm_rows(path) if path.suffix.lower() == ".rttm" else _table_rows(path):
        by_recording.setdefault(as_name(recording), []).append(said)
    if len(by_recording) <= 1:
        return next(iter(by_recording.values()), [])
    for name in names:
        if as_name(name) in by_recording:
            return by_recording[as_name(name)]
    raise EgocacheError(f"{path}: holds several recordings ({', '.join(by_recording)}), and none is {names[0]}")


def _table_rows(path: Path) -> Iterator[tuple[str, Utterance]]:
    recording = ""
    for row in read_table(path, [("speaker",), ("start",), ("end",)]):
        start, end = row.microseconds("start"), row.microseconds("end")
        speaker = as_person(row.require("speaker"))
        if speaker.casefold().rstrip(":") in TOTALS:
            raise EgocacheError(f"{row.where}: {speaker!r} is taken for a row of totals; delete or rename it")
        if end < start:
            raise EgocacheError(f"{row.where}: ends before it starts; `end` is a time, not a duration")
        # A merged cell is saved on its first row only.
        recording = next(filter(None, map(row.get, RECORDING_COLUMNS)), recording)
        yield recording, Utterance(speaker, start, end)


def _rttm_rows(path: Path) -> Iterator[tuple[str, Utterance]]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        fields, where = line.split(), f"{path}, line {number}"
        if not fields or fields[0].startswith((";", "#")) or fields[0].upper() in OTHER_RTTM_ROWS:
            continue
        if fields[0].upper() != "SPEAKER" or not 8 <= len(fields) <= 10:
            raise EgocacheError(f"{where}: is not an RTTM row (SPEAKER and 7 to 9 more fields, no spaces in names)")
        start = parse_microseconds(fields[3], "the onset", where)
        length = parse_microseconds(fields[4], "the duration", where)
        if length < 0:
            raise EgocacheError(f"{where}: the duration is negative")
        yield fields[1], Utterance(as_person(fields[7]), start, start + length)


def read_boxes(path: Path) -> Iterator[Box]:
    for row in read_table(path, [(column,) for column in ("time", "person", *CORNERS)]):
        x1, y1, x2, y2 = (float(row.number(corner)) for corner in CORNERS)
        if x2 < x1 or y2 < y1:
            raise EgocacheError(f"{row.where}: x2,y2 must be the bottom right corner, not a width and height")
        yield Box(row.microseconds("time"), as_person(row.require("person")), x1, y1, x2, y2)

"""Who spoke when, and where each person is, from the files that a manifest names."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from egocache.datasets.table import as_name, parse_microseconds, parse_number, read_table, read_text
from egocache.errors import EgocacheError
from egocache.recordings import Box, Utterance

CORNERS = ("x1", "y1", "x2", "y2")
OTHER_RTTM_ROWS = {
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}


def read_speech(path: Path, names: Sequence[str]) -> list[Utterance]:
    """`names` are what the recording may be called in a file that holds several."""
    if path.suffix.lower() != ".rttm":
        raise EgocacheError(f"{path}: speech labels must be an .rttm file")
    by_recording: dict[str, list[Utterance]] = {}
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
        by_recording.setdefault(as_name(fields[1]), []).append(Utterance(as_name(fields[7]), start, start + length))
    if len(by_recording) <= 1:
        return next(iter(by_recording.values()), [])
    for name in names:
        if as_name(name) in by_recording:
            return by_recording[as_name(name)]
    raise EgocacheError(f"{path}: holds several recordings ({', '.join(by_recording)}), and none is {names[0]}")


def read_boxes(path: Path) -> Iterator[Box]:
    for row in read_table(path, [(column,) for column in ("time", "person", *CORNERS)]):
        x1, y1, x2, y2 = (float(parse_number(row.get(corner), corner, row.where)) for corner in CORNERS)
        if x2 < x1 or y2 < y1:
            raise EgocacheError(f"{row.where}: x2,y2 must be the bottom right corner, not a width and height")
        time = parse_microseconds(row.get("time"), "time", row.where)
        yield Box(time, as_name(row.require("person")), x1, y1, x2, y2)

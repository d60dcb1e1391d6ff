"""The columns of a table of speech, as people and programs head them."""

from collections.abc import Sequence
from typing import NamedTuple

from egocache.datasets.text import MAYBE_THOUSANDS, Row, Spellings
from egocache.errors import EgocacheError
from egocache.plan import MICROSECONDS

SECONDS = ("s", "sec", "secs", "second", "seconds", "ssmsec")  # ELAN writes "ss.msec"
MILLISECONDS = ("ms", "msec", "msecs", "millis", "millisecond", "milliseconds")


def _timed(*stems: str) -> dict[str, str]:
    """Each spelling of a column of times, with the unit that it states."""
    units = {"": ""} | dict.fromkeys(SECONDS, "seconds") | dict.fromkeys(MILLISECONDS, "milliseconds")
    forms = ("{}", "{}time", "{}timestamp", "{}at", "time{}", "t{}", "turn{}", "segment{}", "utterance{}")
    return {form.format(stem) + suffix: unit for stem in stems for form in forms for suffix, unit in units.items()}


# The likeliest come first, since `from` and `to` may be people in a table that also has `start` and `stop`.
STARTS = _timed("start", "begin", "beg", "onset", "tmin", "xmin", "t0", "from")
ENDS = _timed("end", "stop", "finish", "offset", "tmax", "xmax", "t1", "to")
DURATIONS = _timed("duration", "dur")
UNITS = STARTS | ENDS | DURATIONS
PEOPLE = ("speaker", "spk", "spkr", "talker", "participant", "person", "who")
SPEAKER = Spellings(person + suffix for person in PEOPLE for suffix in ("", "id", "name", "label"))
START = Spellings(STARTS)
END = Spellings(ENDS | DURATIONS)
TEXT = Spellings(
    ["text", "transcript", "transcription", "utterance", "words", "word", "annotation", "content", "label", "value"]
)
SPEECH_COLUMNS = (SPEAKER, START, END)


class SpeechColumns(NamedTuple):
    """The headings that one table uses."""

    speaker: str
    start: str
    end: str
    text: str
    start_unit: str  # empty if the heading states none
    end_unit: str
    end_is_duration: bool

    def span(self, row: Row) -> tuple[int, int]:
        """In microseconds, or in millionths of the manifest's unit if the headings state none."""
        start = _time(row, self.start, self.start_unit)
        end = _time(row, self.end, self.end_unit)
        if self.end_is_duration and end < 0:
            raise EgocacheError(f"{row.where}: the duration is negative")
        if self.end_is_duration:
            return start, start + end
        if end < start:
            raise EgocacheError(f"{row.where}: ends before it starts; `{self.end}` is a time, not a duration")
        return start, end


def speech_columns(where: str, header: Sequence[str]) -> SpeechColumns:
    start = START.choose(header)
    end = END.choose(header)
    start_unit = UNITS[Spellings.plain(start)]
    end_unit = UNITS[Spellings.plain(end)]
    if {start_unit, end_unit} == {"", "milliseconds"}:
        raise EgocacheError(f"{where}: only one of the columns `{start}` and `{end}` names its unit; name it in both")
    end_is_duration = Spellings.plain(end) in DURATIONS
    return SpeechColumns(SPEAKER.choose(header), start, end, TEXT.choose(header), start_unit, end_unit, end_is_duration)


def _time(row: Row, column: str, unit: str) -> int:
    if unit != "milliseconds":
        return row.microseconds(column)
    text = row.get(column)
    if MAYBE_THOUSANDS.fullmatch(text):
        raise EgocacheError(f"{row.where}: {column} is {text}, whose mark may group thousands; save whole milliseconds")
    return round(row.number(column) * MICROSECONDS / 1000)

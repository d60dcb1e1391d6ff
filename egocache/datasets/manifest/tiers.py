"""Praat's and ELAN's files, as tiers of timed texts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from egocache.datasets.manifest.marks import is_not_speech
from egocache.datasets.manifest.turns import is_named_for_turns
from egocache.datasets.text import as_name, check_size, parse_microseconds, parse_number, read_text
from egocache.errors import EgocacheError, log

# Both forms of a TextGrid are one row of quoted texts and numbers. The long one has labels and [indices] between.
TEXTGRID_TOKEN = re.compile(r'("[^"]*(?:""[^"]*)*")|\[\d*\]|!.*|([-+.\d][^\s"]*)|[^\s="\[]+')


@dataclass(frozen=True)
class Tier:
    path: Path
    name: str
    spans: tuple[tuple[int, int], ...]  # microseconds
    participant: bool = False  # ELAN says whose it is
    dependent: bool = False  # it subdivides another tier
    texts: tuple[str, ...] = ()  # one for each span
    marks: tuple[str, ...] = ()  # the texts of the intervals that are not speech
    is_unknown: bool = False  # it holds the turns that name nobody


def _tier_of(path: Path, name: str, intervals: Iterable[tuple[int, int, str]]) -> Tier:
    spans = []
    texts = []
    marks = []
    for start, end, text in intervals:
        if is_not_speech(text):
            marks.append(text)
        else:
            spans.append((start, end))
            texts.append(text)
    return Tier(path, name, tuple(spans), texts=tuple(texts), marks=tuple(marks))


@dataclass(frozen=True)
class TierFile:
    """A TextGrid or ELAN file."""

    path: Path
    tiers: list[Tier]
    origins: Sequence[tuple[PureWindowsPath, int]] = ()  # each linked file's millisecond at the labels' zero

    def on(self, media: Sequence[Path]) -> list[Tier]:
        """The tiers, with their times counted from the start of these media files."""
        shift = 1000 * _time_origin(self.path, self.origins, media)
        shifted = []
        for tier in self.tiers:
            spans = tuple((start + shift, end + shift) for start, end in tier.spans)
            shifted.append(replace(tier, spans=spans))
        return shifted


def read_textgrid(path: Path) -> TierFile:
    """The interval tiers. An interval is speech unless its text is blank or only marks other sounds."""
    tokens = filter(None, (found[1] or found[2] for found in TEXTGRID_TOKEN.finditer(read_text(path))))
    malformed = f"{path}: is cut short or malformed; does Praat open it?"

    def take(quoted: bool) -> str:
        token = next(tokens, None)
        if token is None or token.startswith('"') != quoted:
            raise EgocacheError(malformed)
        return token[1:-1].replace('""', '"').strip() if quoted else token

    def take_time() -> int:
        return parse_microseconds(take(quoted=False), "a time", str(path))

    def take_count() -> int:
        """Read a number of items, which the file gives after the start and end times of their container."""
        _start, _end, count = (parse_number(take(quoted=False), "a time or count", str(path)) for _ in range(3))
        return int(count)

    def take_intervals() -> list[tuple[int, int, str]]:
        intervals = [(take_time(), take_time(), take(quoted=True)) for _ in range(take_count())]
        return [(start, end, text) for start, end, text in intervals if text]

    def skip_points() -> None:
        for _ in range(take_count()):
            take_time()
            take(quoted=True)

    next(tokens, None)  # the file's type
    if next(tokens, None) != '"TextGrid"':
        raise EgocacheError(f"{path}: is not a TextGrid with tiers; in Praat, use Save as text file")
    tiers = []
    for _ in range(take_count()):
        kind = take(quoted=True)
        name = as_name(take(quoted=True))
        if kind == "IntervalTier":
            tiers.append(_tier_of(path, name, take_intervals()))
        else:
            skip_points()
    if next(tokens, None) is not None:
        raise EgocacheError(malformed)
    return TierFile(path, tiers)


def read_elan(path: Path) -> TierFile:
    """The tiers that have times of their own. An annotation is speech even before it is transcribed."""
    from pympi import Eaf

    check_size(path)
    try:
        document = Eaf(str(path.absolute()), suppress_version_warning=True)
        origins = [
            (PureWindowsPath(as_name(unquote(linked.get(key, "")))), int(linked.get("TIME_ORIGIN") or 0))
            for linked in document.media_descriptors
            for key in ("MEDIA_URL", "RELATIVE_MEDIA_URL")
        ]
    except KeyError as error:
        raise EgocacheError(f"{path}: is not a whole ELAN file: it lacks {error}") from None
    except Exception as error:  # pympi raises the bare class
        raise EgocacheError(f"{path}: is cut short or malformed: {error}") from None
    units = document.header.get("TIME_UNITS", "milliseconds")
    if units != "milliseconds":
        raise EgocacheError(f"{path}: counts time in {units}; only milliseconds are read")
    tiers = []
    for name, (aligned, referring, fields, _) in document.tiers.items():
        dependent = bool(fields.get("PARENT_REF"))
        if referring and not is_named_for_turns(name.strip()):
            continue
        annotations = _with_parents_slots(document, referring) if referring else aligned.values()
        times = [(document.timeslots.get(start), document.timeslots.get(end)) for start, end, *_ in annotations]
        timeless = any(None in pair for pair in times)
        if timeless and not dependent:
            raise EgocacheError(f"{path}: tier {name!r} has an annotation without a time; align it in ELAN")
        if not timeless:
            texts = [(text or "").strip() for _, _, text, *_ in annotations]
            intervals = [(start * 1000, end * 1000, text) for (start, end), text in zip(times, texts, strict=True)]
            tier = _tier_of(path, as_name(name.strip()), intervals)
            tiers.append(replace(tier, participant=bool(fields.get("PARTICIPANT")), dependent=dependent))
    return TierFile(path, tiers, origins)


def _with_parents_slots(document: Any, referring: dict[str, Any]) -> list[tuple[str | None, str | None, str]]:
    """A tier that says who spoke each annotation of its parent has no times of its own."""
    slots = {key: annotation[:2] for aligned, *_ in document.tiers.values() for key, annotation in aligned.items()}
    return [(*slots.get(parent, (None, None)), text) for parent, text, *_ in referring.values()]


def _time_origin(path: Path, origins: Sequence[tuple[PureWindowsPath, int]], media: Sequence[Path]) -> int:
    """The millisecond of the row's media at which ELAN's clock reads zero."""
    linked = [(url, origin) for url, origin in origins if url.name]
    matched: set[int] = set()
    for file in (PureWindowsPath(as_name(file.name)) for file in media):
        # A file that was converted keeps its stem.
        by_stem = {origin for url, origin in linked if url.stem.casefold() == file.stem.casefold()}
        by_name = {origin for url, origin in linked if url.name.casefold() == file.name.casefold()}
        matched |= by_name or by_stem
    choices = matched or {origin for _, origin in origins} or {0}
    listed = ", ".join(dict.fromkeys(f"{url.name} at {origin} ms" for url, origin in linked))
    if len(choices) > 1:
        raise EgocacheError(
            f"{path}: its media differ in TIME_ORIGIN ({listed}), and no single one fits "
            f"{' and '.join(file.name for file in media)}; name one of them alone, or files that start together"
        )
    if not matched and choices != {0}:
        log.warning(f"{path}: links none of the row's media; its TIME_ORIGIN is applied all the same ({listed})")
    return choices.pop()

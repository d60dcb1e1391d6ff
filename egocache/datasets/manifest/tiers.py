"""Praat's and ELAN's tiers, and which of them are speakers."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from egocache.datasets.text import as_name, check_size, parse_microseconds, parse_number, read_text
from egocache.errors import EgocacheError, log
from egocache.recordings import covered

MAX_TIERS = 256
SILENCE = {"", "sil", "<sil>", "silent", "silence", "sp", "<p:>", "#", "_"}  # as Praat and forced aligners mark it
NOT_A_SPEAKER = re.compile(
    r"(?<![a-z])(phone|phoneme|word|syllable|tone|pitch|gloss|translation|comment|note|remember|code|context|topic"
    r"|gesture|gaze|noise|event)s?(?![a-z])",
    re.IGNORECASE,
)
ALIGNER_WORDS = " - words"  # the Montreal Forced Aligner writes "A - words" and "A - phones" for speaker A
SAME_SPEECH = 0.8  # the share of their time that two tiers have in common

# Both forms of a TextGrid are one row of quoted texts and numbers. The long one has labels and [indices] between.
TEXTGRID_TOKEN = re.compile(r'("[^"]*(?:""[^"]*)*")|\[\d*\]|!.*|([-+.\d][^\s"]*)|[^\s="\[]+')


@dataclass(frozen=True)
class Tier:
    path: Path
    name: str
    spans: tuple[tuple[int, int], ...]  # microseconds
    participant: bool = False  # ELAN says whose it is
    dependent: bool = False  # it subdivides another tier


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
    """The interval tiers. An interval is speech unless its text is blank or a mark of silence."""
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

    def take_speech() -> tuple[tuple[int, int], ...]:
        spans = []
        for _ in range(take_count()):
            start = take_time()
            end = take_time()
            if take(quoted=True).casefold() not in SILENCE:
                spans.append((start, end))
        return tuple(spans)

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
            tiers.append(Tier(path, name, take_speech()))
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
        times = [(document.timeslots.get(start), document.timeslots.get(end)) for start, end, *_ in aligned.values()]
        dependent = bool(fields.get("PARENT_REF"))
        timeless = any(None in pair for pair in times)
        if timeless and not dependent:
            raise EgocacheError(f"{path}: tier {name!r} has an annotation without a time; align it in ELAN")
        if not (referring or timeless):
            spans = tuple((start * 1000, end * 1000) for start, end in times)
            tiers.append(Tier(path, as_name(name.strip()), spans, bool(fields.get("PARTICIPANT")), dependent))
    return TierFile(path, tiers, origins)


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


def choose_speakers(files: Sequence[list[Tier]], named: Sequence[str]) -> list[Tier]:
    """The tiers that are speakers, each under its speaker's name."""
    for tiers in files:
        if len(tiers) > MAX_TIERS:
            raise EgocacheError(f"{tiers[0].path}: has {len(tiers)} tiers; the limit is {MAX_TIERS}")
    everything = [tier for tiers in files for tier in tiers]
    where = ", ".join(str(tiers[0].path) for tiers in files)
    unknown = [name for name in named if all(tier.name != name for tier in everything)]
    if unknown:
        raise EgocacheError(f"{where}: no tier with times is named {unknown[0]!r}; there are: {_names(everything)}")
    chosen = []
    for tiers in files:
        taken = [tier for tier in tiers if tier.name in named] if named else _guess(tiers)
        if not taken:
            raise EgocacheError(f"{tiers[0].path}: `tiers` names none of its tiers: {_names(tiers)}")
        chosen += taken
    speakers = [replace(tier, name=tier.name.removesuffix(ALIGNER_WORDS)) for tier in chosen]
    if len({tier.name for tier in speakers}) < len(speakers):
        # One file a speaker, all from one template.
        if len({tier.path.stem for tier in speakers}) < len(speakers):
            raise EgocacheError(f"{where}: two speaker tiers have one name ({_names(speakers)}); rename one")
        speakers = [replace(tier, name=as_name(tier.path.stem)) for tier in speakers]
    for tier in speakers:
        if any(end < start for start, end in tier.spans):
            raise EgocacheError(f"{tier.path}: tier {tier.name!r} has an interval that ends before it starts")
    return speakers


def _guess(tiers: list[Tier]) -> list[Tier]:
    path = tiers[0].path
    ask = f"Name the speaker tiers in the manifest's `tiers` column, from: {_names(tiers)}"
    top = [tier for tier in tiers if not tier.dependent]
    if len(top) == 1:
        return top
    likely = [tier for tier in top if not NOT_A_SPEAKER.search(tier.name.removesuffix(ALIGNER_WORDS))]
    taken = [tier for tier in likely if tier.participant] or likely
    if not taken or (len(taken) == 1 and any(tier.spans for tier in likely if tier not in taken)):
        raise EgocacheError(f"{path}: can't tell which tiers are speakers. {ask}")
    for one, other in itertools.combinations(taken, 2):
        either = covered(one.spans + other.spans)
        both = covered(one.spans) + covered(other.spans) - either
        if both > SAME_SPEECH * either:
            raise EgocacheError(f"{path}: tiers {one.name!r} and {other.name!r} seem to mark the same speech. {ask}")
    left = [tier for tier in top if tier not in taken]
    and_not = f", and not {_names(left)}" if left else ""
    log.warning(
        f"{path}: took the tiers {_names(taken)} for speakers{and_not}; the manifest's `tiers` column can say otherwise"
    )
    return taken


def _names(tiers: Sequence[Tier]) -> str:
    return ", ".join(tier.name for tier in tiers)

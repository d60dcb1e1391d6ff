"""Labels, boxes and signals held against their media: in time, in the picture, and by the recording that they name.

What mostly can't fit is refused, unless the manifest states its unit. What only looks odd draws a notice.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from egocache.datasets.manifest.labels import BoxesInFile, SpeechInFile, is_one_of
from egocache.datasets.text import Row, Table
from egocache.errors import EgocacheError, log
from egocache.media.probe import frame_times
from egocache.plan import MICROSECONDS
from egocache.recordings import Box, Recording, Utterance, check_stated_length, covered

TIME_UNITS = {"seconds": "s", "milliseconds": "ms", "frames": "frames"}
PICTURE_SIZE = re.compile(r"([1-9]\d{0,4}) *[x\N{MULTIPLICATION SIGN}] *([1-9]\d{0,4})")
OVERRUN_SECONDS = 5  # that labels may run past the media without a word
EARLY_END = 0.1  # the share of the media within which labels end if they count minutes
HIGHEST_FRAME_RATE = 130
MINUTES_RATIO = 70  # labels outlast a length that counts minutes at most so many times, allowing for its rounding
FRACTION_REACH = 2  # a box in fractions can stick out of the picture
FEW_ASTRAY = 0.05
SMALLER_PICTURE = 0.55
DOMINANT = 0.9
SHORT_LENGTH_CURE = "Correct the `length`. To use only the start of these labels, put `seconds` in `label_unit`"


def place_speech(row: Row, files: Sequence[SpeechInFile], names: Sequence[str], media: Recording) -> list[Utterance]:
    """The files' speech, in microseconds of the recording."""
    speech = []
    for file in files:
        _note_other_recording(row, file.path, file.named, names)
        written = np.array([(said.start_us, said.end_us) for said in file.speech], float).reshape(-1, 2)
        spans = _place_times(row, "label_unit", file.path, written, media, file.has_unit).tolist()
        if spans and not media.has_media:
            cure = None if row.get("label_unit").casefold() in ("seconds", "s") else SHORT_LENGTH_CURE
            last_us = max(end for _, end in spans)
            check_stated_length(row.where, media.duration, file.path, last_us, cure)
        speech += [Utterance(said.speaker, *span) for said, span in zip(file.speech, spans, strict=True)]
    if not speech:
        log.warning(f"{files[0].path}: marks no speech, so the recording counts as silent throughout")
    else:
        _note_early_end(files[0].path, max(said.end_us for said in speech), media)
    if not row.get("tiers"):
        _note_dominant_speaker(files[0].path, speech, media)
    return speech


def place_boxes(row: Row, file: BoxesInFile, names: Sequence[str], media: Recording) -> Iterator[Box]:
    """The file's boxes, in microseconds of the recording and pixels of the picture as it is shown."""
    if not len(file.rows):
        log.warning(f"{file.path}: holds no box, so nobody is ever visible")
        return
    _note_other_recording(row, file.path, file.named, names)
    times = place_instants(row, "box_time_unit", file.path, file.rows[:, 0], media)
    corners = _place_corners(row, file.path, file.rows[:, 2:], media)
    for time, person, box in zip(times, file.rows[:, 1], corners, strict=True):
        yield Box(int(time), file.people[int(person)], *box.tolist())


def place_instants(
    row: Row, column: str, path: Table, written: np.ndarray, media: Recording, has_unit: bool = False
) -> np.ndarray:
    """Times from millionths of the unit in the manifest's `column` to microseconds of the recording."""
    spans = np.column_stack([written, written])  # each ends where it starts
    times = _place_times(row, column, path, spans, media, has_unit)[:, 0]
    _note_early_end(path, times.max(), media)
    return times


def _note_other_recording(row: Row, path: Table, named: Sequence[str], names: Sequence[str]) -> None:
    if named and not any(is_one_of(theirs, names) for theirs in named):
        log.warning(f"{row.where}: {path} says that it is for {named[0]!r}, but it is used for {names[0]!r}")


def _place_times(
    row: Row, column: str, path: Table, written: np.ndarray, media: Recording, has_unit: bool = False
) -> np.ndarray:
    """[n, 2] starts and ends, from millionths of the column's unit to microseconds."""
    stated = row.get(column).casefold()
    unit = _time_unit(row, column)
    spans = written
    if unit == "frames" and not has_unit:
        spans = _from_frames(row, written / MICROSECONDS, media)
    elif unit == "milliseconds" and not has_unit:
        spans = written / 1000
    starts, ends = spans.T / MICROSECONDS
    length = float(media.duration)
    astray = (ends > length + OVERRUN_SECONDS) | (starts < -OVERRUN_SECONDS)
    none_fits = bool(len(spans)) and ((starts >= length) | (ends < 0)).all()
    if astray.any() or none_fits:
        found = f"the times in {path} run from {starts.min():,.1f} to {ends.max():,.1f} s"
        found += f", but the {_what_lasts(media)} lasts {length:,.1f} s"
        if none_fits or (astray.mean() > 0.5 and not stated):
            may_guess = not (has_unit or stated)
            cause = _likely_cause(column, spans / MICROSECONDS, media, guess=may_guess, excerpt=not none_fits)
            raise EgocacheError(f"{row.where}: {found}. {cause}")
        is_judged_later = not media.has_media and starts.min() >= -OVERRUN_SECONDS  # by `check_stated_length`
        if (not stated or unit != "seconds") and not is_judged_later:
            log.warning(f"{row.where}: {found}")
    return spans.round().astype(np.int64)


def _time_unit(row: Row, column: str) -> str:
    stated = row.get(column).casefold() or "seconds"
    for name, short in TIME_UNITS.items():
        if stated in (name, short):
            return name
    raise EgocacheError(f"{row.where}: {column} is {row.get(column)!r}; choose from {', '.join(TIME_UNITS)}")


def _what_lasts(media: Recording) -> str:
    return "media" if media.has_media else "recording, by its `length`,"


def _likely_cause(column: str, times: np.ndarray, media: Recording, guess: bool, excerpt: bool) -> str:
    ratio = times.max() / float(media.duration)
    cures = []
    if not media.has_media and ratio <= MINUTES_RATIO:
        cures.append("The `length` must be in seconds, and not in minutes.")
    elif guess and media.video and ratio <= HIGHEST_FRAME_RATE and not (times % 1).any():
        cures.append(f"They look like frame numbers, not seconds: put `frames` in the manifest's `{column}`.")
    elif guess and HIGHEST_FRAME_RATE / 4 < ratio <= 2000:
        cures.append(f"They look like milliseconds, not seconds: put `milliseconds` in the manifest's `{column}`.")
    if excerpt:
        cures.append(f"If the media is the start of a longer recording, put `seconds` in the manifest's `{column}`.")
    return " ".join(cures) or "None of them falls within it; are they for this recording, and counted from its start?"


def _from_frames(row: Row, numbers: np.ndarray, media: Recording) -> np.ndarray:
    """Turn frame numbers into times by each frame's own timestamp, and beyond the ends by the mean rate."""
    times = np.array([time for source in media.video for time in frame_times(source)], float)
    if len(times) < 2:
        raise EgocacheError(f"{row.where}: counts time in frames, but has no video whose frames could be counted")
    beyond = (numbers - numbers.clip(0, len(times) - 1)) * np.diff(times).mean()
    return (np.interp(numbers, np.arange(len(times)), times) + beyond) * MICROSECONDS


def _note_early_end(path: Table, last_us: int, media: Recording) -> None:
    last = last_us / MICROSECONDS
    length = float(media.duration)
    if last < min(EARLY_END * length, length - OVERRUN_SECONDS):
        log.warning(
            f"{path}: ends at {last:,.1f} s, and the {_what_lasts(media)} goes on to {length:,.1f} s. "
            "Are its times in another unit, or does it cover only a part?"
        )


def _place_corners(row: Row, path: Table, written: np.ndarray, media: Recording) -> np.ndarray:
    assert media.picture is not None
    shown = np.array(media.picture[::-1])
    stated = row.get("box_unit").casefold()
    stored = (shown / media.video[0].stretch).round()
    size = stored  # of the picture that the boxes were drawn on
    given = PICTURE_SIZE.fullmatch("1x1" if stated == "fractions" else stated)
    if given:
        size = np.array([int(given[1]), int(given[2])])
    elif stated not in ("", "pixels"):
        raise EgocacheError(f"{row.where}: box_unit is {stated!r}; give pixels, fractions, or a size such as 1920x1080")
    reach = written[:, 2:].max(0)
    corners = written * np.tile(shown / size, 2)
    astray = are_astray(corners, media.picture).mean()
    found = f"{row.where}: the boxes in {path} reach {_size(reach)}, and their picture is taken to be {_size(size)}"
    cure = "If they were drawn on another size, put that in the manifest's `box_unit`, as in 1920x1080"
    if not stated and reach.max() <= FRACTION_REACH:
        raise EgocacheError(f"{found}. They look like fractions of it: put `fractions` in the manifest's `box_unit`")
    if astray == 1 or (astray >= 0.5 and not stated):
        raise EgocacheError(f"{found}, so {astray:.0%} of them lie outside it. {cure}")
    if astray > FEW_ASTRAY:
        log.warning(f"{found}, so {astray:.0%} of them lie outside it. {cure}")
    elif not stated and (reach <= SMALLER_PICTURE * size).all():
        log.warning(f"{found}, so all of them lie in its top left quarter. {cure}")
    elif not stated and (stored != shown).any():
        log.warning(f"{found}, as it is stored, though a player shows it at {_size(shown)}. {cure}")
    return corners


def are_astray(corners: np.ndarray, picture: tuple[int, int]) -> np.ndarray:
    """Which of [boxes, 4] have their centre outside a picture of this height and width."""
    centres = (corners[:, :2] + corners[:, 2:]) / 2
    return ((centres < 0) | (centres > picture[::-1])).any(1)


def _size(size: np.ndarray) -> str:
    return " x ".join(f"{side:.5g}" for side in size.round(2))


def _note_dominant_speaker(path: Table, speech: Sequence[Utterance], media: Recording) -> None:
    """A tier of coded segments, or a classifier's class for all speech, would otherwise pass for a person."""
    length = int(media.duration * MICROSECONDS)
    spans: dict[str, list[tuple[int, int]]] = {}
    for said in speech:
        spans.setdefault(said.speaker or "", []).append((said.start_us, min(said.end_us, length)))
    name = max(spans, key=lambda name: covered(spans[name]), default="")
    if not name:
        return
    main = spans.pop(name)
    others = [span for speakers_spans in spans.values() for span in speakers_spans]
    others_alone = covered(main + others) - covered(main)
    if covered(main) > DOMINANT * length:
        found = f"spans {covered(main) / length:.0%} of the recording"
    elif others_alone < (1 - DOMINANT) * covered(others):
        found = "covers nearly all that the others say"
    else:
        return
    log.warning(
        f"{path}: the speaker {name!r} {found}. Is that a person? The manifest's `tiers` column can list the speakers"
    )

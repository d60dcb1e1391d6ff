"""A CSV with a row a recording."""

import difflib
import itertools
import os
import unicodedata
from functools import partial
from pathlib import Path

from egocache.datasets import labels
from egocache.datasets.table import Row, as_name, as_person, parse_number, read_table
from egocache.errors import EgocacheError
from egocache.media.probe import probe_audio, probe_video
from egocache.plan import MICROSECONDS
from egocache.recordings import SPLITS, Annotations, Dataset, MediaError, Recording, align, anonymise, log

COLUMNS = ("id", "video", "audio", "labels", "tiers", "wearer", "split", "group", "boxes", "channel")
MAX_ID_LENGTH = 200
MAX_ROWS = 100_000
LIST_SEPARATORS = "|\n;,"  # the first that a cell holds is the one
LABEL_OVERRUN_SECONDS = 5


def read_manifest(path: Path, channel: int | None) -> Dataset:
    rows = list(itertools.islice(read_table(path, [("video", "audio")]), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise EgocacheError(f"{path}: lists too many recordings; the limit is {MAX_ROWS:,}")
    if not rows:
        raise EgocacheError(f"{path}: lists no recording")
    for column in sorted({column for row in rows for column in row.cells} - {*COLUMNS, ""}):
        close = difflib.get_close_matches(column, COLUMNS, 1)
        log.warning(f"{path}: column {column!r} is not used" + (f"; did you mean {close[0]!r}?" if close else ""))
    dataset = Dataset("manifest", None, channel=channel)
    seen: dict[str, Row] = {}
    for row in rows:
        name = _recording_id(row)
        if (other := seen.setdefault(name.casefold(), row)) is not row:
            raise EgocacheError(f"{row.where}: the id {name!r} is taken by {other.where}; give each row its own id")
        dataset.add(name, partial(_read_row, row, path.parent, name, channel))
    tested = {recording.group for recording in dataset.recordings if recording.split == "test"}
    for recording in dataset.recordings:
        if recording.split != "test" and recording.group in tested:
            raise EgocacheError(f"{path}: group {recording.group!r} is in both {recording.split} and test")
    return dataset


def _path(text: str, folder: Path) -> Path:
    text = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's raises on "~$a.csv")
    # A Mac stores accents decomposed, and elsewhere that is another name.
    spellings = [folder / each for each in (text, as_name(text), unicodedata.normalize("NFD", text))]
    return next(filter(_is_file, spellings), spellings[0])


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises on a name that is too long)


def _file(row: Row, column: str, folder: Path, text: str | None = None) -> Path | None:
    if not row.get(column):
        return None
    if not _is_file(path := _path(text or row.get(column), folder)):
        fault = MediaError if column in ("video", "audio") else EgocacheError
        raise fault(f"{row.where}: {column} names {path}, and there is no such file")
    return path


def _split(cell: str) -> list[str]:
    separator = next((mark for mark in LIST_SEPARATORS if mark in cell), LIST_SEPARATORS[0])
    return list(dict.fromkeys(part.strip() for part in cell.split(separator) if part.strip()))


def _media(row: Row) -> list[Path]:
    paths = [_path(row.get(column), Path()) for column in ("video", "audio") if row.get(column)]
    if not paths:
        raise EgocacheError(f"{row.where}: names neither a video nor an audio file")
    return paths


def _recording_id(row: Row) -> str:
    stem = _media(row)[0].stem
    name = as_name(row.get("id") or stem)
    if len(name) > MAX_ID_LENGTH or not name.isprintable() or "/" in name or "\\" in name or not name.strip("."):
        raise EgocacheError(f"{row.where}: {name[:50]!r} can't be an id: use a short printable name, not a path")
    return name


def _read_row(row: Row, folder: Path, name: str, channel: int | None) -> Recording:
    split = row.get("split").casefold() or "train"
    if split not in SPLITS:
        raise EgocacheError(f"{row.where}: split is {row.get('split')!r}; choose from {', '.join(SPLITS)}")
    if row.get("channel"):
        number = parse_number(row.get("channel"), "channel", row.where)
        if number < 1 or number % 1:
            raise EgocacheError(f"{row.where}: channel is {number}; channels count from 1")
        channel = int(number)
    annotations = _read_annotations(row, folder, name)

    video_path, audio_path = _file(row, "video", folder), _file(row, "audio", folder)
    video = probe_video(video_path) if video_path else None
    audio = probe_audio(sound_path) if (sound_path := audio_path or video_path) else None
    if video_path and video is None:
        raise MediaError(f"{video_path}: has no video stream; name it in the audio column")
    if audio_path and audio is None:
        raise MediaError(f"{audio_path}: has no audio stream")
    duration, sounds, pictures = align(audio, video)
    if annotations.speech:
        if annotations.speech[0].start_us >= duration * MICROSECONDS:
            raise EgocacheError(f"{row.where}: every label starts after the media ends; are their times in seconds?")
        last = max(said.end_us for said in annotations.speech) / MICROSECONDS
        if last > duration + LABEL_OVERRUN_SECONDS:
            log.warning(f"{row.where}: the labels run to {last:.1f} s, but the media ends at {float(duration):.1f} s")
    return Recording(name, split, as_name(row.get("group")) or name, duration, sounds, pictures, channel, annotations)


def _read_annotations(row: Row, folder: Path, name: str) -> Annotations:
    boxes_path = _file(row, "boxes", folder)
    if boxes_path and not row.get("video"):
        raise EgocacheError(f"{row.where}: has boxes but no video")
    speech, wearer, cell = None, as_person(row.get("wearer")), row.get("labels")
    parts = [cell] if _is_file(_path(cell, folder)) else _split(cell)
    if paths := [path for part in parts if (path := _file(row, "labels", folder, part))]:
        media = _media(row)
        names = [name, *(path.stem for path in media), *(path.name for path in media)]
        speech, speakers = labels.read_labels(paths, names, media, _split(as_name(row.get("tiers"))))
        if wearer not in speakers and (speakers or not wearer):
            raise EgocacheError(
                f"{row.where}: the wearer is {repr(wearer) if wearer else 'not given'}, "
                f"but the speakers in {', '.join(map(str, paths))} are: {', '.join(speakers)}"
            )
        if twins := [speaker for speaker in speakers if speaker != wearer and speaker.casefold() == wearer.casefold()]:
            log.warning(f"{row.where}: the speaker {twins[0]!r} counts as someone other than the wearer, {wearer!r}")
    annotations = anonymise(speech, wearer, labels.read_boxes(boxes_path) if boxes_path else None, boxes_path or folder)
    if boxes_path and not annotations.tracks:
        log.warning(f"{boxes_path}: holds no box, so nobody is ever visible")
    return annotations

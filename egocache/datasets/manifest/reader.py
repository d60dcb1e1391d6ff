"""A CSV with a row a recording."""

import difflib
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

from egocache.datasets.manifest.agreement import place_boxes, place_speech
from egocache.datasets.manifest.labels import LabelFiles, SpeechInFile
from egocache.datasets.people import anonymise, number_tracks, with_tracks
from egocache.datasets.text import (
    FILE_NAME,
    NUMBER,
    Row,
    Table,
    as_name,
    as_person,
    as_printable,
    parse_number,
    read_table,
)
from egocache.errors import EgocacheError, log
from egocache.media.display import easycom_banner
from egocache.media.probe import probe_audio, require_audio, require_video
from egocache.plan import MICROSECONDS
from egocache.recordings import (
    SPLITS,
    Annotations,
    AudioSource,
    Box,
    Dataset,
    MediaError,
    Recording,
    S,
    VideoSource,
    align,
    check_cutoffs,
)
from egocache.settings import DETECT
from egocache.store.metadata import MAX_NAME
from egocache.terminal.wording import FOLDERS, explain_path, is_media

MEDIA = ("video", "audio")
REQUIRED = [(*MEDIA, "length")]  # a header names at least one of these
COLUMNS = (
    *("id", *MEDIA, "length", "labels", "tiers", "wearer", "split", "group", "boxes", "channel", "track"),
    *("label_unit", "box_time_unit", "box_unit", "banner", "labels_by", "boxes_by"),
)
FILE_OR_LENGTH = re.compile(f"{FILE_NAME.pattern}|{NUMBER.pattern}", re.IGNORECASE)
MAX_ID_LENGTH = 200
MAX_ROWS, MAX_FILES = 100_000, 1000
_is_file = os.path.isfile  # Path's raises on a name that is too long
LIST_SEPARATORS = "|\n;,"  # the first that a cell holds is the one
SAME_START = Fraction(1, 10)  # an encoder's delay is less


def read_manifest(
    path: Path, channel: int | None, labels_only: bool = False, boxes: str | None = None, only: str | None = None
) -> Dataset:
    if path.is_dir() or (path.exists() and (is_media(path) or path.name in FOLDERS)):
        raise EgocacheError(f"{path}: is not a manifest. {explain_path(path)}")
    rows = read_table(path, REQUIRED, FILE_OR_LENGTH)
    return read_rows(path, rows, path.parent, channel, labels_only, boxes, only)


def read_rows(
    path: Path | str,
    listed: Iterable[Row],
    folder: Path,
    channel: int | None,
    labels_only: bool,
    boxes: str | None = None,
    only: str | None = None,
) -> Dataset:
    """The recordings in a manifest's rows, or only the one of that id.

    Their files are relative to `folder`, and `path` names them in messages.
    """
    rows = list(itertools.islice(listed, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise EgocacheError(f"{path}: lists too many recordings; the limit is {MAX_ROWS:,}")
    if not rows:
        raise EgocacheError(f"{path}: lists no recording")
    for column in sorted({column for row in rows for column in row.cells} - {*COLUMNS, ""}):
        close = difflib.get_close_matches(column, COLUMNS, 1)
        log.warning(f"{path}: column {column!r} is not used" + (f"; did you mean {close[0]!r}?" if close else ""))
    if boxes == DETECT and any(row.get("boxes") or "boxes" in row.tables for row in rows):
        log.warning(f"{path}: its boxes are not read, since --boxes {DETECT} takes their place")
        for row in rows:
            row.cells.pop("boxes", None)
            row.tables.pop("boxes", None)
            row.lists.pop("boxes", None)
    dataset = Dataset("manifest", None, channel=channel, boxes=boxes)
    seen, label_files = dict[str, Row](), LabelFiles()
    worn = any(row.get("wearer") for row in rows)  # then an empty cell is more likely a slip than a choice
    for row in rows:
        name = recording_id(row, folder)
        if (other := seen.setdefault(name.casefold(), row)) is not row:
            raise EgocacheError(f"{row.where}: the id {name!r} is taken by {other.where}; give each row its own id")
        if only in (None, name):
            dataset.add(name, partial(read_recording, row, folder, name, channel, label_files, labels_only, worn))
    if not worn and any(each.annotations.speech is not None for each in dataset.recordings):
        log.warning(f"{path}: names no wearer, so fit heads with --wearer each, or add a wearer column")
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


def _split(cell: str) -> list[str]:
    separator = next((mark for mark in LIST_SEPARATORS if mark in cell), LIST_SEPARATORS[0])
    return list(dict.fromkeys(part.strip() for part in cell.split(separator) if part.strip()))


def listed_paths(row: Row, column: str, folder: Path) -> list[Path]:
    """A file's own name may hold a separator."""
    parts = row.lists.get(column) or _split(row.get(column))
    if (
        column not in row.lists
        and (cell := row.get(column))
        and (_is_file(_path(cell, folder)) or not all(Path(part).suffix for part in parts))
    ):
        parts = [cell]
    if len(parts) > MAX_FILES:
        raise EgocacheError(f"{row.where}: {column} lists {len(parts):,} files; the limit is {MAX_FILES:,}")
    return [_path(part, folder) for part in parts]


def _files(row: Row, column: str, folder: Path) -> list[Path]:
    paths = listed_paths(row, column, folder)
    if missing := [path for path in paths if not _is_file(path)]:
        fault = MediaError if column in MEDIA else EgocacheError
        raise fault(f"{row.where}: {column} names {missing[0]}, and there is no such file")
    return paths


def _tables(row: Row, column: str, folder: Path) -> list[Table]:
    return [row.tables[column]] if column in row.tables else [*_files(row, column, folder)]


def _first_media(row: Row, folder: Path) -> list[Path]:
    """The first file of each column. They name the recording, and labels count from their start."""
    paths = [path for column in MEDIA for path in listed_paths(row, column, folder)[:1]]
    if not paths and not row.get("length"):
        raise EgocacheError(f"{row.where}: names neither a video nor an audio file, and gives no length in their place")
    return paths


def recording_id(row: Row, folder: Path) -> str:
    files = _first_media(row, folder) or listed_paths(row, "labels", folder)
    if not (given := row.get("id") or (files and files[0].stem)):
        raise EgocacheError(f"{row.where}: names no file to call the recording after, so give it an id")
    name = as_name(given) if given.isprintable() else as_printable(given)
    if len(name) > MAX_ID_LENGTH or "/" in name or "\\" in name or not name.strip("."):
        raise EgocacheError(f"{row.where}: {name[:50]!r} can't be an id: use a short printable name, not a path")
    return name


def _counted_from_one(row: Row, column: str) -> int | None:
    if not row.get(column):
        return None
    number = parse_number(row.get(column), column, row.where)
    if number < 1 or number % 1:
        raise EgocacheError(f"{row.where}: {column} is {number}; {column}s count from 1")
    return int(number)


def read_recording(
    row: Row, folder: Path, name: str, channel: int | None, label_files: LabelFiles, labels_only: bool, worn: bool
) -> Recording:
    split, group = row.get("split").casefold() or "train", as_printable(row.get("group")) or name
    if split not in SPLITS:
        raise EgocacheError(f"{row.where}: split is {row.get('split')!r}; choose from {', '.join(SPLITS)}")
    if len(group) > MAX_NAME:
        raise EgocacheError(f"{row.where}: its group has {len(group):,} characters; the limit is {MAX_NAME:,}")
    channel, track = _counted_from_one(row, "channel") or channel, _counted_from_one(row, "track")
    labels_by, boxes_by = _maker(row, "labels_by"), _maker(row, "boxes_by")
    first, wearer = _first_media(row, folder), as_person(row.get("wearer"))
    names = [name, *(path.stem for path in first), *(path.name for path in first)]
    # These are read before the media, so that a mistake in them stops the run even where the media is bad.
    said = _read_speech(row, label_files, _tables(row, "labels", folder), names, first, worn)
    if not first and not said:
        raise EgocacheError(f"{row.where}: names neither media nor labels; delete it if it is a row of totals")
    box_files = _tables(row, "boxes", folder)
    if box_files and (len(box_files) > 1 or not row.get("video")):
        raise EgocacheError(f"{row.where}: boxes must be one file, and need a video")
    sighted = label_files.boxes(box_files[0], names) if box_files else None

    present = all(_is_file(path) for column in MEDIA for path in listed_paths(row, column, folder))
    if not first or (labels_only and row.get("length") and not present and not sighted):
        timeline = PlacedMedia(_stated_length(row), (), ())
    else:
        timeline = place_files(_files(row, "video", folder), _files(row, "audio", folder), track)
    media = Recording(name, split, group, *timeline, channel, Annotations())
    speech = place_speech(row, said, names, media) if said else None
    boxes: Iterable[Box] | None = place_boxes(row, sighted, names, media) if sighted else None
    media, boxes = _cut_banner(row, media, boxes)
    where = sighted.path if sighted else folder
    annotations = anonymise(speech, wearer or None, None if boxes_by else boxes, where)
    _note_twins(row, annotations.names)
    if boxes is not None and boxes_by:
        annotations = with_tracks(annotations, number_tracks(boxes, where), boxes_by)
    return replace(media, annotations=replace(annotations, labels_by=labels_by if said else None))


def _cut_banner(row: Row, media: Recording, boxes: Iterable[Box] | None) -> tuple[Recording, Iterable[Box] | None]:
    """A box file counts the banner's columns, as EasyCom's own do."""
    if row.get("banner").casefold() not in ("", "easycom"):
        raise EgocacheError(f"{row.where}: banner is {row.get('banner')!r}; give easycom, or leave it empty")
    if not (row.get("banner") and media.picture):
        return media, boxes
    cut = easycom_banner(*media.picture)
    moved = boxes and (box._replace(x1=box.x1 - cut, x2=box.x2 - cut) for box in boxes)
    return replace(media, video=tuple(replace(source, banner=cut) for source in media.video)), moved


def _maker(row: Row, column: str) -> str | None:
    if len(text := as_printable(row.get(column))) > MAX_NAME:
        raise EgocacheError(f"{row.where}: its {column} has {len(text):,} characters; the limit is {MAX_NAME:,}")
    return text or None


def _stated_length(row: Row) -> Fraction:
    check_cutoffs(row.where, length := Fraction(row.microseconds("length"), MICROSECONDS))
    return length


def _note_twins(row: Row, people: Sequence[str]) -> None:
    plain: dict[str, str] = {}
    for name in people:
        if (twin := plain.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(".,:;"), name)) != name:
            log.warning(f"{row.where}: {twin!r} and {name!r} count as two people; spell them alike if they are one")


def _read_speech(
    row: Row, files: LabelFiles, paths: list[Table], names: list[str], media: list[Path], worn: bool
) -> list[SpeechInFile]:
    if not paths:
        return []
    tiers = row.lists.get("tiers") or _split(row.get("tiers"))
    said, speakers = files.speech(paths, names, media, list(map(as_name, tiers)))
    wearer = as_person(row.get("wearer"))
    if worn and wearer not in speakers and (any(file.speech for file in said) or speakers or not wearer):
        raise EgocacheError(
            f"{row.where}: the wearer is {repr(wearer) if wearer else 'not given'}, "
            f"but the speakers in {', '.join(map(str, paths))} are: {', '.join(speakers)}"
        )
    return said


class PlacedMedia(NamedTuple):
    duration: Fraction
    audio: tuple[AudioSource, ...]
    video: tuple[VideoSource, ...]


def place_files(videos: Sequence[Path], audios: Sequence[Path], track: int | None) -> PlacedMedia:
    """Put a row's files end to end on one clock. Without `audios`, the videos' own sound is used."""
    pictures = [require_video(path, "; name it in the audio column") for path in videos]
    sounds = [require_audio(path, track) for path in audios]
    for later in pictures[1:]:
        if (later.height, later.width) != (pictures[0].height, pictures[0].width):
            raise MediaError(f"{later.path}: has another picture size than {pictures[0].path}, which it continues")
    if not sounds:
        return _chain([PlacedMedia(*align(probe_audio(each.path, track), each)) for each in pictures])
    heard = _chain([PlacedMedia(*align(each, None)) for each in sounds])
    if not pictures:
        return heard
    seen = _chain([PlacedMedia(*align(None, each)) for each in pictures])
    _, (sound,), (picture,) = align(_on_the_clock_of(pictures[0], sounds[0]), pictures[0])
    sound_start, picture_start = sound.offset + sound.start, picture.offset + picture.start
    return PlacedMedia(
        max(sound_start + heard.duration, picture_start + seen.duration),
        _later([replace(each, moved=sound.moved) for each in heard.audio], sound_start),
        _later(seen.video, picture_start),
    )


def _on_the_clock_of(video: VideoSource, audio: AudioSource) -> AudioSource:
    """A file that starts at zero says nothing of another kind of file's clock, and a camcorder's starts anywhere."""
    start = audio.offset + audio.start
    if abs(start) < SAME_START and audio.container != video.container:
        return replace(audio, offset=audio.offset + video.start, moved=video.start != 0)
    if audio.path != video.path and abs(start - video.start) >= SAME_START:
        log.warning(
            f"{audio.path}: by their timestamps it starts at {float(start):.2f} s and {video.path} at "
            f"{float(video.start):.2f} s, so they are placed that far apart"
        )
    return audio


def _chain(chapters: Sequence[PlacedMedia]) -> PlacedMedia:
    """Each starts where the one before ends."""
    whole = PlacedMedia(Fraction(0), (), ())
    for each in chapters:
        audio, video = _later(each.audio, whole.duration), _later(each.video, whole.duration)
        whole = PlacedMedia(whole.duration + each.duration, whole.audio + audio, whole.video + video)
    return whole


def _later(sources: Sequence[S], by: Fraction) -> tuple[S, ...]:
    return tuple(replace(each, offset=each.offset + by) for each in sources)

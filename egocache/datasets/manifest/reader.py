"""A CSV with a row a recording."""

import difflib
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

from egocache.channels import Channel
from egocache.datasets.manifest.agreement import place_boxes, place_speech
from egocache.datasets.manifest.channel_column import channel_of, check_channels
from egocache.datasets.manifest.labels import LabelFiles, SpeechInFile
from egocache.datasets.manifest.paths import (
    MEDIA,
    existing_files,
    first_media,
    has_all_media,
    listed_paths,
    listed_tables,
    split_list,
)
from egocache.datasets.manifest.rotation import refusing_stale_boxes, stated_rotate, turn, without_rotate
from egocache.datasets.manifest.signals import signal_file
from egocache.datasets.manifest.timeline import PlacedMedia, place_files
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
from egocache.errors import EgocacheError, each_notice_once, log
from egocache.media.display import easycom_banner
from egocache.plan import MICROSECONDS
from egocache.recordings import (
    SPLITS,
    Annotations,
    Box,
    Dataset,
    Recording,
    check_cutoffs,
)
from egocache.settings import DETECT
from egocache.store.metadata import MAX_NAME
from egocache.terminal.wording import FOLDERS, explain_path, is_media

REQUIRED = [(*MEDIA, "length")]  # a header names at least one of these
COLUMNS = (
    *("id", *MEDIA, "length", "labels", "tiers", "wearer", "split", "group", "boxes", "channel", "track"),
    *("label_unit", "box_time_unit", "box_unit", "banner", "rotate", "labels_by", "boxes_by"),
    *("signals", "signal_time_unit"),
)
FILE_OR_LENGTH = re.compile(f"{FILE_NAME.pattern}|{NUMBER.pattern}", re.IGNORECASE)
MAX_ID_LENGTH = 200
MAX_ROWS = 100_000


def read_manifest(
    path: Path, channel: Channel, labels_only: bool = False, boxes: str | None = None, only: str | None = None
) -> Dataset:
    if path.is_dir() or (path.exists() and (is_media(path) or path.name in FOLDERS)):
        raise EgocacheError(f"{path}: is not a manifest. {explain_path(path)}")
    rows = read_table(path, REQUIRED, FILE_OR_LENGTH)
    if boxes != DETECT:
        rows = refusing_stale_boxes(rows)
    return dataset_from_rows(path, rows, path.parent, channel, labels_only, boxes, only)


@each_notice_once()  # a file may have a row for each wearer
def dataset_from_rows(
    path: Path | str,
    listed: Iterable[Row],
    folder: Path,
    channel: Channel,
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
    _note_unused_columns(path, rows)
    uneven = check_channels(path, rows, channel)
    if boxes == DETECT:
        _drop_boxes(path, rows)

    dataset = Dataset("manifest", None, channel=channel, boxes=boxes, uneven_channels=uneven)
    read = partial(
        read_recording,
        folder=folder,
        channel=channel,
        label_files=LabelFiles(),
        labels_only=labels_only,
        needs_wearer=_names_a_wearer(rows),  # then an empty cell is more likely a slip than a choice
    )
    rows_by_id: dict[str, Row] = {}
    for row in rows:
        name = recording_id(row, folder)
        other = rows_by_id.setdefault(name.casefold(), row)
        if other is not row:
            raise EgocacheError(f"{row.where}: the id {name!r} is taken by {other.where}; give each row its own id")
        if only in (None, name):
            dataset.add(name, partial(read, row, name=name))

    is_labelled = any(recording.annotations.speech is not None for recording in dataset.recordings)
    if is_labelled and not _names_a_wearer(rows):
        log.warning(f"{path}: names no wearer, so fit heads with --wearer each, or add a wearer column")
    _refuse_divided_groups(path, dataset.recordings)
    return dataset


def _names_a_wearer(rows: Sequence[Row]) -> bool:
    return any(row.get("wearer") for row in rows)


def _note_unused_columns(path: Path | str, rows: Sequence[Row]) -> None:
    given = {column for row in rows for column in row.cells}
    for column in sorted(given - {*COLUMNS, ""}):
        close = difflib.get_close_matches(column, COLUMNS, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        log.warning(f"{path}: column {column!r} is not used{hint}")


def _drop_boxes(path: Path | str, rows: Sequence[Row]) -> None:
    if not any(row.get("boxes") or "boxes" in row.tables for row in rows):
        return
    log.warning(f"{path}: its boxes are not read, since --boxes {DETECT} takes their place")
    for row in rows:
        row.cells.pop("boxes", None)
        row.tables.pop("boxes", None)
        row.lists.pop("boxes", None)


def _refuse_divided_groups(path: Path | str, recordings: Sequence[Recording]) -> None:
    tested = {recording.group for recording in recordings if recording.split == "test"}
    for recording in recordings:
        if recording.split != "test" and recording.group in tested:
            raise EgocacheError(f"{path}: group {recording.group!r} is in both {recording.split} and test")


def recording_id(row: Row, folder: Path) -> str:
    """The row's `id`, or else the stem of its first file."""
    files = first_media(row, folder) or listed_paths(row, "labels", folder)
    given = row.get("id")
    if not given and files:
        given = files[0].stem
    if not given:
        raise EgocacheError(f"{row.where}: names no file to call the recording after, so give it an id")
    name = as_name(given) if given.isprintable() else as_printable(given)
    if len(name) > MAX_ID_LENGTH or "/" in name or "\\" in name or not name.strip("."):
        raise EgocacheError(f"{row.where}: {name[:50]!r} can't be an id: use a short printable name, not a path")
    return name


def read_recording(
    row: Row,
    *,
    folder: Path,
    name: str,
    channel: Channel,
    label_files: LabelFiles,
    labels_only: bool,
    needs_wearer: bool,
) -> Recording:
    """One row as a recording called `name`. The row's own `channel` wins over the one given."""
    split = row.get("split").casefold() or "train"
    if split not in SPLITS:
        raise EgocacheError(f"{row.where}: split is {row.get('split')!r}; choose from {', '.join(SPLITS)}")
    group = _short_text(row, "group") or name
    channel = channel_of(row, channel)
    track = _counted_from_one(row, "track")
    labels_by = _short_text(row, "labels_by")
    boxes_by = _short_text(row, "boxes_by")
    rotate = stated_rotate(row)
    first_files = first_media(row, folder)
    # What a label or box file may call this recording, the likeliest first.
    names = [name, *(path.stem for path in first_files), *(path.name for path in first_files)]

    # Labels and boxes are read before the media, so that a mistake in them stops the run even where the media is bad.
    speech_tables = listed_tables(row, "labels", folder)
    speech_files = _read_speech(row, label_files, speech_tables, names, first_files, needs_wearer)
    if not first_files and not speech_files:
        raise EgocacheError(f"{row.where}: names neither media nor labels; delete it if it is a row of totals")
    box_tables = listed_tables(row, "boxes", folder)
    if box_tables and (len(box_tables) > 1 or not row.get("video")):
        raise EgocacheError(f"{row.where}: boxes must be one file, and need a video")
    box_file = label_files.boxes(box_tables[0], names) if box_tables else None
    signals = signal_file(row, folder)

    length_will_do = labels_only and row.get("length") and not box_file
    if not first_files or (length_will_do and not has_all_media(row, folder)):
        placed = PlacedMedia(_stated_length(row), audio=(), video=())
    else:
        placed = place_files(existing_files(row, "video", folder), existing_files(row, "audio", folder), track)
    media = Recording(name, split, group, placed.duration, placed.audio, placed.video, channel, Annotations())

    speech = place_speech(row, speech_files, names, media) if speech_files else None
    boxes: Iterable[Box] | None = place_boxes(row, box_file, names, media) if box_file else None
    if rotate is not None:
        media, boxes = turn(media, boxes, rotate)
    media, boxes = _cut_banner(row, media, boxes)

    where = box_file.path if box_file else folder
    wearer = as_person(row.get("wearer")) or None
    speakers_boxes = None if boxes_by else boxes  # a machine's tracks are not tied to speakers
    annotations = anonymise(speech, wearer, speakers_boxes, where)
    _note_twins(row, annotations.names)
    if boxes is not None and boxes_by:
        annotations = with_tracks(annotations, number_tracks(boxes, where), without_rotate(boxes_by))
    if speech_files:
        annotations = replace(annotations, labels_by=labels_by)
    return replace(media, annotations=annotations, signals=signals)


def _counted_from_one(row: Row, column: str) -> int | None:
    if not row.get(column):
        return None
    number = parse_number(row.get(column), column, row.where)
    if number < 1 or number % 1:
        raise EgocacheError(f"{row.where}: {column} is {number}; {column}s count from 1")
    return int(number)


def _cut_banner(row: Row, media: Recording, boxes: Iterable[Box] | None) -> tuple[Recording, Iterable[Box] | None]:
    """A box file counts the banner's columns, as EasyCom's own do."""
    if row.get("banner").casefold() not in ("", "easycom"):
        raise EgocacheError(f"{row.where}: banner is {row.get('banner')!r}; give easycom, or leave it empty")
    if not (row.get("banner") and media.picture):
        return media, boxes
    cut = easycom_banner(*media.picture)
    video = tuple(replace(source, banner=cut) for source in media.video)
    if boxes is not None:
        boxes = (box._replace(x1=box.x1 - cut, x2=box.x2 - cut) for box in boxes)
    return replace(media, video=video), boxes


def _short_text(row: Row, column: str) -> str | None:
    text = as_printable(row.get(column))
    if len(text) > MAX_NAME:
        raise EgocacheError(f"{row.where}: its {column} has {len(text):,} characters; the limit is {MAX_NAME:,}")
    return text or None


def _stated_length(row: Row) -> Fraction:
    length = Fraction(row.microseconds("length"), MICROSECONDS)
    check_cutoffs(row.where, length)
    return length


def _note_twins(row: Row, people: Sequence[str]) -> None:
    first_spellings: dict[str, str] = {}
    for name in people:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(".,:;")
        twin = first_spellings.setdefault(plain, name)
        if twin != name:
            log.warning(f"{row.where}: {twin!r} and {name!r} count as two people; spell them alike if they are one")


def _read_speech(
    row: Row, files: LabelFiles, paths: list[Table], names: list[str], media: list[Path], needs_wearer: bool
) -> list[SpeechInFile]:
    if not paths:
        return []
    tiers = row.lists.get("tiers") or split_list(row.get("tiers"))
    wearer = as_person(row.get("wearer"))
    speech_files, speakers = files.speech(paths, names, media, list(map(as_name, tiers)), wearer)
    is_blank = not speakers and not any(file.speech for file in speech_files)
    is_wearer_known = wearer in speakers or (wearer and is_blank)
    if needs_wearer and not is_wearer_known:
        raise EgocacheError(
            f"{row.where}: the wearer is {repr(wearer) if wearer else 'not given'}, "
            f"but the speakers in {', '.join(map(str, paths))} are: {', '.join(speakers)}"
        )
    return speech_files

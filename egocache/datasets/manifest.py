"""A CSV with a row a recording."""

import difflib
from dataclasses import replace
from functools import partial
from pathlib import Path

from egocache.datasets import labels
from egocache.datasets.table import Row, as_name, parse_number, read_table
from egocache.errors import EgocacheError
from egocache.media.probe import probe_audio, probe_video
from egocache.plan import MICROSECONDS
from egocache.recordings import SPLITS, Annotations, Dataset, MediaError, Recording, anonymise, log

COLUMNS = ("id", "video", "audio", "labels", "wearer", "split", "group", "boxes", "channel")
MAX_ID_LENGTH = 200


def read_manifest(path: Path, channel: int | None) -> Dataset:
    rows = list(read_table(path, [("video", "audio")]))
    if not rows:
        raise EgocacheError(f"{path}: lists no recording")
    for column in {column for row in rows for column in row.cells} - {*COLUMNS, ""}:
        close = difflib.get_close_matches(column, COLUMNS, 1)
        log.warning(f"{path}: column {column!r} is not used" + (f"; did you mean {close[0]!r}?" if close else ""))
    dataset = Dataset("manifest", None, channel=channel)
    seen: dict[str, Row] = {}
    for row in rows:
        name = _recording_id(row, path.parent)
        if (other := seen.setdefault(name.casefold(), row)) is not row:
            raise EgocacheError(f"{row.where}: the id {name!r} is taken by {other.where}; give each row its own id")
        dataset.add(name, partial(_read_row, row, path.parent, name, channel))
    tested = {recording.group for recording in dataset.recordings if recording.split == "test"}
    for recording in dataset.recordings:
        if recording.split != "test" and recording.group in tested:
            raise EgocacheError(f"{path}: group {recording.group!r} is in both {recording.split} and test")
    return dataset


def _file(row: Row, column: str, folder: Path) -> Path | None:
    if not row.get(column):
        return None
    path = folder / Path(row.get(column).replace("\\", "/")).expanduser()
    if not path.is_file():
        raise EgocacheError(f"{row.where}: {column} names {path}, and there is no such file")
    return path


def _media(row: Row, folder: Path) -> Path:
    path = _file(row, "video", folder) or _file(row, "audio", folder)
    if path is None:
        raise EgocacheError(f"{row.where}: names neither a video nor an audio file")
    return path


def _recording_id(row: Row, folder: Path) -> str:
    name = as_name(row.get("id") or _media(row, folder).stem)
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
    audio = probe_audio(audio_path or _media(row, folder))
    if video_path and video is None:
        raise MediaError(f"{video_path}: has no video stream; name it in the audio column")
    if audio_path and audio is None:
        raise MediaError(f"{audio_path}: has no audio stream")
    if audio and video and (audio.start >= video.end or video.start >= audio.end):
        raise MediaError(f"{video.path}: by their timestamps, its picture and the sound of {audio.path} never meet")
    sources = [source for source in (audio, video) if source]
    zero = min(source.start for source in sources)
    duration = max(source.end for source in sources) - zero
    if annotations.speech and annotations.speech[0].start_us >= duration * MICROSECONDS:
        raise EgocacheError(f"{row.where}: every label starts after the media ends; are their times in seconds?")
    return Recording(
        name,
        split,
        as_name(row.get("group")) or name,
        duration,
        (replace(audio, offset=-zero),) if audio else (),
        (replace(video, offset=-zero),) if video else (),
        channel,
        annotations,
    )


def _read_annotations(row: Row, folder: Path, name: str) -> Annotations:
    labels_path, boxes_path = _file(row, "labels", folder), _file(row, "boxes", folder)
    if boxes_path and not row.get("video"):
        raise EgocacheError(f"{row.where}: has boxes but no video")
    speech, wearer = None, as_name(row.get("wearer"))
    if labels_path:
        speech = labels.read_speech(labels_path, [name, _media(row, folder).stem])
        speakers = sorted({said.speaker for said in speech})
        if wearer not in speakers and (speakers or not wearer):
            raise EgocacheError(
                f"{row.where}: the wearer is {repr(wearer) if wearer else 'not given'}, "
                f"but the speakers in {labels_path} are: {', '.join(speakers)}"
            )
    return anonymise(speech, wearer, labels.read_boxes(boxes_path) if boxes_path else None, boxes_path or folder)

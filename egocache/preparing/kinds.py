"""What a file holds: video, sound, labels or boxes."""

import mimetypes
import os
import re
from collections.abc import Sequence
from pathlib import Path

from egocache.datasets.manifest.columns import SPEECH_COLUMNS
from egocache.datasets.manifest.labels import CORNERS, TABLES, TIERED
from egocache.datasets.text import Group, NoHeaderError, read_table
from egocache.errors import EgocacheError
from egocache.media.headerless import refuse_raw_file
from egocache.media.probe import first_video, open_media
from egocache.recordings import MediaError
from egocache.terminal.wording import is_media

# Boxes come first, since a table of them may also have columns that would do for labels.
HEADERS: dict[str, Sequence[Group]] = {
    "boxes": [(name,) for name in ("time", "person", *CORNERS)],
    "labels": SPEECH_COLUMNS,
}
# Python's own table of types lacks these, and not every system adds them.
MORE_MEDIA = (".m2ts", ".m4v", ".mxf", ".ts", ".flv", ".wmv", ".w64", ".caf", ".wma", ".sph")
PLAYLISTS = (".m3u", ".m3u8", ".pls")
PREVIEWS = (".lrv", ".lrf")
UNWRITABLE = re.compile(r"[\\\x00-\x1f\ud800-\udfff]")  # a manifest can't hold a path with one of these


def kind_of(path: Path) -> str:
    """The manifest's column for this file. The error says why it has none."""
    suffix = path.suffix.lower()
    if UNWRITABLE.search(path.as_posix()):
        raise EgocacheError("a manifest can't hold its name; rename it")
    if suffix in PLAYLISTS:
        raise EgocacheError("is a playlist")
    if suffix in PREVIEWS:
        raise EgocacheError("is a camera's small copy of a video")
    if is_named_as_media(path):
        return "video" if _has_picture(path) else "audio"
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise EgocacheError("can't be read")
    if suffix in TABLES:
        return _kind_of_table(path)
    if suffix in (".rttm", *TIERED):
        return "labels"
    refuse_raw_file(path)
    kind = _kind_by_content(path)
    if kind is None:
        raise EgocacheError("is not video, sound, labels or boxes")
    return kind


def is_named_as_media(path: Path) -> bool:
    return is_media(path) or path.suffix.lower() in MORE_MEDIA


def _kind_of_table(path: Path) -> str:
    for column, header in HEADERS.items():
        try:
            next(read_table(path, header), None)
        except NoHeaderError as error:
            lack = str(error).removeprefix(f"{path}: ")
            continue
        except EgocacheError as error:
            if not str(error).startswith(f"{path}, line"):  # a bad row is reported with its recording
                raise
        return column
    raise EgocacheError(f"is not boxes (time, person, {', '.join(CORNERS)}), and as labels: {lack}")


def _kind_by_content(path: Path) -> str | None:
    """FFmpeg opens much that is no recording, so the file must give sound or a second picture."""
    if _type_of(path).startswith("image/"):
        return None
    try:
        with open_media(path) as media:
            video = first_video(media)
            stream = video or next(iter(media.streams.audio), None)
            if stream is None or stream.codec_context is None:
                return None
            frames = media.decode(stream)
            if video:
                next(frames, None)
            if next(frames, None) is None:
                return None
            return "video" if video else "audio"
    except MediaError:
        return None


def _has_picture(path: Path) -> bool:
    """A file that can't be opened is judged by its name, so that its fault is reported with its recording."""
    try:
        if path.is_file():
            with open_media(path) as media:
                return first_video(media) is not None
    except MediaError:
        pass
    return not _type_of(path).startswith("audio/") and path.suffix.lower() not in (".flac", ".sph")


def _type_of(path: Path) -> str:
    return mimetypes.guess_type(path.name)[0] or ""

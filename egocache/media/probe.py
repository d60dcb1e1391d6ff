"""What a media file holds, from its headers."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Disposition, Stream

from egocache.recordings import AudioSource, MediaError, VideoSource

MAX_SIDE = 8192
MAX_RATE = 384_000
LFS_CAUSE = "a Git LFS pointer, not the file itself (run `git lfs pull` in the clone)"
# Other containers estimate a stream's length from the bit rate, or leave it out.
EXACT_HEADERS = ("mov", "wav", "flac")
# Recorders write tags in any encoding. PyAV 18, the last for Python 3.11, must be told to allow that; 19 can't be.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(24) == b"version https://git-lfs."


@contextmanager
def open_media(path: Path, engine: HWAccel | None = None) -> Iterator[InputContainer]:
    """Open a local file. FFmpeg's errors, also those raised later inside the block, come out naming it."""
    try:
        with av.open(
            str(path.absolute()), options={"protocol_whitelist": "file"}, hwaccel=engine, **LENIENT_TAGS
        ) as media:
            yield media
    except av.FFmpegError as error:
        raise MediaError(f"{path}: can't be decoded: {error.strerror}") from None


def seconds(ticks: int, stream: Stream | None) -> Fraction:
    assert stream is not None and stream.time_base is not None
    return Fraction(ticks * stream.time_base.numerator, stream.time_base.denominator)


def probe_audio(path: Path) -> AudioSource | None:
    """The file's first audio stream."""
    _refuse_stand_ins(path)
    with open_media(path) as media:
        if not media.streams.audio:
            return None
        stream = media.streams.audio[0]
        if stream.codec_context is None or not 0 < stream.codec_context.rate <= MAX_RATE:
            raise MediaError(f"{path}: the audio has an unknown codec, or a rate over {MAX_RATE} Hz")
        if media.format.name == "wav":
            _refuse_cut_wav(path)
        rate, channels = stream.codec_context.rate, stream.codec_context.channels
        return AudioSource(path, stream.index, *_extent(path, stream.index), Fraction(0), rate, channels)


def probe_video(path: Path) -> VideoSource | None:
    """The file's first video stream. Cover art is not video."""
    _refuse_stand_ins(path)
    with open_media(path) as media:
        stream = next((s for s in media.streams.video if not s.disposition & Disposition.attached_pic), None)
        if stream is None:
            return None
        if stream.codec_context is None or max(stream.codec_context.width, stream.codec_context.height) > MAX_SIDE:
            raise MediaError(f"{path}: the video has an unknown codec, or a side over {MAX_SIDE} pixels")
        # PyAV shows the header's rotation only on a decoded frame.
        frame = next(media.decode(stream), None)
        if frame is None:
            raise MediaError(f"{path}: the video stream holds no frame")
        turns = round(frame.rotation / 90) % 4
        height, width = (frame.width, frame.height) if turns % 2 else (frame.height, frame.width)
        codec = f"{stream.codec_context.name} {frame.format.name}"
        return VideoSource(path, stream.index, *_extent(path, stream.index), Fraction(0), height, width, turns, codec)


def _extent(path: Path, index: int) -> tuple[Fraction, Fraction]:
    with open_media(path) as media:
        stream = media.streams[index]
        start = stream.start_time or 0
        if stream.duration and media.format.name.split(",")[0] in EXACT_HEADERS:
            return seconds(start, stream), seconds(start + stream.duration, stream)
        stamps = ((p.dts if p.pts is None else p.pts, p.duration or 0) for p in media.demux(stream))
        end = max((stamp + length for stamp, length in stamps if stamp is not None), default=None)
        if end is None:
            raise MediaError(f"{path}: the {stream.type} stream is empty or has no timestamps")
        return seconds(start, stream), seconds(end, stream)


def _refuse_stand_ins(path: Path) -> None:
    try:
        cause = "empty" if path.stat().st_size == 0 else LFS_CAUSE if is_lfs_pointer(path) else None
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None
    if cause:
        raise MediaError(f"{path}: is {cause}")


def _refuse_cut_wav(path: Path) -> None:
    """FFmpeg shortens a cut WAV in silence, which would shift every file placed after it."""
    with path.open("rb") as file:
        kind, declared = struct.unpack("<4sI", file.read(8))
    written_to_a_pipe = declared >= 0x7FFF0000
    if kind == b"RIFF" and not written_to_a_pipe and declared > path.stat().st_size:
        raise MediaError(f"{path}: is truncated: {path.stat().st_size} of {declared + 8} bytes")

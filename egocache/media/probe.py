"""What a media file holds, from its headers."""

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from egocache.recordings import AudioSource, MediaError, VideoSource, check_length

MAX_SIDE = 8192
MIN_RATE, MAX_RATE = 1000, 384_000
# FFmpeg would draw text as a picture, and read a playlist's files, which no hash of ours covers.
NOT_MEDIA = ("tty", "bin", "xbin", "adf", "idf", "hls", "dash", "concat")
MAX_SHORTFALL = Fraction(1, 2)  # how much less than it declares a whole file may hold
LFS_CAUSE = "a Git LFS pointer, not the file itself (run `git lfs pull` in the clone)"
# Other containers estimate a stream's length from the bit rate, or leave it out.
EXACT_HEADERS = ("mov", "wav", "flac", "aiff")
# These declare one length for all their streams, unless they were written live.
WHOLE_FILE_HEADERS = ("matroska", "flv")
AVI_FRAMES_CHECKED = 100
MP3_LENGTH_TAGS = (b"Xing", b"Info", b"VBRI")
MP3_MAX_FRAME_BYTES = 2881
# Recorders write tags in any encoding. PyAV 18, the last for Python 3.11, must be told to allow that; 19 can't be.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(24) == b"version https://git-lfs."


@contextmanager
def naming_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise MediaError(f"{path}: can't be decoded: {error.strerror}") from None


@contextmanager
def open_media(path: Path, engine: HWAccel | None = None) -> Iterator[InputContainer]:
    """Open a local file. FFmpeg's errors, also those raised later inside the block, come out naming it."""
    options = {"protocol_whitelist": "file"}
    with naming_errors(path), av.open(str(path.absolute()), options=options, hwaccel=engine, **LENIENT_TAGS) as media:
        if media.format.name in NOT_MEDIA:
            raise MediaError(f"{path}: is text or a playlist, not media")
        yield media


def demux(media: InputContainer, index: int) -> Iterator[av.Packet]:
    """One stream's packets. Where the container allows, the others' bytes are not even read."""
    for stream in media.streams:
        if stream.index != index:
            stream.discard = Discard.all
    return media.demux(media.streams[index])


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
        if stream.codec_context is None or not MIN_RATE <= stream.codec_context.rate <= MAX_RATE:
            raise MediaError(f"{path}: the audio has an unknown codec, or a rate outside {MIN_RATE} to {MAX_RATE} Hz")
        rate, channels = stream.codec_context.rate, stream.codec_context.channels
        start, end = _extent(path, stream.index)
        # An MP3 file has no clock. What FFmpeg gives as its start is the encoder's delay.
        offset = -start if media.format.name == "mp3" else Fraction(0)
        return AudioSource(path, stream.index, start, end, offset, rate, channels)


def first_video(media: InputContainer) -> av.VideoStream | None:
    """Cover art is not video."""
    return next((stream for stream in media.streams.video if not stream.disposition & Disposition.attached_pic), None)


def probe_video(path: Path) -> VideoSource | None:
    _refuse_stand_ins(path)
    with open_media(path) as media:
        if (stream := first_video(media)) is None:
            return None
        if stream.codec_context is None or max(stream.codec_context.width, stream.codec_context.height) > MAX_SIDE:
            raise MediaError(f"{path}: the video has an unknown codec, or a side over {MAX_SIDE} pixels")
        # PyAV shows the header's rotation only on a decoded frame.
        frames = media.decode(stream)
        frame = next(frames, None)
        if frame is None:
            raise MediaError(f"{path}: the video stream holds no frame")
        if media.format.name == "avi" and stream.codec_context.has_b_frames:
            # AVI stores no time of showing. For H.264 FFmpeg makes one up, which puts some frames early.
            stamps = [later.pts or 0 for later in itertools.islice(frames, AVI_FRAMES_CHECKED)]
            if stamps != sorted(stamps):
                raise MediaError(f"{path}: AVI doesn't record when its reordered frames show; re-encode it as MP4")
        turns = round(frame.rotation / 90) % 4
        height, width = (frame.width, frame.height) if turns % 2 else (frame.height, frame.width)
        codec = f"{stream.codec_context.name} {frame.format.name}"
        return VideoSource(path, stream.index, *_extent(path, stream.index), Fraction(0), height, width, turns, codec)


def _extent(path: Path, index: int) -> tuple[Fraction, Fraction]:
    with open_media(path) as media:
        stream = media.streams[index]
        start, kind = seconds(stream.start_time or 0, stream), media.format.name.split(",")[0]
        if stream.duration and kind in EXACT_HEADERS:
            return start, start + seconds(stream.duration, stream)
        declared = Fraction(0)
        # Where FFmpeg only guessed the file's length, it gave every stream that guess.
        if kind in WHOLE_FILE_HEADERS and any(each.duration is None for each in media.streams):
            declared = Fraction(media.duration or 0, av.time_base)
            check_length(path, declared - start)
        elif kind == "mp3" and _mp3_declares_length(path):
            declared = seconds(stream.duration or 0, stream)
        ticks: dict[int, int] = {}
        for packet in media.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                stamp += packet.duration or 0
                ticks[packet.stream_index] = max(stamp, ticks.get(packet.stream_index, stamp))
        if index not in ticks:
            raise MediaError(f"{path}: the {stream.type} stream is empty or has no timestamps")
        ends = {each: seconds(stamp, media.streams[each]) for each, stamp in ticks.items()}
        if declared and (reached := max(ends.values())) < declared - MAX_SHORTFALL:
            raise MediaError(f"{path}: is truncated: it ends at {float(reached):.1f} of {float(declared):.1f} s")
        return start, ends[index]


def _mp3_declares_length(path: Path) -> bool:
    """The length is in a frame before the first one of sound. Without it FFmpeg guesses from the bit rate."""
    with open_media(path) as media, path.open("rb") as file:
        first = next(media.demux(audio=0)).pos or 0
        before = file.read(first - file.seek(max(0, first - MP3_MAX_FRAME_BYTES)))
    return any(tag + b"\0" in before for tag in MP3_LENGTH_TAGS)


def _refuse_stand_ins(path: Path) -> None:
    try:
        cause = "empty" if path.stat().st_size == 0 else LFS_CAUSE if is_lfs_pointer(path) else None
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None
    if cause:
        raise MediaError(f"{path}: is {cause}")
    _refuse_cut_riff(path)


def _refuse_cut_riff(path: Path) -> None:
    """FFmpeg shortens a cut WAV or AVI in silence, which would shift every file placed after it."""
    size, position = path.stat().st_size, 0
    with path.open("rb") as file:
        # A large AVI is a row of RIFF chunks. A large WAV is an RF64, whose length comes later in the header.
        while len(header := file.read(28)) == 28 and header.startswith((b"RIFF", b"RF64")):
            kind, short, long = struct.unpack("<4sI12xQ", header)
            declared = long if kind == b"RF64" else short
            if not declared or (kind == b"RIFF" and declared >= 0x7FFF0000):  # written to a pipe
                return
            if position + declared > size:
                raise MediaError(f"{path}: is truncated: {size} of {position + declared + 8} bytes")
            position = file.seek(position + 8 + declared + declared % 2)

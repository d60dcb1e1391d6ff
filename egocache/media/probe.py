"""What a media file holds, from its headers."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from egocache.errors import EgocacheError, log
from egocache.media.display import look_of, shown_size
from egocache.media.headerless import refuse_raw_file
from egocache.recordings import AudioSource, MediaError, VideoSource, check_length
from egocache.terminal.wording import counted

MAX_SIDE = 8192
MIN_RATE = 1000
MAX_RATE = 384_000
# FFmpeg would draw text as a picture, and read a playlist's files, which no hash of ours covers.
NOT_MEDIA = ("tty", "bin", "xbin", "adf", "idf", "hls", "dash", "concat")
MAX_DAMAGE = Fraction(1, 2)  # seconds of a stream that may be lost in one place before the file counts as bad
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
BYTE_ORDERS: dict[str, Literal["little", "big"]] = {"wav": "little", "aiff": "big"}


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
        refuse_raw_file(path, media.format.name)
        yield media


def demux(media: InputContainer, index: int) -> Iterator[av.Packet]:
    """One stream's packets. Where the container allows, the others' bytes are not even read."""
    for stream in media.streams:
        if stream.index != index:
            stream.discard = Discard.all
    return packets_of(media, [media.streams[index]])


def packets_of(media: InputContainer, streams: Sequence[Stream]) -> Iterator[av.Packet]:
    """These streams' packets to the end of the file. Files and live sources are all read through here.

    VLC ends an Ogg file on an empty packet, which PyAV 19 calls invalid. Nothing is lost if no packet follows it.
    """
    try:
        yield from media.demux(list(streams))
    except av.InvalidDataError:
        if container_of(media) != "ogg":
            raise
        for packet in media.demux(list(streams)):
            if packet.size:
                raise
            yield packet  # PyAV's mark of the end, which empties the decoder


def seconds(ticks: int, stream: Stream | None) -> Fraction:
    assert stream is not None and stream.time_base is not None
    return Fraction(ticks * stream.time_base.numerator, stream.time_base.denominator)


def container_of(media: InputContainer) -> str:
    return media.format.name.split(",")[0]


def probe_audio(path: Path, track: int | None = None) -> AudioSource | None:
    """The file's audio stream of that number, from 1. The default is the first."""
    _refuse_stand_ins(path)
    with open_media(path) as media:
        count = len(media.streams.audio)
        if not count:
            return None
        if track is None and count > 1:
            log.warning(f"{path}: only the first of its {count} audio tracks is used; a manifest's `track` chooses one")
        track = track or 1
        if track > count:
            raise EgocacheError(f"{path}: has {counted(count, 'audio track')}, so no track {track}")
        stream = media.streams.audio[track - 1]
        container = container_of(media)
        if stream.codec_context is None or not MIN_RATE <= stream.codec_context.rate <= MAX_RATE:
            raise MediaError(f"{path}: the audio has an unknown codec, or a rate outside {MIN_RATE} to {MAX_RATE} Hz")
        rate = stream.codec_context.rate
        channels = stream.codec_context.channels
        start, end = _extent(path, stream.index)
        # An MP3 file has no clock. What FFmpeg gives as its start is the encoder's delay.
        offset = -start if container == "mp3" else Fraction(0)
        if container in BYTE_ORDERS and stream.codec_context.name.startswith("pcm_"):
            _refuse_undeclared_sound(path, media, end - start)
        return AudioSource(path, stream.index, start, end, offset, rate, channels, track, container=container)


def _refuse_undeclared_sound(path: Path, media: InputContainer, declared: Fraction) -> None:
    bytes_per_second = (media.streams.audio[0].codec_context.bit_rate or 0) // 8
    sound_start = next(media.demux(audio=0)).pos or 0
    sound_end = sound_start + int(declared * bytes_per_second)
    more = _bytes_unaccounted_for(path, container_of(media), sound_end)
    if bytes_per_second and more > MAX_DAMAGE * bytes_per_second:
        raise MediaError(
            f"{path}: its header declares {float(declared):.1f} s, but about "
            f"{more / bytes_per_second:.1f} s more follow. "
            "To mend a WAV, run `ffmpeg -ignore_length 1 -i OLD.wav -c copy NEW.wav`"
        )


def first_video(media: InputContainer) -> av.VideoStream | None:
    """Cover art is not video."""
    return next((stream for stream in media.streams.video if not stream.disposition & Disposition.attached_pic), None)


def probe_video(path: Path) -> VideoSource | None:
    _refuse_stand_ins(path)
    with open_media(path) as media:
        stream = first_video(media)
        if stream is None:
            return None
        if stream.codec_context is None or max(stream.codec_context.width, stream.codec_context.height) > MAX_SIDE:
            raise MediaError(f"{path}: the video has an unknown codec, or a side over {MAX_SIDE} pixels")
        frames = media.decode(stream)
        frame = next(frames, None)
        if frame is None:
            raise MediaError(f"{path}: the video stream holds no frame")
        if media.format.name == "avi" and stream.codec_context.has_b_frames:
            # AVI stores no time of showing. For H.264 FFmpeg makes one up, which puts some frames early.
            stamps = [later.pts or 0 for later in itertools.islice(frames, AVI_FRAMES_CHECKED)]
            if stamps != sorted(stamps):
                raise MediaError(f"{path}: AVI doesn't record when its reordered frames show; re-encode it as MP4")
        look = look_of(stream, frame, path)
        start, end = _extent(path, stream.index)
        height, width = shown_size(frame, look)
        return VideoSource(
            path=path,
            index=stream.index,
            start=start,
            end=end,
            offset=Fraction(0),
            height=height,
            width=width,
            look=look,
            codec=f"{stream.codec_context.name} {frame.format.name}",
            container=container_of(media),
        )


def require_audio(path: Path, track: int | None = None) -> AudioSource:
    source = probe_audio(path, track)
    if source is None:
        raise MediaError(f"{path}: has no audio stream")
    return source


def require_video(path: Path, advice: str = "") -> VideoSource:
    source = probe_video(path)
    if source is None:
        raise MediaError(f"{path}: has no video stream{advice}")
    return source


def frame_times(source: VideoSource) -> list[Fraction]:
    """When each frame is shown in the recording, in order."""
    with open_media(source.path) as media:
        stamps = (packet.pts for packet in demux(media, source.index) if packet.size and not packet.is_discard)
        stream = media.streams[source.index]
        return sorted(source.offset + seconds(stamp, stream) for stamp in stamps if stamp is not None)


def _extent(path: Path, index: int) -> tuple[Fraction, Fraction]:
    """When a stream starts and ends: by its header where that is exact, and otherwise by its packets."""
    with open_media(path) as media:
        stream = media.streams[index]
        start = seconds(stream.start_time or 0, stream)
        container = container_of(media)
        if stream.duration and container in EXACT_HEADERS:
            return start, start + seconds(stream.duration, stream)
        declared = Fraction(0)
        # Where FFmpeg only guessed the file's length, it gave every stream that guess.
        if container in WHOLE_FILE_HEADERS and any(other.duration is None for other in media.streams):
            declared = Fraction(media.duration or 0, av.time_base)
            check_length(path, declared - start)
        elif container == "mp3" and _mp3_declares_length(path):
            declared = seconds(stream.duration or 0, stream)
        ends = _ends_by_packets(path, media, stream, start)
        if index not in ends:
            raise MediaError(f"{path}: the {stream.type} stream is empty or has no timestamps")
        reached = max(ends.values())
        if declared and reached < declared - MAX_DAMAGE:
            raise MediaError(f"{path}: is truncated: it ends at {float(reached):.1f} of {float(declared):.1f} s")
        return start, ends[index]


def _ends_by_packets(path: Path, media: InputContainer, stream: Stream, start: Fraction) -> dict[int, Fraction]:
    """When each of the file's streams ends, by index. The file is refused if the clock of `stream` restarts."""
    wanted = stream.index
    slack = int(MAX_DAMAGE / seconds(1, stream))
    last_ticks: dict[int, int] = {}
    for packet in packets_of(media, list(media.streams)):
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None:
            continue
        end = stamp + (packet.duration or 0)
        reached = last_ticks.get(packet.stream_index, end)
        # Other frames may be stored long after a later one. A keyframe never is.
        if packet.stream_index == wanted and packet.is_keyframe and reached - end > slack:
            raise clock_restarts(path, seconds(reached, stream) - start)
        last_ticks[packet.stream_index] = max(end, reached)
    return {index: seconds(ticks, media.streams[index]) for index, ticks in last_ticks.items()}


def clock_restarts(path: Path, after: Fraction) -> MediaError:
    return MediaError(
        f"{path}: its clock restarts after {float(after):.1f} s, as when two files are joined byte by byte. "
        "List the parts in the manifest as a|b, or re-encode the file"
    )


def _mp3_declares_length(path: Path) -> bool:
    """The length is in a frame before the first one of sound. Without it FFmpeg guesses from the bit rate."""
    with open_media(path) as media, path.open("rb") as file:
        first = next(media.demux(audio=0)).pos or 0
        position = file.seek(max(0, first - MP3_MAX_FRAME_BYTES))
        before = file.read(first - position)
    return any(tag + b"\0" in before for tag in MP3_LENGTH_TAGS)


def _refuse_stand_ins(path: Path) -> None:
    try:
        if path.stat().st_size == 0:
            raise MediaError(f"{path}: is empty")
        if is_lfs_pointer(path):
            raise MediaError(f"{path}: is {LFS_CAUSE}")
        refuse_raw_file(path)
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None
    _refuse_cut_riff(path)


def _refuse_cut_riff(path: Path) -> None:
    """FFmpeg shortens a cut WAV or AVI in silence, which would shift every file placed after it."""
    size = path.stat().st_size
    position = 0
    with path.open("rb") as file:
        # A large AVI is a row of RIFF chunks. A large WAV is an RF64, whose length comes later in the header.
        while True:
            header = file.read(28)
            if len(header) < 28 or not header.startswith((b"RIFF", b"RF64")):
                return
            kind, short, long = struct.unpack("<4sI12xQ", header)
            declared = long if kind == b"RF64" else short
            if not declared or (kind == b"RIFF" and declared >= 0x7FFF0000):  # written to a pipe
                return
            if position + declared > size:
                raise MediaError(f"{path}: is truncated: {size} of {position + declared + 8} bytes")
            position = file.seek(position + 8 + declared + declared % 2)


def _bytes_unaccounted_for(path: Path, kind: str, sound_end: int) -> int:
    """How many follow the declared sound and are no chunk, tag or padding.

    A recorder that loses power leaves a header that it last updated long before.
    """
    size = path.stat().st_size
    position = sound_end + sound_end % 2
    with path.open("rb") as file:
        while file.seek(position) + 8 <= size:
            name = file.read(4)
            length = int.from_bytes(file.read(4), BYTE_ORDERS[kind])
            if name.startswith(b"ID3"):
                return 0
            is_chunk = name.replace(b" ", b"").replace(b"_", b"").isalnum() and name not in (b"RIFF", b"FORM")
            if not is_chunk or position + 8 + length > size:
                file.seek(position)
                rest = iter(lambda: file.read(2**20), b"")
                is_padding = not any(part.strip(b"\0") for part in rest)
                return 0 if is_padding else size - position
            position += 8 + length + length % 2
    return 0

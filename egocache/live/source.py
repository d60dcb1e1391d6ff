"""A file, stream or device as pieces, each as soon as the frames that it needs have come."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import av
import numpy as np

from egocache import plan
from egocache.channels import Channel, as_channel, require_channels
from egocache.errors import EgocacheError, log
from egocache.live.clock import GAP
from egocache.live.microphone import DecodedSound
from egocache.media.audio import Jitter, decode_packet, frame_samples
from egocache.media.display import Display, checked_rotate, look_of, shown_size, turn_look
from egocache.media.headerless import require_rate
from egocache.media.prefetch import Background
from egocache.media.probe import LENIENT_TAGS, first_video, naming_errors, packets_of, probe_audio, probe_video, seconds
from egocache.recordings import MediaError, Source, VideoSource, align
from egocache.terminal.wording import counted

FRAME_LEAD = Fraction(1, 10)  # a cutoff's latest slot is at least this much before it
TIMEOUT = 15  # seconds without sound or picture
# How far one stream may run ahead before the other counts as stalled. A file loses no time by waiting.
PATIENCE = {"file": 5, "stream": 2}
# A decoder holds back a frame for each of its threads, which is many seconds of a slow video. Sound is cheap to keep.
FRAME_PATIENCE = {"file": 600, "stream": 2}
PIECES_AHEAD = 8


class MediaPiece(NamedTuple):
    """Some sound or one frame. A piece with neither says that no sound comes before its time."""

    time: Fraction
    end: Fraction
    sound: np.ndarray | None = None
    picture: Callable[[], np.ndarray] | None = None


Arrivals = Generator[MediaPiece | None, None, None]
SourceChannel = Channel | Literal["all"]
Chooser = Callable[[Sequence[int]], tuple[int | None, SourceChannel]]  # from each track's number of channels


def in_order(pieces: Iterator[MediaPiece], audio: bool, video: bool, kind: str) -> Iterator[MediaPiece]:
    """`kind` is "file" or "stream"."""
    for _, stretch in itertools.groupby(_by_clock(pieces, PATIENCE[kind]), lambda numbered: numbered[0]):
        yield from _merged((piece for _, piece in stretch), audio, video, kind)


def _by_clock(pieces: Iterator[MediaPiece], patience: float) -> Iterator[tuple[int, MediaPiece]]:
    """Pair each piece with how often the clock has gone back, and drop late pieces from the old clock."""
    # Both lists hold the sound's value and then the picture's.
    jumps = [0, 0]
    last = [-math.inf, -math.inf]
    for piece in pieces:
        this, other = (0, 1) if piece.picture is None else (1, 0)
        if piece.time < last[this] - GAP:
            jumps[this] += 1
        last[this] = float(piece.time)
        if jumps[this] >= jumps[other] or piece.time <= last[other] + patience:
            jumps[this] = max(jumps)
            yield jumps[this], piece


def _merged(pieces: Iterator[MediaPiece], audio: bool, video: bool, kind: str) -> Iterator[MediaPiece]:
    """Sound waits for the frames before it, unless those have stalled. Frames move the clock where sound is missing."""
    sounds = deque[MediaPiece]()
    frames = deque[MediaPiece]()
    last_end = heard = Fraction(-(2**63))
    for piece in itertools.chain(pieces, [None]):
        if piece is not None:
            queue = sounds if piece.picture is None else frames
            queue.append(piece)
        held = sounds or frames
        waited = held[-1].time - held[0].time if held else 0
        audio = piece is not None and bool(sounds or (audio and waited <= PATIENCE[kind]))
        video = piece is not None and bool(frames or (video and waited <= FRAME_PATIENCE[kind]))
        while (sounds or frames) and (sounds or not audio) and (frames or not video):
            if sounds and (not frames or sounds[0].end - FRAME_LEAD < frames[0].time):
                heard = sounds[0].end
                yield sounds.popleft()
                continue
            frame = frames.popleft()
            yield frame._replace(end=frame.time)
            if heard < frame.time < (sounds[0].time if sounds else math.inf):
                yield MediaPiece(frame.time, frame.time)
            last_end = frame.end
    # In a file the picture may outlast the sound.
    if last_end > heard:
        yield MediaPiece(last_end, last_end)


class LiveSource:
    """Yields a `MediaPiece` at a time, and can be read once. `source` is a path, `-`, or what else FFmpeg opens.

    The sound is one `channel` of one `track`, each counted from 1. With several, or "all", it is [samples, channels].
    A pipe can be opened only once, so `choose` may give the two once it is told each track's number of channels.
    `rotate` turns the picture clockwise, in degrees. If it is a function, it is asked once there is a picture.
    """

    def __init__(
        self,
        source: str | Path,
        *,
        format: str | None = None,
        options: Mapping[str, str] | None = None,
        channel: SourceChannel = None,
        track: int | None = None,
        choose: Chooser | None = None,
        rotate: int | Callable[[], int | None] | None = None,
    ) -> None:
        self._name = str(source)
        self._choose: Chooser = choose or (lambda _: (track, channel))
        self._rotate = rotate
        self.rotate: int | None = None  # as it is applied
        path = Path(source)
        self.is_file = format is None and path.is_file()
        if self.is_file:
            address = str(path.absolute())
        elif source == "-":
            address = "pipe:0"
        else:
            address = self._name
        video = probe_video(path) if self.is_file else None
        if format is not None and format not in av.formats_available:
            raise EgocacheError(f"--format {format}: this PyAV has no such format or device")
        require_rate(self._name, format, options or {})
        self.picture: tuple[int, int] | None = None  # upright
        pieces = self._read(address, format, dict(options or {}), video)
        self._pieces = pieces if self.is_file else self._until_silent(pieces)
        next(self._pieces)  # opens it
        self._early: list[MediaPiece] = []
        for piece in filter(None, self._pieces) if self._video else ():
            self._early.append(piece)
            if self.picture or (piece.end - self._early[0].time > TIMEOUT and not self.is_file):
                break
        if self._video and not self.picture:
            self._pieces.close()
            raise MediaError(f"{source}: its video stream gives no frame")

    def __iter__(self) -> Generator[MediaPiece, None, None]:
        with closing(self._pieces):
            pieces = itertools.chain(self._early, filter(None, self._pieces))
            self._early = []
            yield from in_order(pieces, bool(self._audio), bool(self._video), "file" if self.is_file else "stream")

    def _until_silent(self, pieces: Arrivals) -> Arrivals:
        """Read in a thread, since FFmpeg's own timeout starts afresh at each retry and never ends a pipe's read."""
        try:
            with closing(Background(pieces, PIECES_AHEAD, TIMEOUT)) as arriving:
                yield from arriving
        except TimeoutError:
            cause = f"sent no sound or picture for {TIMEOUT:g} s; check that it is running"
            raise MediaError(f"{self._name}: {cause}") from None

    def _read(self, address: str, format: str | None, options: dict[str, str], video: VideoSource | None) -> Arrivals:
        """Yield None as soon as the source is open, and after that its pieces."""
        timeout = None if self.is_file else TIMEOUT + 1  # frees the socket of a stream that we have given up on
        try:
            self._media = media = av.open(address, "r", format, options, timeout=timeout, **LENIENT_TAGS)
        except av.FFmpegError as error:
            raise MediaError(f"{self._name}: can't be opened: {error.strerror}") from None
        with media:
            if format is None and media.format.extensions:  # a stream's name alone can make FFmpeg take it for raw
                require_rate(self._name, media.format.name, options)
            self._video = first_video(media)
            sounds = media.streams.audio
            if not (sounds or self._video):
                raise MediaError(f"{self._name}: has no sound or picture that can be decoded")
            tracks = [sound.codec_context.channels if sound.codec_context else 0 for sound in sounds]
            track, channel = self._choose(tracks)
            self._channel: SourceChannel = "all" if channel == "all" else as_channel(channel)
            if track is not None and not 1 <= track <= len(sounds):
                raise EgocacheError(f"{self._name}: has {counted(len(sounds), 'audio track')}, so no track {track}")
            self.mixed = not isinstance(self._channel, str | tuple)  # whether its sound has become one channel
            self.track = (track or 1) if sounds else None
            self._audio = sounds[self.track - 1] if self.track else None
            placed = _placed(Path(self._name), track, video) if self.is_file else {}
            streams = [stream for stream in (self._audio, self._video) if stream is not None]
            if any(stream.codec_context is None for stream in streams):
                raise MediaError(f"{self._name}: has no sound or picture that can be decoded")
            self.rate: int = self._audio.codec_context.rate if self._audio else plan.SAMPLE_RATE
            self.channels: int = self._audio.codec_context.channels if self._audio else 0
            if self._channel != "all":
                require_channels(self._channel, self.channels, self._name)
            zero = min(seconds(stream.start_time or 0, stream) for stream in streams)
            self._offsets = {s.index: placed[s.index].offset if self.is_file else -zero for s in streams}
            self._ends = {index: source.offset + source.end for index, source in placed.items()}
            yield None
            yield from self._decode()

    def _decode(self) -> Iterator[MediaPiece]:
        position = None  # in samples
        warned = False
        if self._video and self.is_file:
            self._video.codec_context.thread_type = "AUTO"  # on a stream it would add latency
        with naming_errors(self._name):
            for packet in packets_of(self._media, [stream for stream in (self._audio, self._video) if stream]):
                try:
                    frames = decode_packet(packet)
                except av.FFmpegError:
                    if self.is_file and packet.stream.type == "video":
                        raise
                    if not warned:
                        log.warning(f"{self._name}: damaged packets are being left out")
                    frames = []
                    warned = True
                for frame in frames:
                    offset = self._offsets[packet.stream.index]
                    time = None if frame.pts is None else offset + seconds(frame.pts, packet.stream)
                    end = self._ends.get(packet.stream.index, math.inf)
                    if isinstance(frame, av.AudioFrame):
                        piece = self._sound(frame, time, position, end)
                        position = round(piece.end * self.rate)
                        yield piece
                    elif isinstance(frame, av.VideoFrame):
                        if time is None:
                            raise MediaError(f"{self._name}: its frames have no timestamps")
                        if time < end:
                            yield self._frame(frame, time, end)

    def _sound(
        self, frame: av.AudioFrame, time: Fraction | None, position: int | None, end: float | Fraction
    ) -> MediaPiece:
        """The frame's samples, placed by their timestamp as an extraction would place them."""
        if self._channel == "all":
            samples = frame_samples(frame, self._name, self.rate, tuple(range(1, self.channels + 1)))
        else:
            samples = frame_samples(frame, self._name, self.rate, self._channel)
        stamp = (position or 0) if time is None else math.ceil(time * self.rate)
        if position is None or position - stamp > GAP * self.rate:  # the clock starts, or starts again
            position = stamp
        correction = Jitter.of(self.rate, seconds(self.rate, self._audio)).correction(stamp - position)
        position = position + max(0, correction)
        samples = samples[max(0, -correction) :]
        if self.is_file:
            samples = samples[: max(0, math.ceil(end * self.rate) - position)]
        start = Fraction(position, self.rate)
        stop = Fraction(position + len(samples), self.rate)
        return MediaPiece(start, stop, samples.view(DecodedSound))

    def _frame(self, frame: av.VideoFrame, time: Fraction, end: float | Fraction) -> MediaPiece:
        if self.picture is None:
            assert self._video is not None
            asked = self._rotate() if callable(self._rotate) else self._rotate
            if asked is not None:
                self.rotate = checked_rotate(asked, "--rotate is")
            self._look = turn_look(look_of(self._video, frame, self._name), self.rotate or 0)
            self.picture = shown_size(frame, self._look)
        show = partial(Display(self._look, self._name), frame)
        return MediaPiece(time, end if isinstance(end, Fraction) else time, picture=show)


def _placed(path: Path, track: int | None, video: VideoSource | None) -> dict[int, Source]:
    audio = probe_audio(path, track)
    if not (audio or video):
        return {}
    _, sounds, pictures = align(audio, video)
    return {source.index: source for source in (*sounds, *pictures)}

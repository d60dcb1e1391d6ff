"""A recording's sound as 16-kHz blocks, placed by timestamp."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from egocache import plan
from egocache.channels import Channel, channel_numbers, count_channels, sound_shape
from egocache.errors import log
from egocache.media.prefetch import Background
from egocache.media.probe import MAX_DAMAGE, clock_restarts, demux, open_media, seconds
from egocache.media.resample import CausalResampler
from egocache.recordings import AudioSource, MediaError
from egocache.terminal.wording import counted

MIN_HOLE = Fraction(1, 10)  # a shorter one, in a sound file, is only the jitter of its timestamps
GAPLESS = ("wav", "aiff", "flac", "mp3", "aac", "ogg")  # these can't record a pause, so a hole in them is damage
CANCELLED = 0.1  # of the power that the mean of unrelated channels has
# Timestamps jitter. Sound may play this much after its stamp before we cut some out, but never before it.
MAX_LATENESS = Fraction(20, 1000)
MAX_AMPLITUDE = 1e9  # beyond this the power spectrum would near float32's range
BLOCKS_AHEAD = 4


class SoundLosses:
    """What one file's sound loses on its way to the model. A little is announced, and more is a fault.

    Places are samples from the start of the recording.
    """

    def __init__(self, source: AudioSource, channel: Channel) -> None:
        self._source = source
        self._channel = channel
        self._holes: list[tuple[int, int]] = []
        self._silent = list(channel_numbers(channel))  # the chosen channels that have had no sound so far
        self._power = self._power_apart = 0.0

    def hole(self, start: int, stop: int, damaged: bool) -> None:
        source = self._source
        length = Fraction(stop - start, source.rate)
        if (damaged or source.container in GAPLESS) and length > MAX_DAMAGE:
            span = f"{self._time(start)} to {self._time(stop)} s"
            raise MediaError(f"{source.path}: is truncated or corrupt: its sound from {span} can't be decoded")
        if length >= MIN_HOLE or (damaged and length > 0):
            self._holes.append((start, stop))

    def hear(self, planes: np.ndarray, mixed: np.ndarray) -> None:
        """`planes` are the channels that went into `mixed`."""
        for number, plane in zip(channel_numbers(self._channel), planes, strict=False):
            if number in self._silent and plane.any():
                self._silent.remove(number)
        self._power += _power(mixed)
        self._power_apart += _power(planes) / len(planes) ** 2

    def announce(self) -> None:
        path = self._source.path
        holes = self._holes
        if holes:
            lost = sum(stop - start for start, stop in holes) / self._source.rate
            log.warning(
                f"{path}: {lost:.2f} s of its sound are missing or damaged, in {counted(len(holes), 'place')} from "
                f"{self._time(holes[0][0])} s on. The model hears silence there, marked invalid"
            )
        silent = [f"channel {number}" for number in self._silent]
        if self._channel is None and not self._power_apart:
            silent = ["its sound"]
        for which in silent:
            log.warning(f"{path}: {which} is digital silence throughout; is it the right file, track and channel?")
        if self._power < CANCELLED * self._power_apart:
            log.warning(
                f"{path}: its channels cancel in their mean, so the model hears almost nothing. "
                "Choose one with the manifest's `channel` column or --channel"
            )

    def _time(self, place: int) -> str:
        """The time of a sample within its file, as a player shows it."""
        source = self._source
        return f"{max(0, place / source.rate - source.offset - source.start):.1f}"


def _power(samples: np.ndarray) -> float:
    flat = samples.ravel("K")
    return float(np.einsum("i,i", flat, flat))


class Jitter(NamedTuple):
    """How far a timestamp may be off, in samples. Files, streams and live callers all place sound by this rule."""

    early: int
    late: int

    @classmethod
    def of(cls, rate: int, tick: Fraction | int) -> "Jitter":
        """`tick` is the timestamps' precision in samples. A coarser stamp than one sample may be rounded up."""
        early = math.floor(tick) if tick > 1 else 0
        return cls(early, late=math.floor(MAX_LATENESS * rate))

    def correction(self, gap: int) -> int:
        """For sound stamped `gap` samples after the last: the silence to add, or if negative the samples to cut."""
        return 0 if -self.late <= gap <= self.early else gap


class _Piece(NamedTuple):
    """Sound at its file's own rate."""

    start: int  # in samples from the start of the recording
    samples: np.ndarray


class _Run(NamedTuple):
    """Decoded frames that follow on from one another, joined into one."""

    start: int  # in samples from the start of the recording
    dropped: int  # samples at its start that came too late to be used
    frame: av.AudioFrame


def read_sound(
    sources: Sequence[AudioSource], channel: Channel, first_block: int = 0
) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """Yield without end each block's samples, and which of its steps hold real audio [10].

    The samples are [32000], or [32000, channels] where several are chosen.
    """
    rate = sources[0].rate if sources else plan.SAMPLE_RATE
    resample = CausalResampler(rate)
    lead_in = max(0, first_block - 1)  # fills the resampler's history
    # Decoding and resampling each have a thread, so that neither holds up the model.
    with closing(Background(_gather(sources, channel, rate, lead_in), BLOCKS_AHEAD)) as blocks:
        resampled = ((resample(samples), real) for samples, real in blocks)
        with closing(Background(resampled, BLOCKS_AHEAD)) as ready:
            yield from itertools.islice(ready, first_block - lead_in, None)


def _gather(
    sources: Sequence[AudioSource], channel: Channel, rate: int, first_block: int
) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """Blocks at the sources' own rate."""
    size = rate * plan.BLOCK_SECONDS
    sources = [source for source in sources if source.offset + source.end >= first_block * plan.BLOCK_SECONDS]
    pieces = itertools.chain.from_iterable(_place(source, channel) for source in sources)
    piece = next(pieces, None)
    for block in itertools.count(first_block):
        samples = np.zeros(sound_shape(size, count_channels(channel)), np.float32)
        real = np.zeros(plan.BLOCK_STEPS, bool)
        while piece is not None:
            # These count from the block's first sample, and may lie outside the block.
            piece_start = piece.start - block * size
            piece_stop = piece_start + len(piece.samples)
            if piece_start >= size:
                break
            start = max(piece_start, 0)
            stop = min(piece_stop, size)
            if start < stop:
                samples[start:stop] = piece.samples[start - piece_start : stop - piece_start]
                first_step = start * plan.STEPS_PER_SECOND // rate
                last_step = (stop - 1) * plan.STEPS_PER_SECOND // rate
                real[first_step : last_step + 1] = True
            if piece_stop > size:
                break  # the rest of it belongs to the next block
            piece = next(pieces, None)
        yield samples, real


def _place(source: AudioSource, channel: Channel) -> Iterator[_Piece]:
    """One file's sound, in order and without overlap."""
    position = math.ceil((source.offset + source.start) * source.rate)
    end = math.ceil((source.offset + source.end) * source.rate)
    losses = SoundLosses(source, channel)
    held_back = []
    for run in _runs(source, position, losses):
        planes = _channels(run.frame, source.path, source.rate, channel)
        mixed = as_samples(planes, channel, source.path)
        losses.hear(as_float(planes, planes.dtype), mixed)
        position = run.start + len(mixed) - run.dropped
        room = max(0, end - run.start)
        piece = _Piece(run.start, mixed[run.dropped :][:room])
        if source.cut:
            yield piece
            if position >= end:
                return
        elif position < end - source.rate // plan.STEPS_PER_SECOND:
            yield piece
        elif position - end <= MAX_DAMAGE * source.rate:
            held_back.append(piece)  # Nobody need ask for more after these, so the file is judged first.
        else:
            raise MediaError(
                f"{source.path}: its sound goes on past the {float(source.end - source.start):.1f} s that its header "
                "declares; re-encode it"
            )
    if not source.cut:
        losses.hole(position, end, damaged=end - position > MAX_DAMAGE * source.rate)
        losses.announce()
    yield from held_back


def decode_packet(packet: av.Packet) -> list[av.AudioFrame | av.VideoFrame]:
    """An Ogg file may end on an empty packet, which a decoder refuses. PyAV's own mark of the end has no time."""
    return packet.decode() if packet.size or packet.dts is None else []


def _frames(media: av.container.InputContainer, index: int) -> Iterator[av.AudioFrame | None]:
    """None stands for a packet that can't be decoded."""
    for packet in demux(media, index):
        try:
            yield from (frame for frame in decode_packet(packet) if isinstance(frame, av.AudioFrame))
        except av.FFmpegError:
            yield None


def _runs(source: AudioSource, position: int, losses: SoundLosses) -> Iterator[_Run]:
    """The file's frames, joined up to a second at a time. `position` is where its first sample belongs.

    Work done for each of a codec's short frames would keep the interpreter from the model.
    """
    queue = av.AudioFifo()
    run_start = position
    run_dropped = 0
    run_format = None
    damaged = False
    max_step_back = math.floor(MAX_DAMAGE * source.rate)
    with open_media(source.path) as media:
        # Both are in samples. Scaled to whole numbers, they place a frame exactly and without slow fractions.
        origin = source.offset * source.rate
        tick = seconds(source.rate, media.streams[source.index])
        scale = origin.denominator * tick.denominator
        scaled_origin = int(origin * scale)
        scaled_tick = int(tick * scale)
        jitter = Jitter.of(source.rate, tick)
        for frame in _frames(media, source.index):
            if frame is None:
                damaged = True
                continue
            stamp = position
            if frame.pts is not None:
                stamp = -(-(scaled_origin + frame.pts * scaled_tick) // scale)  # rounded up
            if position - stamp > max_step_back:
                raise clock_restarts(source.path, Fraction(position, source.rate) - source.offset - source.start)

            correction = jitter.correction(stamp - position)
            follows_hole = correction > 0
            dropped = min(max(0, -correction), frame.samples)
            if follows_hole:
                losses.hole(position, stamp, damaged)
                position = stamp
            damaged = False

            frame_format = (frame.format.name, frame.layout.name, frame.sample_rate)
            if follows_hole or dropped or frame_format != run_format or queue.samples >= source.rate:
                yield from _drain(queue, run_start, run_dropped)
                queue = av.AudioFifo()
                run_start = position
                run_dropped = dropped
                run_format = frame_format
            frame.pts = None  # or the queue would insist on its own count
            queue.write(frame)
            position += frame.samples - dropped
    yield from _drain(queue, run_start, run_dropped)


def _drain(queue: av.AudioFifo, start: int, dropped: int) -> Iterator[_Run]:
    joined = queue.read()
    if joined is not None:
        yield _Run(start, dropped, joined)


def frame_samples(frame: av.AudioFrame, where: object, rate: int, channel: Channel) -> np.ndarray:
    return as_samples(_channels(frame, where, rate, channel), channel, where)


def _channels(frame: av.AudioFrame, where: object, rate: int, channel: Channel) -> np.ndarray:
    """[channels, samples] of those that are used, as stored."""
    channels = frame.layout.nb_channels
    if frame.sample_rate != rate or max(channel_numbers(channel), default=1) > channels:
        raise MediaError(f"{where}: the sample rate or channel count changes part-way")
    raw = frame.to_ndarray()
    planes = raw if frame.format.is_planar else raw.reshape(-1, channels).T
    return chosen_planes(planes, channel)


def chosen_planes(planes: np.ndarray, channel: Channel) -> np.ndarray:
    """Of [channels, samples], those that are used, in the chosen order."""
    return planes if channel is None else planes[[number - 1 for number in channel_numbers(channel)]]


def as_samples(planes: np.ndarray, channel: Channel, where: object) -> np.ndarray:
    """The chosen planes as floats: [samples, channels] where several were chosen, and else their mean."""
    if isinstance(channel, tuple):
        return np.column_stack([mix(plane[None], where) for plane in planes])
    return mix(planes, where)


def mix(planes: np.ndarray, where: object) -> np.ndarray:
    """The mean of [channels, samples] as floats. Files, streams and live callers all mix by this rule."""
    mean = planes[0] if len(planes) == 1 else planes.mean(axis=0, dtype=np.float32)
    samples = as_float(mean, planes.dtype)
    if planes.dtype.kind == "f" and not (np.abs(samples) < MAX_AMPLITUDE).all():
        raise MediaError(f"{where}: has samples that are NaN, infinite or absurdly large")
    return samples


def as_float(samples: np.ndarray, stored_as: np.dtype) -> np.ndarray:
    """Convert samples to float32, with full scale at 1."""
    samples = samples.astype(np.float32)
    if stored_as.kind == "f":
        return samples
    full_scale = 2 ** (8 * stored_as.itemsize - 1)
    if stored_as.kind == "u":
        samples = samples - full_scale
    return samples / np.float32(full_scale)

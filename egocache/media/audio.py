"""A recording's sound as 16-kHz mono blocks, placed by timestamp."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from egocache import plan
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

    def __init__(self, source: AudioSource, channel: int | None) -> None:
        self._source, self._channel = source, channel
        self._holes: list[tuple[int, int]] = []
        self._power = self._power_apart = 0.0

    def hole(self, start: int, stop: int, damaged: bool) -> None:
        source, length = self._source, Fraction(stop - start, self._source.rate)
        if (damaged or source.container in GAPLESS) and length > MAX_DAMAGE:
            span = f"{self._time(start)} to {self._time(stop)} s"
            raise MediaError(f"{source.path}: is truncated or corrupt: its sound from {span} can't be decoded")
        if length >= MIN_HOLE or (damaged and length > 0):
            self._holes.append((start, stop))

    def hear(self, planes: np.ndarray, mixed: np.ndarray) -> None:
        """`planes` are the channels that went into `mixed`."""
        self._power += _power(mixed)
        self._power_apart += _power(planes) / len(planes) ** 2

    def announce(self) -> None:
        path, holes = self._source.path, self._holes
        if holes:
            lost = sum(stop - start for start, stop in holes) / self._source.rate
            log.warning(
                f"{path}: {lost:.2f} s of its sound are missing or damaged, in {counted(len(holes), 'place')} from "
                f"{self._time(holes[0][0])} s on. The model hears silence there, marked invalid"
            )
        if not self._power_apart:
            which = f"channel {self._channel}" if self._channel else "its sound"
            log.warning(f"{path}: {which} is digital silence throughout; is it the right file, track and channel?")
        elif self._power < CANCELLED * self._power_apart:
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
        return cls(math.floor(tick) if tick > 1 else 0, math.floor(MAX_LATENESS * rate))

    def correction(self, gap: int) -> int:
        """For sound stamped `gap` samples after the last: the silence to add, or if negative the samples to cut."""
        return 0 if -self.late <= gap <= self.early else gap


def read_sound(
    sources: Sequence[AudioSource], channel: int | None, first_block: int = 0
) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """Yield without end each block's samples [32000], and which of its steps hold real audio [10]."""
    rate = sources[0].rate if sources else plan.SAMPLE_RATE
    resample = CausalResampler(rate)
    lead_in = max(0, first_block - 1)  # fills the resampler's history
    # Decoding and resampling each have a thread, so that neither holds up the model.
    with closing(Background(_gather(sources, channel, rate, lead_in), BLOCKS_AHEAD)) as blocks:
        resampled = ((resample(samples), real) for samples, real in blocks)
        with closing(Background(resampled, BLOCKS_AHEAD)) as ready:
            yield from itertools.islice(ready, first_block - lead_in, None)


def _gather(
    sources: Sequence[AudioSource], channel: int | None, rate: int, first_block: int
) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """Blocks at the sources' own rate."""
    size = rate * plan.BLOCK_SECONDS
    sources = [source for source in sources if source.offset + source.end >= first_block * plan.BLOCK_SECONDS]
    pieces = itertools.chain.from_iterable(_place(source, channel) for source in sources)
    piece = next(pieces, None)
    for block in itertools.count(first_block):
        samples, real = np.zeros(size, np.float32), np.zeros(plan.BLOCK_STEPS, bool)
        while piece is not None and (at := piece[0] - block * size) < size:
            start, stop = max(at, 0), min(at + len(piece[1]), size)
            if start < stop:
                samples[start:stop] = piece[1][start - at : stop - at]
                real[start * plan.STEPS_PER_SECOND // rate : (stop - 1) * plan.STEPS_PER_SECOND // rate + 1] = True
            if at + len(piece[1]) > size:
                break
            piece = next(pieces, None)
        yield samples, real


def _place(source: AudioSource, channel: int | None) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index of the first sample in the recording, mono samples), in order and without overlap."""
    position = math.ceil((source.offset + source.start) * source.rate)
    end = math.ceil((source.offset + source.end) * source.rate)
    losses, last = SoundLosses(source, channel), []
    for begin, late, frame in _runs(source, position, losses):
        planes = _channels(frame, source.path, source.rate, channel)
        mixed = mix(planes, source.path)
        losses.hear(as_float(planes, planes.dtype), mixed)
        position, piece = begin + len(mixed) - late, (begin, mixed[late:][: max(0, end - begin)])
        if source.cut:
            yield piece
            if position >= end:
                return
        elif position < end - source.rate // plan.STEPS_PER_SECOND:
            yield piece
        elif position - end <= MAX_DAMAGE * source.rate:
            last.append(piece)  # Nobody need ask for more after these, so the file is judged first.
        else:
            raise MediaError(
                f"{source.path}: its sound goes on past the {float(source.end - source.start):.1f} s that its header "
                "declares; re-encode it"
            )
    if not source.cut:
        losses.hole(position, end, damaged=end - position > MAX_DAMAGE * source.rate)
        losses.announce()
    yield from last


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


def _runs(source: AudioSource, position: int, losses: SoundLosses) -> Iterator[tuple[int, int, av.AudioFrame]]:
    """Frames that follow on, joined up to a second: where each run goes, and how many samples to drop from its start.

    Work done for each of a codec's short frames would keep the interpreter from the model.
    """
    run, begin, dropped, kind = av.AudioFifo(), position, 0, None
    with open_media(source.path) as media:
        stream = media.streams[source.index]
        origin, tick = source.offset * source.rate, seconds(source.rate, stream)  # in samples
        scale = origin.denominator * tick.denominator
        base, step = int(origin * scale), int(tick * scale)
        jitter, damaged, restart = Jitter.of(source.rate, tick), False, math.floor(MAX_DAMAGE * source.rate)
        for frame in _frames(media, source.index):
            if frame is None:
                damaged = True
                continue
            stamp = position if frame.pts is None else -(-(base + frame.pts * step) // scale)
            if position - stamp > restart:
                raise clock_restarts(source.path, Fraction(position, source.rate) - source.offset - source.start)
            correction = jitter.correction(stamp - position)
            early, late = correction > 0, min(max(0, -correction), frame.samples)
            if early:
                losses.hole(position, stamp, damaged)
            position, damaged = stamp if early else position, False
            before, kind = kind, (frame.format.name, frame.layout.name, frame.sample_rate)
            if early or late or kind != before or run.samples >= source.rate:
                if (joined := run.read()) is not None:
                    yield begin, dropped, joined
                run, begin, dropped = av.AudioFifo(), position, late
            frame.pts = None  # or the queue would insist on its own count
            run.write(frame)
            position += frame.samples - late
    if (joined := run.read()) is not None:
        yield begin, dropped, joined


def mono(frame: av.AudioFrame, where: object, rate: int, channel: int | None) -> np.ndarray:
    return mix(_channels(frame, where, rate, channel), where)


def _channels(frame: av.AudioFrame, where: object, rate: int, channel: int | None) -> np.ndarray:
    """[channels, samples] of those that are used, as stored."""
    channels = frame.layout.nb_channels
    if frame.sample_rate != rate or (channel or 1) > channels:
        raise MediaError(f"{where}: the sample rate or channel count changes part-way")
    raw = frame.to_ndarray()
    planes = raw if frame.format.is_planar else raw.reshape(-1, channels).T
    return planes[channel - 1 : channel] if channel else planes


def mix(planes: np.ndarray, where: object) -> np.ndarray:
    """The mean of [channels, samples] as floats. Files, streams and live callers all mix by this rule."""
    samples = as_float(planes[0] if len(planes) == 1 else planes.mean(axis=0, dtype=np.float32), planes.dtype)
    if planes.dtype.kind == "f" and not (np.abs(samples) < MAX_AMPLITUDE).all():
        raise MediaError(f"{where}: has samples that are NaN, infinite or absurdly large")
    return samples


def as_float(samples: np.ndarray, stored_as: np.dtype) -> np.ndarray:
    """Convert samples to float32, with full scale at 1."""
    samples, full_scale = samples.astype(np.float32), 2 ** (8 * stored_as.itemsize - 1)
    if stored_as.kind == "f":
        return samples
    return (samples - full_scale if stored_as.kind == "u" else samples) / np.float32(full_scale)

"""A recording's sound as 16-kHz mono blocks, placed by timestamp."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import av
import numpy as np

from egocache import plan
from egocache.media.probe import MAX_SHORTFALL, open_media, seconds
from egocache.media.resample import CausalResampler
from egocache.recordings import AudioSource, MediaError

# Timestamps jitter. Sound may play this much after its stamp before we cut some out, but never before it.
MAX_LATENESS = Fraction(20, 1000)
MAX_AMPLITUDE = 1e9  # beyond this the power spectrum would near float32's range


def read_sound(
    sources: Sequence[AudioSource], channel: int | None, first_block: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield without end each block's samples [32000], and which of its steps hold real audio [10]."""
    rate = sources[0].rate if sources else plan.SAMPLE_RATE
    size, resample = rate * plan.BLOCK_SECONDS, CausalResampler(rate)
    lead_in = max(0, first_block - 1)  # fills the resampler's history
    sources = [source for source in sources if source.offset + source.end >= lead_in * plan.BLOCK_SECONDS]
    pieces = itertools.chain.from_iterable(_place(source, channel) for source in sources)
    piece = next(pieces, None)
    for block in itertools.count(lead_in):
        samples, real = np.zeros(size, np.float32), np.zeros(plan.BLOCK_STEPS, bool)
        while piece is not None and (at := piece[0] - block * size) < size:
            start, stop = max(at, 0), min(at + len(piece[1]), size)
            if start < stop:
                samples[start:stop] = piece[1][start - at : stop - at]
                real[start * plan.STEPS_PER_SECOND // rate : (stop - 1) * plan.STEPS_PER_SECOND // rate + 1] = True
            if at + len(piece[1]) > size:
                break
            piece = next(pieces, None)
        samples = resample(samples)
        if block >= first_block:
            yield samples, real


def _place(source: AudioSource, channel: int | None) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index of the first sample in the recording, mono samples), in order and without overlap."""
    position = math.ceil((source.offset + source.start) * source.rate)
    end = math.ceil((source.offset + source.end) * source.rate)
    with open_media(source.path) as media:
        stream = media.streams[source.index]
        rounding = math.floor(seconds(1, stream) * source.rate) if seconds(source.rate, stream) > 1 else 0
        for frame in media.decode(stream):
            assert isinstance(frame, av.AudioFrame)
            samples = _mono(frame, source, channel)
            if frame.pts is not None:
                stamp = math.ceil((source.offset + seconds(frame.pts, stream)) * source.rate)
                if stamp > position + rounding:
                    position = stamp
                elif position - stamp > MAX_LATENESS * source.rate:
                    samples = samples[position - stamp :]
            yield position, samples[: max(0, end - position)]
            position += len(samples)
    if end - position > MAX_SHORTFALL * source.rate:
        missing = (end - position) / source.rate
        raise MediaError(f"{source.path}: is truncated: its sound ends {missing:.1f} s before its header says")


def _mono(frame: av.AudioFrame, source: AudioSource, channel: int | None) -> np.ndarray:
    channels = frame.layout.nb_channels
    if frame.sample_rate != source.rate or (channel or 1) > channels:
        raise MediaError(f"{source.path}: the sample rate or channel count changes part-way")
    raw = frame.to_ndarray()
    planes = raw if frame.format.is_planar else raw.reshape(-1, channels).T
    samples = planes[channel - 1].astype(np.float32) if channel else planes.mean(axis=0, dtype=np.float32)
    if raw.dtype.kind == "f":
        if not (np.abs(samples) < MAX_AMPLITUDE).all():
            raise MediaError(f"{source.path}: has samples that are NaN, infinite or absurdly large")
        return samples
    full_scale = 2 ** (8 * raw.itemsize - 1)
    return (samples - full_scale if raw.dtype.kind == "u" else samples) / np.float32(full_scale)

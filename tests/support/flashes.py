"""Media with a flash and a click at known times."""

import numpy as np

from egocache import Inputs, plan
from egocache.datasets import read_dataset
from egocache.media.blocks import read_blocks
from egocache.media.decoders import Decoders
from egocache.recordings import MediaError
from tests.support.media_files import grey, write_media, write_text

CLICK_MS = 2402
FLASH_MS, FLASH_SLOT = 2500, 5
STEADY = range(0, 4000, 50)
CODECS = {
    "mp4": {"codec": "libx264", "sound_codec": "aac"},
    "mov": {"codec": "libx264", "sound_codec": "pcm_s16le"},
    "mkv": {"codec": "ffv1", "sound_codec": "pcm_s16le"},
    "webm": {"codec": "libvpx-vp9", "sound_codec": "libopus", "deadline": "realtime"},
    "avi": {"codec": "mjpeg", "sound_codec": "pcm_s16le", "pixel_format": "yuvj420p"},
}


def flash(times=STEADY, at=FLASH_MS):
    return [(ms, grey(255 * (ms == at))) for ms in times]


def click(rate=48_000, start=0, seconds=4, at=CLICK_MS):
    samples = np.zeros(round(rate * (seconds - start)), np.int16)
    first = -(-at * rate // 1000) - round(start * rate)
    samples[first : first + rate // 2000] = 30_000
    return [(round(start * rate), samples)]


def write(name, frames=(), sounds=(), **options):
    return write_media(name, frames, sounds, **CODECS.get(name.split(".")[1], {}) | options)


def decode(video="", audio="", channel=None, first=0, cores=2):
    dataset = read_dataset(Inputs(manifest=write_text("m.csv", "video,audio", f"{video},{audio}"), channel=channel))
    for cause in dataset.faults.values():
        raise MediaError(cause)
    (recording,) = dataset.recordings
    blocks = range(first, plan.count_blocks(recording.cutoffs))
    return recording, list(read_blocks(recording, blocks, recording.picture, Decoders(cores)))


def assert_click(blocks, at=CLICK_MS, late_ms=1):
    """It is heard after the resampler's 4 ms and never sooner, to within a sample or two."""
    loudness = np.abs(np.concatenate([block.samples for block in blocks]))
    assert loudness.max() > 0.05
    heard_ms = np.argmax(loudness > loudness.max() / 2) / 16
    assert at + 3.8 <= heard_ms <= at + 4 + late_ms
    assert heard_ms // 200 == at // 200


def flashes(blocks):
    return np.flatnonzero(np.concatenate([block.frames for block in blocks]).mean((1, 2, 3)) > 128).tolist()


def noise(seconds=6):
    return [(0, np.random.default_rng(0).integers(-3000, 3000, 48_000 * seconds, np.int16))]

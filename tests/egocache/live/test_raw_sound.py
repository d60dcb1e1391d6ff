"""Formats that don't state their rate."""

from pathlib import Path

import pytest

from egocache import EgocacheError, LiveSource
from egocache.media.headerless import RAW_SOUND


@pytest.fixture
def call(in_an_empty_folder):
    Path("call.pcm").write_bytes(bytes(48_000))
    return "call.pcm"


@pytest.mark.parametrize("format", RAW_SOUND)
def test_raw_sound_needs_its_rate_and_is_read_at_it(call, format):
    with pytest.raises(EgocacheError, match=r"call\.pcm: .*--option sample_rate="):
        LiveSource(call, format=format)
    source = LiveSource(call, format=format, options={"sample_rate": "11025"})
    assert source.rate == 11025


def test_two_channels_are_never_read_as_one(call):
    with pytest.raises(EgocacheError, match="ch_layout=stereo"):
        LiveSource(call, format="s16le", options={"sample_rate": "8000", "channels": "2"})
    source = LiveSource(call, format="s16le", options={"sample_rate": "8000", "ch_layout": "stereo"})
    assert max(piece.end for piece in source) == 1.5


def test_a_format_that_ffmpeg_takes_from_the_address_needs_its_rate_too(call):
    Path(call).rename("call.ul")
    with pytest.raises(EgocacheError, match=r"raw mulaw sound .*sample_rate="):
        LiveSource("file:call.ul")


def test_raw_video_needs_its_rate(call):
    options = {"video_size": "40x40", "pixel_format": "rgb24"}
    with pytest.raises(EgocacheError, match="--option framerate="):
        LiveSource(call, format="rawvideo", options=options)
    source = LiveSource(call, format="rawvideo", options=options | {"framerate": "2"})
    assert max(piece.time for piece in source) == 4.5

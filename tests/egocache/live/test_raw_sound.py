"""Formats that don't state their rate."""

from pathlib import Path

import pytest

from egocache import EgocacheError, LiveSource
from egocache.media.headerless import RAW_SOUND
from tests.support.commands import run
from tests.support.media_files import noise_wav, write_text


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


@pytest.mark.parametrize("name", ["call.pcm", "call.RAW", "call.sw", "call.ul", "call.al"])
def test_a_raw_file_is_never_read_at_a_guessed_rate(call, name):
    Path(call).rename(name)
    with pytest.raises(EgocacheError, match="--option sample_rate="):
        LiveSource(name)
    result = run("egocache", "extract", "--manifest", write_text("m.csv", "audio", name), "--labels-only", "--dry-run")
    assert result.status == 1
    assert f"{name}: is raw sound, which doesn't state its rate" in result.out + result.err


def test_a_wav_with_a_raw_file_s_name_is_read(call):
    noise_wav("a.wav", 2).replace(call)
    assert max(piece.end for piece in LiveSource(call)) == 2


def test_raw_video_needs_its_rate(call):
    options = {"video_size": "40x40", "pixel_format": "rgb24"}
    with pytest.raises(EgocacheError, match="--option framerate="):
        LiveSource(call, format="rawvideo", options=options)
    source = LiveSource(call, format="rawvideo", options=options | {"framerate": "2"})
    assert max(piece.time for piece in source) == 4.5

"""Sound as microphones give it has the rows of the same sound in a file."""

import array
import ctypes
import itertools
from fractions import Fraction

import numpy as np
import pytest

import heads
from egocache import EgocacheError, LiveFeatures, LiveSource
from tests.support.commands import extract, fit
from tests.support.media_files import write_text, write_wav

RATE = 8000
SOUND = np.random.default_rng(0).integers(-9000, 9000, (RATE * 3 // 5, 3), np.int16)
FLOATS = (SOUND / 32768).astype(np.float32)
WIDE = SOUND.astype("<i4") << 16
BYTES = {
    "int16": SOUND.tobytes(),
    "int24": WIDE.view(np.uint8).reshape(-1, 4)[:, 1:].tobytes(),
    "int32": WIDE.tobytes(),
    "float32": FLOATS.tobytes(),
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("microphones")
    write_wav(folder / "a.wav", SOUND, RATE)
    manifest = write_text(folder / "m.csv", "id,audio,channel", "None,a.wav,", "2,a.wav,2")
    return extract(manifest, folder / "cache", streams=["audio"])


def rows(cutoffs):
    return np.stack([cutoff.rows["audio"] for cutoff in cutoffs])


def hear(cache, pieces, **options):
    live = LiveFeatures(cache.streams, rate=RATE, **options)
    return rows(cutoff for piece in pieces for cutoff in live.add_sound(piece))


def spans(length):
    """The first is long enough to show which axis has the channels. The next ones don't."""
    return list(itertools.pairwise([0, 101, 104, 105, 105, 107, *range(1001, length, 997), length]))


@pytest.mark.parametrize("channel", [None, 2])
def test_every_form_of_the_sound_gives_the_cache_s_rows(cache, channel):
    expected = hear(cache, [SOUND], channel=channel)
    np.testing.assert_allclose(expected, cache.recordings[str(channel)].read("audio"), 2e-3, 1e-4)
    assert not np.allclose(expected, hear(cache, [SOUND], channel=1), 2e-3, 1e-4)
    for pcm, data in BYTES.items():
        pieces = [data[start:stop] for start, stop in spans(len(data))]
        assert np.array_equal(hear(cache, pieces, channels=3, channel=channel, pcm=pcm), expected), pcm
    for turn in (np.asarray, np.transpose):
        pieces = [turn(FLOATS[start:stop]) for start, stop in spans(len(FLOATS))]
        assert np.array_equal(hear(cache, pieces, channel=channel), expected)
    data = BYTES["int16"]
    buffers = bytearray(data), memoryview(data), ctypes.create_string_buffer(data, len(data))
    for whole in (*buffers, array.array("h", data), SOUND.ravel()):
        assert np.array_equal(hear(cache, [whole], channels=3, channel=channel), expected)


def test_a_stamp_may_fall_inside_a_sample_and_a_reset_drops_the_half_that_waits(cache):
    live, data = LiveFeatures(cache.streams, rate=RATE, channels=3), BYTES["int16"]
    live.add_sound(data[:7])
    live.reset()
    cutoffs = [live.add_sound(data[start:stop], Fraction(start, 6 * RATE)) for start, stop in spans(len(data))]
    assert np.array_equal(rows(itertools.chain(*cutoffs)), hear(cache, [SOUND]))


def test_a_refused_piece_changes_nothing(cache):
    live, data = LiveFeatures(cache.streams, rate=RATE, channels=3), BYTES["int16"]
    live.add_sound(data[:1001])
    for piece, time, message in [
        (SOUND.astype(np.float32), 50, "reach 9,000, where full scale is 1.*divide them by 32768"),
        (SOUND + 0.5, None, "int16 scale"),
        ((SOUND // 3000).astype(float), None, "int16 scale"),  # a quiet room
        (FLOATS * np.nan, None, "NaN"),
        (SOUND[:, :2], None, r"shape \[4800, 2\]; give \[samples, 3\]"),
        (SOUND[:100, 0], None, "100 samples can't be 3 interleaved channels"),
        ([[0.1], [0.1, 0.2]], None, "differ in length"),
        ("a.wav", None, "give PCM bytes"),
        (data[:3], np.nan, "not a time"),
    ]:
        with pytest.raises(EgocacheError, match=message):
            live.add_sound(piece, time)
    assert np.array_equal(rows(live.add_sound(data[1001:])), hear(cache, [SOUND]))


def test_floats_that_clip_are_taken_as_they_are(cache):
    loud = FLOATS[:, 0] * 9
    expected = extract(write_text("m.csv", "audio", write_wav("a.wav", loud, RATE)), "loud", streams=["audio"])
    np.testing.assert_allclose(hear(cache, [loud]), expected.recordings["a"].read("audio"), 2e-3, 1e-4)
    assert loud.max() > 2 and len(hear(cache, [2 * np.sign(loud)])) == 3


def test_a_source_at_the_wrong_scale_goes_on_with_one_notice(cache, caplog):
    source = LiveSource(write_wav("a.wav", SOUND[:, 0].astype(np.float32), RATE))
    assert len(hear(cache, (piece.sound for piece in source))) == 3
    assert caplog.text.count("damaged or at another scale") == 1


def test_bad_descriptions_of_the_sound(cache):
    for options, message in [
        ({"channel": 0}, "channel 0: channels count from 1"),
        ({"channels": 2, "channel": 3}, "has 2 channels, so no channel 3"),
        ({"channels": 1.5}, "whole number"),
        ({"pcm": "mp3"}, "choose from int16"),
        ({"channel": 2}, "has 1 channel, so no channel 2. If its channels are interleaved"),
    ]:
        with pytest.raises(EgocacheError, match=message):
            hear(cache, [BYTES["int16"]], **options)


def test_a_session_hears_the_run_s_channel_in_bytes_and_in_arrays(sample_cache, narrow):
    fitted = fit(sample_cache, fusion="audio", epochs=1, seeds=(0,))
    chosen = heads.Live(fitted, rate=RATE, channels=3).add_sound(BYTES["int16"])
    alone = heads.Live(fitted, rate=RATE).add_sound(SOUND[:, 1])
    live = heads.Live(fitted, rate=RATE)
    in_pieces = live.add_sound(SOUND[:2000]) + live.add_sound(SOUND[2000:])
    assert np.array_equal(chosen[2].forecast, alone[2].forecast)
    assert np.array_equal(chosen[2].forecast, in_pieces[2].forecast)
    with pytest.raises(EgocacheError, match="the sound: has 3 channels, so no channel 4"):
        heads.Live(fitted, rate=RATE, channels=3, channel=4)

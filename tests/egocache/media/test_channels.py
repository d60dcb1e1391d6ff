"""Several channels, from the option or a manifest's cell to the decoded samples."""

import numpy as np
import pytest

import egocache
from egocache import EgocacheError, Inputs, LiveSource
from egocache.datasets import read_dataset
from egocache.media.blocks import read_blocks
from egocache.media.decoders import Decoders
from tests.support.commands import run
from tests.support.media_files import noise_frames, write_media, write_text, write_wav

SOUND = np.random.default_rng(0).integers(-9000, 9000, (64_000, 3), np.int16)


@pytest.fixture(autouse=True)
def sound_file():
    write_wav("a.wav", SOUND, 16_000)


def decoded(channel, first_block=0, **columns):
    (recording,) = read_dataset(Inputs(recordings=[columns or {"audio": "a.wav"}], channel=channel)).recordings
    blocks = read_blocks(recording, range(first_block, 2), None, Decoders(1))
    return np.concatenate([block.samples for block in blocks])


def chosen_by(*lines, **options):
    dataset = read_dataset(Inputs(manifest=write_text("m.csv", *lines), **options))
    return [recording.channel for recording in dataset.recordings]


@pytest.mark.parametrize("channel", [(1, 2), (3, 1), (2, 3, 1)])
def test_the_samples_are_the_file_s_own_in_the_chosen_order(channel):
    expected = SOUND[:, np.array(channel) - 1] / np.float32(32768)
    assert np.array_equal(decoded(channel), expected)
    source = LiveSource("a.wav", channel=channel)
    assert np.array_equal(np.concatenate([piece.sound for piece in source if piece.sound is not None]), expected)


@pytest.mark.parametrize("rate", [8000, 22_050])
def test_each_channel_is_resampled_as_if_it_were_alone(rate):
    write_wav("a.wav", SOUND, rate)
    both = decoded((3, 1))
    assert np.array_equal(both, np.column_stack([decoded(3), decoded(1)]))
    assert np.array_equal(decoded((3, 1), first_block=1), both[32_000:])


def test_a_recording_without_sound_is_silent_on_every_channel():
    samples = decoded((1, 2), video=write_media("mute.mkv", noise_frames(4)))
    assert samples.shape == (64_000, 2)
    assert not samples.any()


def test_one_dead_channel_is_named(caplog):
    write_wav("a.wav", SOUND * np.array([1, 1, 0], np.int16), 16_000)
    decoded((3, 1))
    assert "channel 3 is digital silence" in caplog.text
    assert "channel 1" not in caplog.text


@pytest.mark.parametrize("cell", ['"3,1"', '"3, 1"', "3|1", "3 1", "3;1", "3+1", "3 and 1", '"[3, 1]"', "'3|1"])
def test_a_cell_as_people_type_it(cell):
    assert chosen_by("audio,channel", f"a.wav,{cell}") == [(3, 1)]


@pytest.mark.parametrize(
    ("lines", "is_noted"),
    [
        (["id,audio,channel,group", "a,a.wav,1,2", "b,a.wav,2,1"], True),
        (["id,audio,channel,group", "a,a.wav,1,2", "b,a.wav,1,1"], False),
        (["id,audio,channel,track", "a,a.wav,2,1"], False),
    ],
)
def test_a_bare_list_that_fills_a_short_row_is_pointed_out(caplog, lines, is_noted):
    chosen_by(*lines)
    assert ("If you meant two channels, write" in caplog.text) == is_noted


def test_a_row_s_choice_wins_over_the_option(caplog):
    lines = "id;audio;channel", "a;a.wav;2,1", "b;a.wav;"
    assert chosen_by(*lines, channel="1,2") == [(2, 1), (1, 2)]
    assert not caplog.text
    assert chosen_by(*lines[:2], channel="1,2") == [(2, 1)]
    assert "--channel 1,2 is not used" in caplog.text
    assert chosen_by("audio;channel", "a.wav;2,00") == [2]
    described = read_dataset(Inputs(recordings=[{"audio": "a.wav", "channel": np.array([3, 2])}]))
    assert described.recordings[0].channel == (3, 2)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (["a,a.wav,1.2"], "as if a spreadsheet had made"),
        (["a,a.wav,02-Jan"], "as if a spreadsheet had made"),
        (["a,a.wav,1/2/2026"], "as if a spreadsheet had made"),
        (["a,a.wav,1,2,"], "so 1,2 may be two channels"),
        (["a,a.wav,1|1"], "line 2: channel 1.1: names channel 1 twice"),
        (["a,a.wav,1|4"], "a.wav: has 3 channels, so no channel 4"),
        (["a,a.wav,0|1"], "channels count from 1"),
        (["a,a.wav,left|right"], "several in order, such as 1,2"),
        (["a,absent.wav,1|2", "b,a.wav,2"], "line 3: chooses channel 2, but m.csv, line 2 chooses channels 1,2"),
        (["a,absent.wav,1|2", "b,a.wav,"], "line 3: chooses the mean of the channels, but"),
    ],
)
def test_a_bad_cell_is_refused(rows, cause):
    with pytest.raises(EgocacheError, match=cause):
        chosen_by("id,audio,channel,group", *rows)


@pytest.mark.parametrize(
    ("given", "cause"),
    [("2,2", "twice"), ([], "whole number"), (1.5, "whole number"), ({1, 2}, "in order"), (range(1, 99), "the limit")],
)
def test_a_bad_option_is_refused(given, cause):
    with pytest.raises(EgocacheError, match=cause):
        Inputs(manifest="m.csv", channel=given)


def test_the_dry_run_and_the_cache_tell_each_row_s_order():
    write_text("m.csv", "id,audio,channel", "a,a.wav,2|1", "b,a.wav,")
    command = "egocache", "extract", "--manifest", "m.csv", "--labels-only", "--channel", "1,2", "--out", "cache"
    assert "channels 2,1 in 1 recording, channels 1,2 in 1 recording" in run(*command, "--dry-run").out
    assert run(*command).status == 0
    stored = egocache.open_cache("cache").recordings
    assert (stored["a"].channel, stored["b"].channel) == ((2, 1), (1, 2))

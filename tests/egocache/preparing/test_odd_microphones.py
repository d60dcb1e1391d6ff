"""Microphones that are muted, out of step, echoing, doubled or of different conversations."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
from scipy.io import wavfile

import egocache
from egocache.preparing.mixing import Lag
from tests.support.headsets import RATE, read_labels, speaking, with_a_listener
from tests.support.media_files import grey, write_media, write_text, write_wav

pytest.importorskip("onnxruntime")

LABELS = Path("study/labels/a.csv")
MIX = Path("study/sound/a.wav")
SECONDS = 18
PICTURES = [(0, grey(0)), (SECONDS * 1000 - 50, grey(0))]


@pytest.fixture
def talk(clips):
    """Two headsets' sound [2, samples]."""
    Path("raw").mkdir()
    return np.concatenate([clips[1][0], clips[0][0]]).T


@pytest.fixture(scope="module")
def truth(clips):
    return np.concatenate([speaking(labels, samples) for samples, labels in (clips[1], clips[0])], axis=1)


def as_files(*sounds):
    for person, sound in enumerate(sounds, 1):
        write_wav(f"raw/a_{person}.wav", sound.astype(np.float32), RATE)
    return egocache.prepare("raw", "study", labels="files").faults


def as_channels(*sounds):
    write_wav("raw/a.wav", np.stack(sounds, axis=1).astype(np.float32), RATE)
    return egocache.prepare("raw", "study", labels="channels").faults


def agreement(truth, start=0):
    made = speaking(read_labels(LABELS), np.zeros((SECONDS * RATE, 4)))[:2]
    return (made == truth)[:, round(100 * start) :].mean()


def cut(sound, seconds):
    return sound[round(seconds * RATE) :]


def delayed(sound, seconds):
    return np.pad(sound, (round(seconds * RATE), 0))[: len(sound)]


def hiss(level, length=SECONDS * RATE, seed=0):
    return np.random.default_rng(seed).normal(0, level, length)


def isolated(talk, truth, noise=1e-4):
    return [talk[side] * np.repeat(truth[side], RATE // 100) + hiss(noise, seed=side) for side in (0, 1)]


def pcm(sound):
    return (sound * 32767).astype(np.int16)


def likeness_of_the_mix(talk, start):
    mix = cut(wavfile.read(MIX)[1], start)[: 10 * RATE]
    return np.corrcoef(mix, cut(talk.mean(axis=0), start)[: 10 * RATE])[0, 1]


@pytest.mark.parametrize(("person", "seconds", "noise"), [(0, 1.5, 1e-5), (1, 2, 1e-6), (0, 6, 1e-5), (1, 3, 0)])
def test_a_mute_leaves_the_rest_as_it_was(talk, truth, person, seconds, noise):
    talk[person, : round(seconds * RATE)] = hiss(noise, round(seconds * RATE))
    assert as_channels(*talk) == {}
    assert agreement(truth, seconds) > 0.92


@pytest.mark.parametrize(("person", "lag"), [(0, 0.8), (1, 0.1), (1, 4)])
def test_a_lag_is_corrected_in_the_labels_and_the_mix(talk, truth, person, lag, caplog):
    assert as_files(*(cut(sound, lag if place == person else 0) for place, sound in enumerate(talk))) == {}
    assert f"microphone {person + 1} was out of step" in caplog.text and f"{lag:.2f} s later" in caplog.text
    assert agreement(truth, lag) > 0.92 and likeness_of_the_mix(talk, lag) > 0.3
    mix = MIX.read_bytes()
    MIX.unlink()
    assert egocache.prepare("raw", "study").faults == {} and MIX.read_bytes() == mix


def test_three_microphones_each_get_their_own_lag(talk, truth):
    assert as_files(cut(talk[0], 0.5), talk[1], cut(with_a_listener(talk.T)[:, 2], 1.5)) == {}
    assert agreement(truth, 1.5) > 0.92


def test_channels_out_of_step_are_heard_through_a_mix(talk, truth):
    for _ in range(2):
        assert as_channels(np.pad(cut(talk[0], 0.5), (0, RATE // 2)), talk[1]) == {}
        assert "sound/a.wav" in Path("study/manifest.csv").read_text() and agreement(truth) > 0.92


@pytest.mark.parametrize("drift", [0.004, -0.009])
def test_a_drift_is_corrected(talk, truth, drift, caplog):
    times = np.arange(talk.shape[1])
    assert as_files(np.interp(times * (1 + drift), times, talk[0]), talk[1]) == {}
    assert "drift" in caplog.text and agreement(truth) > 0.92


def test_lags_combine_and_invert():
    one = Lag(3, 0.01)
    other = Lag(-1, 0.002)
    found = 50 + one.at(50)
    assert 50 + one.then(other).at(50) == pytest.approx(found + other.at(found))
    assert one.then(one.inverse()) == pytest.approx((0, 0))


def test_a_lag_that_jumps_is_a_fault(talk):
    assert "don't stay in step" in as_files(np.delete(talk[0], slice(9 * RATE, 10 * RATE)), talk[1])["a"]


def test_beside_a_video_its_sound_sets_the_clock_and_without_any_a_lag_is_a_fault(talk, truth):
    write_media("raw/a.mkv", PICTURES)
    assert "1.00 s out of step" in as_files(talk[0], cut(talk[1], 1))["a"]
    write_media("raw/a.mkv", PICTURES, [(0, pcm(talk.mean(axis=0)))], RATE)
    assert as_files(np.pad(talk[0], (2 * RATE, 0)), cut(talk[1], 1)) == {}
    assert agreement(truth, 1) > 0.92


def test_files_are_not_moved_under_labels_that_the_user_brought(talk):
    write_text("raw/a.csv", "speaker,start,end", "1,0,1", "2,2,3")
    assert as_files(talk[0], cut(talk[1], 1)) == {}
    np.testing.assert_allclose(
        wavfile.read(MIX)[1][:RATE] / 32767, (talk[0] + np.roll(talk[1], -RATE))[:RATE] / 2, atol=1e-4
    )


@pytest.mark.parametrize(("prepare", "delay"), [(as_channels, 0.25), (as_files, 0.6)])
def test_an_echo_is_not_speech(talk, truth, prepare, delay, caplog):
    assert prepare(talk[0] + 0.3 * delayed(talk[1], delay), talk[1]) == {}
    assert f"1 holds an echo of 2, {delay:.2f} s late" in caplog.text and "out of step" not in caplog.text
    assert agreement(truth) > 0.9


def test_an_echo_under_the_listener_s_own_voice_is_no_lag(talk, clips, caplog):
    one, other = clips[5][0].T
    assert as_channels(one + 0.3 * delayed(other, 0.2), other) == {}
    assert "holds an echo" in caplog.text and "out of step" not in caplog.text


def test_channels_out_of_step_are_not_taken_for_an_echo(talk, clips):
    one, other = clips[6][0].T
    assert "0.80 s late" in as_channels(one, delayed(other, 0.8))["a"]


def test_a_long_call_s_faint_echo_is_no_fault(talk, clips, caplog):
    one, other = np.concatenate([samples * speaking(own, samples).repeat(RATE // 100, 1).T for samples, own in clips]).T
    assert as_channels(one + 0.01 * delayed(other, 0.4) + hiss(1e-4, len(one)), other) == {}
    assert "holds an echo" in caplog.text


def test_a_fault_names_its_file_plainly(talk):
    assert as_channels(talk[0], talk[0])["a"].startswith(f"{Path('raw/a.wav')}: ")


def test_what_may_be_an_echo_or_a_lag_is_a_fault(talk, truth):
    one, other = isolated(talk, truth)
    assert "0.30 s late" in as_files(one + 0.2 * delayed(other, 0.3), other)["a"]


@pytest.mark.parametrize(("gain", "noise"), [(1, 0), (-0.1, 0), (0, 0), (0, 1e-4)])
def test_one_signal_is_a_fault(talk, gain, noise):
    both = talk.sum(axis=0)
    assert "one mixed microphone" in as_channels(both, gain * both + hiss(noise))["a"]


@pytest.mark.parametrize(("prepare", "gain", "delay"), [(as_channels, 1, 0.01), (as_files, 0.3, 0.5)])
def test_a_late_copy_is_one_signal(talk, prepare, gain, delay):
    both = talk.sum(axis=0)
    assert "1 and 2 hold one signal twice" in prepare(both, gain * delayed(both, delay) + hiss(1e-5))["a"]


def test_a_real_listener_is_no_copy(talk):
    assert as_channels(*talk[:, 4 * RATE : 9 * RATE]) == {}


def test_a_recorder_s_unused_input_is_no_fault_but_a_doubled_one_is(talk, truth):
    assert "2 and 3 hold one signal twice" in as_channels(*talk, talk[1])["a"]
    assert as_channels(*talk, hiss(1e-4)) == {} and agreement(truth) > 0.92


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_the_ends_of_a_call_are_labelled_though_they_share_no_sound(talk, truth, noise):
    assert as_files(*isolated(talk, truth, noise)) == {}
    assert agreement(truth) > 0.9


def test_microphones_of_different_conversations_are_a_fault(talk, clips):
    assert "share no sound" in as_files(talk[0], np.concatenate([clips[3][0], clips[6][0]])[:, 0])["a"]


@pytest.mark.parametrize("clip", [0, 3, 7])
def test_short_clips_of_different_conversations_are_a_fault(talk, clips, clip):
    assert "share no sound" in as_files(clips[clip][0][:, 0], clips[(clip + 4) % 9][0][:, 1])["a"]


def test_a_file_s_own_start_time_places_it(talk, truth):
    one, other = isolated(talk, truth)
    write_media("raw/a_1.mka", sounds=[(0, pcm(one))], rate=RATE)
    write_media("raw/a_2.mka", sounds=[(3 * RATE, pcm(cut(other, 3)))], rate=RATE)
    assert egocache.prepare("raw", "study", labels="files").faults == {}
    assert agreement(truth, 3) > 0.9 and likeness_of_the_mix(np.array([one, other]), 3) > 0.99


@pytest.mark.parametrize("layout", ["mono", "stereo"])
def test_each_track_is_a_microphone_and_the_model_hears_them_all(talk, truth, layout):
    with av.open("raw/a.mka", "w") as file:
        tracks = [file.add_stream("pcm_s16le", RATE, layout=layout) for _ in talk]
        for track, sound in zip(tracks, talk, strict=True):
            frame = av.AudioFrame.from_ndarray(pcm(sound).repeat(track.channels)[None], "s16", layout)
            frame.sample_rate = RATE
            frame.pts = 0
            file.mux(track.encode(frame))
    done = egocache.prepare("raw", "study", labels="channels")
    assert done.recordings["a"]["audio"] == "sound/a.wav" and not done.left_out
    MIX.unlink()
    again = egocache.prepare("raw", "study")
    assert again.recordings == done.recordings and not again.left_out
    assert agreement(truth) > 0.92 and likeness_of_the_mix(talk, 0) > 0.99


@pytest.mark.parametrize("is_edited", [False, True])
def test_labels_of_an_earlier_rule_are_made_again_unless_edited(talk, is_edited):
    as_files(*talk)
    path = Path("study/.prepared.json")
    note = json.loads(path.read_text())
    note["made"]["labels/a.csv"]["by"] = "rule 1"
    path.write_text(json.dumps(note))
    if is_edited:
        write_text(LABELS, "speaker,start,end", "1,1,2")
    assert as_files(*talk) == {}
    assert (json.loads(path.read_text())["made"]["labels/a.csv"]["by"] == "rule 1") == is_edited
    assert (read_labels(LABELS) == [("1", 1, 2)]) == is_edited

"""The detector on real speech: how often it errs, and that it never hears the future."""

from importlib.util import find_spec

import numpy as np
import pytest

from egocache.voices.detector import Detector
from egocache.voices.silero import Silero
from tests.support import conversations
from tests.support.conversations import CHANGES, KINDS, RATE, STEP, gain, missed_and_leaked

pytestmark = pytest.mark.skipif(not find_spec("silero_vad"), reason="needs silero-vad, from the `labels` extra")


@pytest.fixture(scope="module")
def silero():
    return Silero("a test")


@pytest.fixture(scope="module")
def headsets(data):
    return conversations.headsets(data)


@pytest.fixture(scope="module")
def voice(data):
    """Six seconds of speech and pauses."""
    return conversations.read_sound(data / "ami/clips/dev00.flac")[4 * RATE : 10 * RATE, 0]


def errors(silero, talks, change=CHANGES["as recorded"]):
    detectors = [Detector(silero) for _ in talks]
    rows = [detect(change(talk.sound)) for detect, talk in zip(detectors, talks, strict=True)]
    assert not any(detector.hears_alike for detector in detectors)
    return missed_and_leaked(np.concatenate(rows), np.concatenate([talk.shares for talk in talks]))


def hiss(sound, decibels, seed=0):
    return (sound + gain(decibels) * np.random.default_rng(seed).standard_normal(sound.shape)).astype(np.float32)


@pytest.mark.parametrize("change", ["as recorded", "at 8 kHz", "30 dB quieter", "the second 20 dB quieter"])
def test_it_tells_real_headsets_apart(silero, headsets, change):
    missed, leaked = errors(silero, headsets, CHANGES[change])
    assert missed < 0.19
    assert leaked < 0.07


@pytest.mark.parametrize("name", ["mute-switch", "delayed-echo"])
def test_a_mute_or_an_echo_hides_nobody(silero, data, name):
    missed, leaked = errors(silero, [conversations.read_folder(data, name)])
    assert missed < 0.23
    assert leaked < 0.08


@pytest.mark.parametrize("kind", KINDS)
def test_it_tells_remixed_conversations_apart(silero, data, kind):
    missed, leaked = errors(silero, [conversations.simulate(data, kind, seed) for seed in range(3)])
    assert missed < 0.22
    assert leaked < 0.1


@pytest.mark.parametrize(("seconds", "decibels"), [(0.06, 6), (0.4, -10)])
def test_an_assistant_s_own_output_is_not_taken_for_another_voice(silero, voice, seconds, decibels):
    output = np.pad(voice, (RATE, 0))  # it starts with digital silence
    echo = np.pad(output, (round(seconds * RATE), 0))[: len(output)] * gain(decibels)
    rows = Detector(silero)(np.column_stack([output, hiss(echo, -60)]))
    assert not rows[:5].any()
    assert rows[:, 0].mean() > 0.4
    assert rows[:, 1].mean() < 0.03


def test_a_camera_s_two_channels_take_no_side(silero, voice):
    detect = Detector(silero)
    rows = detect(hiss(np.column_stack([voice, 0.8 * np.roll(voice, 4)]), -70))
    assert detect.hears_alike
    assert rows[15:].max(0) == pytest.approx([0.5, 0.5])


def test_silence_noise_and_an_offset_hold_no_speech(silero):
    silence = np.zeros((3 * RATE, 2), np.float32)
    for sound in (silence, hiss(silence, -20), hiss(silence, -80) + 0.3):
        assert Detector(silero)(sound).max() < 0.3


def test_pieces_give_the_same_bits_and_a_row_hears_up_to_its_cutoff(silero, headsets):
    sound = headsets[0].sound[: 6 * RATE]
    whole = Detector(silero)(sound)
    cuts = np.sort(np.random.default_rng(0).choice(range(1, len(whole)), 8, replace=False))
    detect = Detector(silero)
    assert np.array_equal(np.concatenate([detect(piece) for piece in np.split(sound, cuts * STEP)]), whole)

    # A voice that begins in a bin's last 50 ms is already in that bin's row.
    begun = np.zeros((10 * STEP, 2), np.float32)
    loudest = np.abs(sound[:, 0]).argmax()
    begun[-STEP // 4 :, 0] = sound[loudest - STEP // 8 : loudest + STEP // 8, 0]
    assert Detector(silero)(begun)[:, 0].nonzero()[0].tolist() == [9]

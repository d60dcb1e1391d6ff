"""`voices` as an encoder: in a cache, live, in the audit, and with every count of channels."""

from importlib.util import find_spec

import numpy as np
import pytest

import egocache
import heads
from egocache import EgocacheError, Inputs
from egocache.voices.detector import Detector
from egocache.voices.silero import Silero, StockSilero
from tests.support.commands import extract, fit
from tests.support.conversations import RATE, STEP, read_sound
from tests.support.media_files import write_text, write_wav

pytestmark = pytest.mark.skipif(not find_spec("silero_vad"), reason="needs silero-vad, from the `labels` extra")


@pytest.fixture(scope="module")
def talk(data):
    """The second channel speaks first, and the first takes over."""
    return read_sound(data / "ami/headsets/EN2002b_0149.flac")[RATE : 6 * RATE]


def three_channels(talk):
    return np.column_stack([talk[:, 0], np.zeros_like(talk[:, 0]), talk[:, 1]])


def voices_of(sound, channel, name="talk", **options):
    inputs = Inputs(recordings=[{"id": "talk", "audio": write_wav(f"{name}.wav", sound, RATE)}], channel=channel)
    return extract(inputs, name, backbone=None, audio_encoder="voices", **options)


def rows_of(cache):
    return cache.recordings["talk"].read("audio")


def live_rows(live, sound, piece=1234):
    pieces = np.split(sound, range(piece, len(sound), piece))
    return np.array([cutoff.rows["audio"] for piece in pieces for cutoff in live.add_sound(piece)])


def test_a_cache_and_live_use_get_the_same_rows_for_any_number_of_channels(talk):
    cache = voices_of(talk, (1, 2))
    rows = rows_of(cache)
    assert rows[2:9].mean(0) == pytest.approx([0, 1], abs=0.15)
    assert rows[17:22].mean(0) == pytest.approx([1, 0], abs=0.25)
    for sound, options in [(talk, {}), (three_channels(talk), {}), (talk[:, ::-1], {"channel": (2, 1)})]:
        assert np.array_equal(live_rows(egocache.LiveFeatures(cache.streams, **options), sound), rows)

    live = egocache.LiveFeatures(cache.streams, channels=3)
    assert len(live.wait_until(1)) == 5
    assert live_rows(live, three_channels(talk))[2:9].mean(0) == pytest.approx([0, 1], abs=0.15)
    live = egocache.LiveFeatures(cache.streams)
    with pytest.raises(EgocacheError, match="hear 2 channels, and would get 1"):
        live.add_sound(talk[:, 0])
    live.add_sound(talk[:STEP])
    with pytest.raises(EgocacheError, match="shape"):
        live.add_sound(three_channels(talk))


def test_recordings_may_differ_in_their_number_of_channels_only_for_voices(talk):
    write_wav("two.wav", talk, RATE)
    write_wav("three.wav", three_channels(talk), RATE)
    inputs = Inputs(manifest=write_text("m.csv", "audio,channel", "three.wav,1|2|3", "two.wav,1|2"))
    for _ in range(2):  # the second finds the stream begun
        cache = extract(inputs, "both", backbone=None, audio_encoder="voices")
    assert cache.streams["audio"].width == 2
    assert np.array_equal(cache.recordings["two"].read("audio"), cache.recordings["three"].read("audio"))
    for models in [{"backbone": None, "audio_encoder": "mimi"}, {"backbone": "tiny", "audio_encoder": "voices"}]:
        with pytest.raises(EgocacheError, match="same number of channels"):
            extract(inputs, "other", **models)


def test_one_channel_is_another_stream_and_the_mean_of_several_is_refused(talk):
    alone = voices_of(talk.sum(1), None, "mono")
    stream = alone.streams["audio"]
    assert (stream.width, stream.settings["sides"]) == (1, 1)
    assert rows_of(alone)[2:20].mean() > 0.85
    assert {"sides", "channels"} <= set(stream.differences(voices_of(talk, (1, 2)).streams["audio"]))
    with pytest.raises(EgocacheError, match=r"mixed.wav: has 2 channels.*--channel 1,2"):
        voices_of(talk, None, "mixed")
    with pytest.raises(EgocacheError, match="has 2 channels, and the streams hear one"):
        egocache.LiveFeatures(alone.streams).add_sound(talk)


def test_one_signal_in_two_channels_is_named_and_takes_no_side(talk, caplog):
    voices_of(talk, (1, 2))
    assert "one signal" not in caplog.text
    rows = rows_of(voices_of(talk.sum(1, keepdims=True).repeat(2, 1), (1, 2), "copy"))
    assert caplog.text.count("talk: the wearer's channel and another hold one signal") == 1
    assert np.array_equal(rows[:, 0], rows[:, 1])
    assert rows.max() == 0.5


def test_a_run_takes_new_media_with_more_channels_once_they_are_named(talk, data):
    labels = str(data / "ami/headsets/EN2002b_0149.rttm")
    sounds = {"train": talk, "dev": talk[STEP:], "test": talk[2 * STEP :]}
    rows = [
        {"audio": write_wav(f"{split}.wav", sound, RATE), "labels": labels, "wearer": "1", "split": split}
        for split, sound in sounds.items()
    ]
    cache = extract(Inputs(recordings=rows, channel=(1, 2)), "cache", backbone=None, audio_encoder="voices")
    run = fit(cache.path, "run", "audio", epochs=1, seeds=[0])
    expected = [decision.forecast for decision in heads.Live(run).add_sound(talk)]
    three = three_channels(talk)
    got = [decision.forecast for decision in heads.Live(run, channel=(1, 2, 3)).add_sound(three)]
    assert np.array_equal(got, expected)
    with pytest.raises(EgocacheError, match=r"has 3 channels.*--channel 1,2,3"):
        heads.Live(run).add_sound(three)


def test_the_audit_passes_and_finds_a_detector_that_has_changed(talk, monkeypatch):
    cache = voices_of(talk, (1, 2))
    inputs = Inputs(recordings=[{"id": "talk", "audio": "talk.wav"}])
    assert all(check.passed for check in egocache.audit(cache.path, inputs, samples=2))
    judge = Silero.judge
    monkeypatch.setattr(Silero, "judge", lambda self, frames, memory: judge(self, frames[::-1], memory))
    failed = {check.name for check in egocache.audit(cache.path, inputs, samples=2) if not check.passed}
    assert "audio, the output in float32" in failed


def test_our_model_file_agrees_with_the_one_that_silero_runs(talk):
    assert Detector(Silero("a test"))(talk) == pytest.approx(Detector(StockSilero("a test"))(talk), abs=1e-4)

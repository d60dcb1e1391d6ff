"""The run `timing` on new media: with a channel for each side, and with one microphone."""

import csv
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import heads
from egocache import EgocacheError, Inputs
from egocache.viewing.canvas import Canvas
from heads.live.controller import Controller
from heads.prediction.picture import write_picture
from tests.support.commands import Screen, extract, fit, run
from tests.support.conversations import RATE, STEP, read_sound
from tests.support.imports import fresh_commands
from tests.support.media_files import noise_frames, write_media, write_wav
from tests.support.paths import CHECKOUT
from tests.support.playing import QUIET, assert_same, forecasts, played, scores_of

pytestmark = pytest.mark.skipif(not find_spec("silero_vad"), reason="needs silero-vad, from the `labels` extra")
CLIP = "ami/headsets/EN2002b_0149.flac"


@pytest.fixture(scope="module")
def talk(data):
    """The second channel speaks first, and the first takes over."""
    return read_sound(data / CLIP)[RATE : 6 * RATE]


def predicted(sound, **options):
    return heads.predict("timing", write_wav("call.wav", sound, RATE), execution=QUIET, **options)


def voices_cache(data, talk, splits, channel=(1, 2)):
    labels = {"labels": str((data / CLIP).with_suffix(".rttm")), "wearer": "1"}
    rows = [
        {"audio": write_wav(f"{split}.wav", talk[number * STEP :], RATE), "split": split, **labels}
        for number, split in enumerate(splits)
    ]
    return extract(Inputs(recordings=rows, channel=channel), "cache", backbone=None, audio_encoder="voices").path


def test_eval_predict_and_live_give_the_same_scores_for_any_number_of_channels(data, talk):
    expected = scores_of(heads.evaluate("timing", voices_cache(data, talk, ["test"]), execution=QUIET), "test")
    decisions = predicted(talk, channel=(1, 2))
    assert_same(forecasts(decisions), expected)
    assert {decision.action for decision in decisions} >= {"listen", "enter"}
    assert_same(played("timing", "call.wav", "--channel", "1,2"), expected)
    three = np.column_stack([talk[:, 1], np.zeros(len(talk), np.float32), talk[:, 0]])
    assert_same(forecasts(predicted(three, channel=(3, 1, 2))), expected)
    assert_same(played("timing", "call.wav", "--channel", "3,1,2"), expected)


def test_stereo_without_a_choice_names_the_wearer_and_draws_no_warning_about_labels(talk):
    result = run("heads", "predict", "timing", write_wav("call.wav", talk, RATE))
    assert "channel 1 is taken for the wearer's. If it is not, give --channel 2,1" in result.err
    assert "DEPLOYABLE" not in result.err
    assert Path("call-forecast.csv").read_text().splitlines()[0].endswith(",others_2.0")


def test_one_microphone_forecasts_speech_and_nothing_about_the_wearer(talk, monkeypatch):
    mono = np.concatenate([talk.sum(1)[: 3 * RATE], np.zeros(2 * RATE, np.float32)])
    drawn = []
    text = Canvas.text

    def noting(self, x, y, words, *more, **options):
        drawn.append(words)
        return text(self, x, y, words, *more, **options)

    monkeypatch.setattr(Canvas, "text", noting)
    result = run("heads", "predict", "timing", write_wav("one.wav", mono, RATE), "--video", "film.mp4", "--stop", 1)
    assert result.err.count("ONE MICROPHONE") == 1
    assert "speech" in drawn
    assert not {"wearer", "others", "action"} & set(drawn)
    rows = list(csv.DictReader(Path("one-forecast.csv").read_text().splitlines()))
    assert not any(name.startswith(("wearer", "others")) for name in rows[0])
    assert all(row["action"] == "" and "ONE MICROPHONE" in row["caveat"] for row in rows)
    speech = np.array([float(row["speech_0.2"]) for row in rows])
    assert speech[4:14].mean() > 0.8 > 0.4 > speech[20:].mean()

    result = run("heads", "live", "timing", "one.wav", "--speed", 0)
    assert result.err.count("ONE MICROPHONE") == 1
    assert not re.search("wearer|others|forecast", result.out)
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert_same([line["speech"][0] for line in lines], speech)
    assert all(line["action"] is None and line["one_microphone"] for line in lines)
    monkeypatch.setattr(Screen, "isatty", lambda _: True)
    out = run("heads", "live", "timing", "one.wav", "--speed", 0).out
    assert re.fullmatch(r"( +\d\.\d s  -  +speech \d\.\d\d  lag \S+ s\n){25}", out)


def test_the_first_sound_shows_a_live_head_that_there_is_one_microphone(talk):
    mono = talk[: 2 * RATE, 0]
    expected = [decision.speech for decision in predicted(mono)]
    for sound, options in [(mono, {}), (mono[:, None], {}), (talk[: 2 * RATE], {"channel": 1})]:
        live = heads.Live("timing", **options)
        live.reset(100)
        decisions = live.add_sound(sound)
        assert_same([decision.speech for decision in decisions], expected)
        assert decisions[0].time == 100.2
        assert all(decision.one_microphone and decision.action is None for decision in decisions)
        assert np.isnan(forecasts(decisions)[..., 1:]).all()
    live = heads.Live("timing")
    assert not live.add_sound(talk[:STEP])[0].one_microphone
    with pytest.raises(EgocacheError, match="channel"):
        live.add_sound(mono)


def test_mono_saved_as_stereo_is_one_microphone(talk):
    mono = talk.sum(1)
    expected = forecasts(predicted(mono))
    assert_same(forecasts(predicted(np.column_stack([mono, mono]), channel=(1, 2))), expected)
    result = run("heads", "live", "timing", "call.wav", "--speed", 0)
    assert "channels 1,2 hear every voice alike" in result.err
    assert_same([json.loads(line)["speech"] for line in result.out.splitlines()], 1 - expected[..., 0])


def test_a_call_that_begins_with_one_voice_on_both_channels_keeps_its_sides(data, talk):
    announcement = talk.sum(1, keepdims=True).repeat(2, 1)
    call = read_sound(data / CLIP)
    assert not predicted(np.concatenate([announcement, call]), channel=(1, 2))[0].one_microphone


@pytest.mark.parametrize("command", ["predict", "live"])
def test_media_that_it_cannot_hear_is_refused(command, talk, monkeypatch):
    write_wav("one.wav", talk[:RATE, 0], RATE)
    assert "Leave out --channel" in run("heads", command, "timing", "one.wav", "--channel", "1,2").err
    silent = run("heads", command, "timing", write_media("silent.mkv", noise_frames(1)))
    assert (silent.status, "has no sound" in silent.err) == (1, True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = run("heads", command, "timing", "one.wav")
    assert (result.status, "egocache[labels]" in result.err, "MICROPHONE" in result.err) == (1, True, False)


def test_only_a_timing_head_takes_one_microphone_in_place_of_two(data, talk):
    cache = voices_cache(data, talk, ["train", "dev", "test"])
    timing = fit(cache, "mine", "timing", epochs=1)
    assert_same(forecasts(heads.Live(timing).add_sound(talk[2 * STEP :])), scores_of(timing, "test"))
    assert heads.Live(timing).add_sound(talk[:STEP, 0])[0].one_microphone
    with pytest.raises(EgocacheError, match=r"has 1 channel.*hears 2 at once"):
        heads.Live(fit(cache, "other", "audio", epochs=1)).add_sound(talk[:STEP, 0])


def test_the_picture_of_a_long_file_has_a_close_up_and_an_overview(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    decisions = [heads.Decision(cutoff / 5, np.full((10, 3), 1 / 3), "listen") for cutoff in range(1, 1000)]
    write_picture(Path("long.png"), "long", decisions, Controller(heads.open_run("timing"), 0, 80), "")
    assert [axes.get_xlim()[1] for axes in figures[0].axes[:3]] == [120, 120, 200]


@pytest.mark.slow
def test_a_first_forecast_waits_for_no_needless_import(talk):
    write_wav("call.wav", talk[:RATE], RATE)
    for answer in fresh_commands(["heads predict timing call.wav", "heads live timing call.wav --speed 0"]):
        assert not answer.error, answer.command
        assert not {"transformers", "torch._dynamo", "sympy", "scipy.optimize"} & answer.imported, answer.command


def test_the_manuals_assistant_hands_in_its_own_output(talk, capsys):
    examples = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/live.md").read_text(), re.DOTALL)
    (example,) = (code for code in examples if '"timing"' in code)
    pieces = [piece.T for piece in np.split(talk, 250)]
    exec(example, {"heads": heads, "np": np, "call": pieces})
    actions = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert actions == [decision.action for decision in predicted(talk, channel=(1, 2))]

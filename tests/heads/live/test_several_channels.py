"""A run on several channels gives the same scores in `fit`, `eval`, `predict` and `live`."""

from pathlib import Path

import numpy as np
import pytest

import egocache
import heads
from egocache import EgocacheError, Inputs, LiveFeatures
from tests.support.commands import fit, run
from tests.support.media_files import noise_frames, write_media, write_text, write_wav
from tests.support.playing import QUIET, assert_same, forecasts, played, scores_of

RATE = 11_031  # its steps are no whole number of samples
LABELS = [("me", 0.5, 1), ("you", 1.2, 1.6), ("me", 2, 2.6)]
TRAINING = {"seeds": (0,), "lr": 3e-3, "batch_size": 4, "fusion": "audio"}
pytestmark = pytest.mark.usefixtures("narrow")


def levels(samples):
    return 10 * np.abs(samples[-3200:]).mean(axis=0).reshape(-1)


def sound(seed):
    """Each channel has a loudness of its own, which changes at every step."""
    rng = np.random.default_rng(seed)
    gains = rng.uniform(0.1, 1, (15, 3)).repeat(RATE // 5 + 1, axis=0)[: 3 * RATE] * [1, 30, 6]
    return (rng.integers(-900, 900, (3 * RATE, 3)) * gains).astype(np.int16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    for seed, name in enumerate(("train", "test", "other")):
        write_wav(folder / f"{name}.wav", sound(seed), RATE)
    write_wav(folder / "mono.wav", sound(1)[:, 1].copy(), RATE)
    return folder


def row(folder, name, **columns):
    return {"id": name, "split": name, "audio": folder / f"{name}.wav", "labels": LABELS, "wearer": "me"} | columns


def cache_of(out, rows, channel=None):
    execution = egocache.Execution(progress=False)
    egocache.extract(
        Inputs(recordings=rows, channel=channel), egocache.Settings(audio_encoder=levels), out, execution=execution
    )
    return out


@pytest.fixture(scope="module")
def pair(folder):
    return cache_of(folder / "pair", [row(folder, "train"), row(folder, "test")], channel=(3, 1))


OWN = "--audio-encoder", f"{__name__}:levels"


def predicted(fitted, media, **options):
    return forecasts(heads.predict(fitted, media, audio_encoder=levels, execution=QUIET, **options))


def refusal(fitted, media, *flags):
    results = [run("heads", command, fitted.path, media, *OWN, *flags) for command in ("predict", "live")]
    assert [result.status for result in results] == [1, 1]
    (message,) = {result.err.splitlines()[-1] for result in results}
    return message


def test_every_command_follows_the_run_s_channels(folder, pair):
    fitted = fit(pair, **TRAINING)
    expected, media = scores_of(fitted, "test"), folder / "test.wav"
    assert_same(scores_of(heads.evaluate(fitted, pair), "test"), expected)
    assert_same(predicted(fitted, media), expected)
    assert_same(played(fitted.path, media, *OWN), expected)
    live = heads.Live(fitted, rate=RATE, channels=3, audio_encoder=levels)
    data = sound(1).tobytes()
    decisions = [live.add_sound(data[start : start + 1001]) for start in range(0, len(data), 1001)]
    assert_same(forecasts(decision for piece in decisions for decision in piece), expected)
    assert len(live.wait_until(3.4)) == 2

    swapped = predicted(fitted, media, channel=[1, 3])
    assert np.abs(swapped[:5] - expected).max() > 1e-3
    assert_same(played(fitted.path, media, *OWN, "--channel", "1,3"), swapped)


def test_sound_that_can_t_give_the_run_s_channels_is_refused(folder, pair):
    fitted = fit(pair, **TRAINING)
    media = folder / "test.wav"
    assert "mono.wav: has 1 channel, and the audio stream" in refusal(fitted, folder / "mono.wav")
    for option in ("2", "mean", "1,2,3"):
        assert "hears 2 channels; choose 2" in refusal(fitted, media, "--channel", option)
    assert "so no channel 4" in refusal(fitted, media, "--channel", "1,4")
    mute = write_media("mute.mkv", noise_frames(1))
    assert "has no sound" in refusal(fitted, mute)
    assert_same(played(fitted.path, mute, *OWN, "--channel", "mean"), predicted(fitted, mute, channel="mean"))
    single = cache_of("single", [row(folder, "test")], channel=3)
    with pytest.raises(EgocacheError, match="channels is 1, and was 2"):
        heads.evaluate(fitted, single)


def test_live_features_take_the_sound_as_it_is_given(pair):
    cache = egocache.open_cache(pair)
    live = LiveFeatures(cache.streams, rate=RATE, audio_encoder=levels)
    with pytest.raises(EgocacheError, match="the streams hear 2 channels, and would get 3"):
        live.add_sound(sound(1))
    rows = [cutoff.rows["audio"] for cutoff in live.add_sound(sound(1)[:, [2, 0]])]
    assert np.array_equal(rows, cache.recordings["test"].read("audio"))


def test_each_speaker_as_the_wearer_is_one_conversation_and_leaves_the_order_to_the_user(folder):
    def turned(name, **columns):
        return row(folder, name, id=f"{name}-you", wearer="you", channel="2,1", **columns)

    rows = [row(folder, "train"), turned("train"), row(folder, "test"), turned("test")]
    fitted = fit(cache_of("cache", rows, channel=(1, 2)), **TRAINING)
    assert len(fitted.metrics["conversations"]) == 1
    media = folder / "test.wav"
    assert "used channels 1,2 and channels 2,1; choose 2" in refusal(fitted, media)
    assert_same(predicted(fitted, media, channel="2,1"), scores_of(fitted, "test-you"))
    with pytest.raises(EgocacheError, match="are made from the same file"):
        fit(cache_of("leaking", [rows[0], turned("train", split="test")], channel=(1, 2)), **TRAINING)


def test_a_study_s_arms_hear_their_own_channels(folder):
    write_text("talk.csv", "speaker,start,end", *(",".join(map(str, said)) for said in LABELS))
    rows = [f"{folder}/{name}.wav,{name},talk.csv,me" for name in ("train", "test")]
    write_text("m.csv", "audio,split,labels,wearer", *rows)
    arm = '[arms."A {channel}"]', 'fusion = "audio"', f'audio_encoder = "{OWN[1]}"', 'channel = [2, "3,1"]'
    write_text("mine.toml", *arm)
    command = "heads", "study", "mine.toml", "--manifest", "m.csv", "--allow-code", "--seeds", 0, "--epochs", 1
    result = run(*command)
    assert result.status == 0, result.err
    heard = [heads.open_run(path).record.inputs["heard"] for path in sorted(Path("studies/m-mine/runs").glob("a-*"))]
    assert heard == [{"audio": [2]}, {"audio": [(3, 1)]}]
    assert "-channel-1-2 " in run(*command, "--channel", "1,2", "--dry-run").out
    write_text("m.csv", "audio,split,labels,wearer,channel", *(f"{line},1" for line in rows))
    assert "asks for channel 2, and train has channel 1" in run(*command, "--caches", "others").err

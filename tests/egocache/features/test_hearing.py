"""What an audio encoder hears besides one second of one channel: a longer window, and several channels."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as t

import egocache
from egocache import EgocacheError, Inputs, Settings
from egocache.viewing.scene import Scene
from tests.support.commands import assert_same_arrays, extract, run, summary
from tests.support.hub_models import HUBERT, STACK, save_models
from tests.support.live_rows import live_audio
from tests.support.media_files import write_text, write_wav
from tests.support.own_functions import own

MINE = """import numpy as np

def ends(samples):
    return np.hstack([len(samples) / 3200, samples[0], samples[-1], abs(samples).mean(0)])

class Total:
    total = 0
    def __call__(self, samples):
        self.total += abs(samples).mean(0)
        return self.total
"""
ENDS = {"audio_encoder": "mine.py:ends"}
MODELS = {
    "hubert": lambda: (t.HubertModel(t.HubertConfig(**HUBERT)), t.Wav2Vec2FeatureExtractor()),
    "ast": lambda: (t.ASTModel(t.ASTConfig(**STACK, max_length=200)), t.ASTFeatureExtractor(max_length=200)),
}
pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter has all zero values")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(MODELS, tmp_path_factory.mktemp("hf"))


@pytest.fixture
def encoders(models, small_encoders):
    Path("mine.py").write_text(MINE)
    return {
        "function": ENDS,
        "class": {"audio_encoder": "mine.py:Total"},
        "hf": {"audio_encoder": f"hf:{models / 'hubert'}"},
        "whisper": {"audio_encoder": "whisper", "weights": small_encoders["whisper"]},
    }


def sound(seconds, *channels, seed=0):
    random = np.random.default_rng(seed)
    loudness = random.uniform(300, 9000, (round(5 * seconds), *channels)).repeat(3200, 0)
    return (random.uniform(-1, 1, loudness.shape) * loudness).astype(np.int16)


def inputs_of(channel=None, **sounds):
    files = (write_wav(f"{name}.wav", samples, 16_000) for name, samples in sounds.items())
    return Inputs(manifest=write_text("m.csv", "audio", *files), channel=channel)


def given_again(options):
    """What a command that makes a cache's features again must be told."""
    return {"weights": options["weights"]} if "weights" in options else options


def assert_audited(cache, inputs, options):
    checks = egocache.audit(cache.path, Inputs(manifest=inputs.manifest), samples=2, **given_again(options))
    assert checks and all(check.passed for check in checks), [str(check) for check in checks]


def test_a_function_gets_its_window_of_the_chosen_channels_even_on_resuming(encoders):
    samples = sound(62, 3)
    manifest = inputs_of(a=samples).manifest
    flags = "--manifest", manifest, "--audio-encoder", "mine.py:ends", "--channel", "3,1"
    assert run("egocache", "extract", *flags, "--audio-window", 30).status == 0
    windows = [samples[max(0, n - 150) * 3200 : n * 3200, [2, 0]] / 32768 for n in (1, 149, 151, 301, 310)]
    expected = [np.hstack([len(each) / 3200, each[0], each[-1], abs(each).mean(0)]) for each in windows]
    for _ in range(2):
        cache = egocache.open_cache("caches/m-ends-channel-3-1")
        np.testing.assert_allclose(cache.recordings["a"].read("audio")[[0, 148, 150, 300, 309]], expected, 2e-3)
        Path("caches/m-ends-channel-3-1/recordings/a/features.zarr/audio/c/1/0").unlink()
        assert "Extracted 10 cutoffs" in run("egocache", "extract", *flags, "--audio-window", 30).out
    assert "audio.audio_window: 30 in the cache, 1 now" in run("egocache", "extract", *flags).err
    assert Scene(cache, cache.recordings["a"], None, None).reach(200).sound == range(50, 200)


def test_several_channels_get_a_default_folder_beside_that_of_one(encoders):
    flags = "--manifest", inputs_of(a=sound(1, 2)).manifest, "--audio-encoder", "mine.py:ends", "--no-audit"
    assert run("egocache", "extract", *flags).status == 0
    assert run("egocache", "extract", *flags, "--channel", "1,2").status == 0
    assert sorted(path.name for path in Path("caches").glob("m-*")) == ["m-ends", "m-ends-channel-1-2"]


def test_a_window_has_one_id_however_it_is_written():
    windows = [egocache.Settings(audio_encoder="whisper", audio_window=given).audio_window for given in (8.0, 7 * 0.2)]
    assert json.dumps(windows) == "[8, 1.4]"


@pytest.mark.parametrize("name", ["function", "hf", "whisper"])
def test_a_row_depends_on_its_window_and_on_nothing_else(encoders, name):
    samples = sound(5.2)
    changed = samples.copy()
    changed[3 * 3200 : 4 * 3200] //= 9
    inputs = inputs_of(a=samples, changed=changed)
    cache = own(inputs, audio_window=2.8, **encoders[name])
    rows, other = (cache.recordings[each].read("audio") for each in ("a", "changed"))
    assert (rows != other).any(1).nonzero()[0].tolist() == list(range(3, 17))
    np.testing.assert_allclose(live_audio(cache, samples, **given_again(encoders[name])), rows, 2e-3, 1e-4)
    assert_audited(cache, inputs, encoders[name])
    assert json.loads(Path("cache/cache.json").read_text())["format_version"] == 3


def test_whisper_over_30_s_is_the_stock_encoder(small_encoders):
    folder = small_encoders["whisper"]
    samples = sound(2)
    cache = own(
        inputs_of(a=samples), "cache", {"audit": False}, audio_encoder="whisper", weights=folder, audio_window=30
    )
    mels = t.AutoFeatureExtractor.from_pretrained(folder)(samples / 32768, sampling_rate=16_000, return_tensors="pt")
    with torch.no_grad():
        states = t.WhisperModel.from_pretrained(folder).encoder(mels.input_features).last_hidden_state
    np.testing.assert_allclose(cache.recordings["a"].read("audio")[-1], states[0, :100].mean(0), 2e-3, 1e-4)


def test_a_window_that_the_processor_would_cut_short_is_refused(models):
    inputs = inputs_of(a=sound(0.4))
    encoder = f"hf:{models / 'ast'}"
    assert own(inputs, audio_encoder=encoder, audio_window=2).streams["audio"].audio_window == 2
    with pytest.raises(EgocacheError, match="--audio-window 3: is more than hf:ast takes"):
        own(inputs, "longer", audio_encoder=encoder, audio_window=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"audio_encoder": "whisper", "audio_window": 31}, "--audio-window 31: give a multiple of 0.2 s, from 1 to 30"),
        ({"audio_encoder": "whisper", "audio_window": 2.5}, "--audio-window 2.5: give a multiple of 0.2 s"),
        ({"audio_encoder": "whisper", "audio_window": 0}, "--audio-window 0: give a multiple of 0.2 s, from 1 to 30"),
        ({"audio_encoder": "wav2vec2", "audio_window": 2}, "and wav2vec2 always hears one second"),
        ({"backbone": "tiny", "audio_window": 2}, "needs an --audio-encoder; for a backbone, give --context"),
    ],
)
def test_a_window_that_nothing_can_take_is_refused(options, message):
    with pytest.raises(EgocacheError, match=message):
        Settings(**options)


@pytest.mark.parametrize("name", ["hf", "whisper"])
def test_a_local_encoder_hears_each_channel_alone(encoders, name):
    samples = sound(2.6, 2)
    singles = [own(inputs_of(channel, a=samples), f"only{channel}", **encoders[name]) for channel in (2, 1)]
    assert not singles[0].streams["audio"].settings.keys() & {"channels", "audio_window"}
    inputs = inputs_of((2, 1), a=samples)
    cache = own(inputs, **encoders[name])
    side_by_side = np.hstack([single.recordings["a"].read("audio") for single in singles])
    np.testing.assert_array_equal(cache.recordings["a"].read("audio"), side_by_side)
    planned = summary(inputs, "cache", backbone=None, frame_tokens=144, **encoders[name])
    assert planned.widths == {"audio": side_by_side.shape[1]}


@pytest.mark.parametrize("name", ["function", "class", "whisper"])
def test_two_channels_are_causal_and_the_same_live_and_in_the_audit(encoders, name):
    samples = sound(2.6, 2)
    inputs = inputs_of((2, 1), a=samples, changed=np.r_[samples[: 7 * 3200], sound(1.2, 2, seed=1)])
    cache = own(inputs, **encoders[name])
    rows, changed = (cache.recordings[each].read("audio") for each in ("a", "changed"))
    np.testing.assert_array_equal(rows[:7], changed[:7])
    assert (rows[7] != changed[7]).any()
    np.testing.assert_allclose(live_audio(cache, samples[:, ::-1], **given_again(encoders[name])), rows, 2e-3, 1e-4)
    assert_audited(cache, inputs, encoders[name])


def test_a_function_that_now_takes_the_other_channel_is_refused():
    source = "def level(samples):\n    return [samples[:, WEARER].std()]\nWEARER = "
    Path("mine.py").write_text(f"{source}0")
    cache = own(inputs_of((1, 2), a=sound(1, 2)), audio_encoder="mine.py:level")
    assert egocache.made_by(cache.streams["audio"], egocache.load_code("mine.py:level"))
    Path("mine.py").write_text(f"{source}1")
    assert not egocache.made_by(cache.streams["audio"], egocache.load_code("mine.py:level"))


def test_a_backbone_hears_the_mean_of_the_channels():
    samples = sound(2.6, 2)
    mean = extract(inputs_of(a=samples), "mean")
    inputs = inputs_of((1, 2), a=samples)
    cache = extract(inputs, "cache")
    assert_same_arrays(cache, mean, 1e-3)
    assert_audited(cache, inputs, {})
    np.testing.assert_allclose(live_audio(cache, samples), mean.recordings["a"].read("audio"), 2e-3, 1e-4)

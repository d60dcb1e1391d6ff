"""Mimi's listener. `test_encoders.py` takes it through the audit, and changes a recording's future."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy.signal import resample_poly

import egocache
from egocache import EgocacheError, Settings
from egocache.backbones import RELEASES
from egocache.backbones.encoders import FILES
from egocache.backbones.interface import open_weights
from egocache.backbones.mimi import stock
from egocache.backbones.transformer.ops import Ops
from tests.support.commands import extract, run
from tests.support.media_files import noise_wav, write_text, write_wav

CPU = torch.device("cpu")
STEP = 3200
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture(scope="module")
def small(small_encoders):
    return small_encoders["mimi"]


def opened(folder):
    return open_weights(Settings(audio_encoder="mimi", weights=folder))


def listener_of(folder, device="cpu"):
    return opened(folder).load(Ops(torch.device(device), torch.float32), ["audio"], False).listen()


def noise(steps, seed=0):
    """Its loudness changes at each step, so that the rows differ."""
    random = np.random.default_rng(seed)
    return (random.normal(size=(steps, STEP)) * random.uniform(0, 0.5, (steps, 1))).astype("f4").ravel()


def worst_error(got, expected):
    assert got.shape == expected.shape
    return ((got.cpu() - expected.cpu()).norm(dim=1) / expected.cpu().norm(dim=1)).max()


@torch.no_grad()
def rows_inside_encode(folder, sound):
    """What the transformer gives in one call of the library's public `encode`, for sound at 24 kHz."""
    model = transformers.MimiModel.from_pretrained(folder)
    outputs = []
    module = next(module for name, module in model.named_modules() if name.endswith("encoder_transformer"))
    module.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    model.encode(torch.from_numpy(sound)[None, None])
    return outputs[0].reshape(len(sound) // 4800, -1)


@pytest.mark.parametrize("device", DEVICES)
def test_it_equals_stock_transformers_far_past_its_window(small, device):
    samples = noise(105)
    expected = rows_inside_encode(small, stock._at_24_khz(samples))
    assert worst_error(listener_of(small, device)(samples), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_real_weights_equal_stock_transformers_past_their_window(download, device):
    release = RELEASES["mimi"]
    folder = download(release.repository, release.revision, FILES)
    samples = noise(60)
    rows = listener_of(folder, device)(samples)
    assert rows.shape == (60, release.sizes.width)
    assert worst_error(rows, rows_inside_encode(folder, stock._at_24_khz(samples))) < 1e-4


def test_the_reference_s_passes_equal_one_call(small, monkeypatch):
    monkeypatch.setattr(stock, "CONVOLVED_FRAMES", 35)
    monkeypatch.setattr(stock, "ATTENDED_FRAMES", 45)
    samples = noise(30)
    with opened(small).reference(CPU) as reference:
        rows = reference.audio_from_start(samples)
    assert worst_error(rows, rows_inside_encode(small, stock._at_24_khz(samples))) < 1e-5


def test_its_sound_is_that_of_an_ordinary_resampler_4_ms_late():
    tone = np.sin(2 * np.pi * 997 * np.arange(STEP) / 16_000)
    np.testing.assert_allclose(stock._at_24_khz(tone)[296:], resample_poly(tone, 3, 2)[200:-96], atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_piecewise_equals_at_once(small, seed):
    samples = noise(30, seed)
    cuts = np.unique(np.random.default_rng(seed).integers(1, 30, 3**seed * 3))
    listener = listener_of(small)
    pieces = [listener(piece) for piece in np.split(samples, cuts * STEP)]
    assert worst_error(torch.cat(pieces), listener_of(small)(samples)) < 1e-5


@pytest.mark.parametrize("steps", [1, 7, 10, 13])
def test_a_prefix_in_gives_a_prefix_out(small, steps):
    samples = noise(15)
    rows = listener_of(small)(samples)
    assert worst_error(listener_of(small)(samples[: steps * STEP]), rows[:steps]) < 1e-5
    samples[steps * STEP :] = 1
    changed = listener_of(small)(samples)
    assert torch.equal(changed[:steps], rows[:steps])
    assert not torch.equal(changed[steps], rows[steps])


def test_a_day_into_a_recording_it_hears_as_it_did_at_the_start(small):
    late = listener_of(small)
    late(noise(10, seed=1))
    late._frames_heard += 25 * 3600 * 24
    samples = noise(20)
    assert worst_error(late(samples)[10:], listener_of(small)(samples)[10:]) < 1e-5


def test_its_state_does_not_grow(small):
    def kept_bytes():
        tensors = [*listener._inputs.values(), *listener._keys.values(), *listener._values.values()]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    listener = listener_of(small)
    listener(noise(20))
    early = kept_bytes()
    listener(noise(100))
    assert kept_bytes() == early


def test_the_cache_and_live_use_give_each_channel_s_rows_side_by_side(small):
    sound = np.column_stack([noise(23), noise(23, seed=1)]).clip(-1, 1)
    manifest = write_text("m.csv", "audio", write_wav("a.wav", sound, 16_000))
    flags = "--audio-encoder", "mimi", "--weights", small, "--channel", "2,1", "--out", "cache"
    assert run("egocache", "extract", "--manifest", manifest, *flags).status == 0
    cache = egocache.open_cache("cache")
    expected = torch.cat([listener_of(small)(sound[:, channel]) for channel in (1, 0)], 1)
    assert worst_error(torch.from_numpy(cache.recordings["a"].read("audio")), expected) < 1e-3
    live = egocache.LiveFeatures(cache.streams, channels=2, channel=(2, 1), pcm="float32", weights=small)
    rows = [cutoff.rows["audio"] for piece in np.array_split(sound, 7) for cutoff in live.add_sound(piece)]
    assert worst_error(torch.from_numpy(np.stack(rows)), expected) < 1e-3


def with_config(small, **changes):
    path = shutil.copytree(small, Path("copy"), dirs_exist_ok=True) / FILES[0]
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in config.items() if value is not None}))
    return path.parent


def test_its_id_follows_its_arithmetic_however_the_config_spells_it(small):
    def identity(**changes):
        return opened(with_config(small, **changes)).identities(["audio"])

    assert identity(rope_parameters=None, rope_theta=10_000) == identity()
    assert identity(rope_parameters=None, rope_theta=500) == identity(rope_parameters={"rope_theta": 500}) != identity()
    assert identity(sliding_window=13) != identity()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_causal_conv": False}, "config.json: .* would hear the future"),
        ({"pad_mode": "reflect"}, "config.json: .*pad_mode"),
        ({"upsampling_ratios": [8, 6, 5, 2]}, "config.json: .* 25 frames a second"),
        ({"attention_bias": True}, "config.json: .* biased attention"),
        ({"hidden_size": None}, "config.json: .*hidden_size"),
        ({"num_hidden_layers": 3}, "model.safetensors: has no encoder_transformer.layers.2"),
        ({"intermediate_size": 8}, r"model.safetensors: has no .*fc1.weight of the shape \[8, 16\]"),
    ],
)
def test_a_checkpoint_that_it_can_t_run_is_refused(small, changes, cause):
    manifest = write_text("m.csv", "audio", noise_wav("a.wav", 1))
    with pytest.raises(EgocacheError, match=cause):
        extract(manifest, "cache", backbone=None, audio_encoder="mimi", weights=with_config(small, **changes))

"""The local encoders: on small random checkpoints in the real layouts, and on the real weights."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy.io import wavfile

import egocache
from egocache import EgocacheError, Inputs, Settings
from egocache.backbones import RELEASES
from egocache.backbones.encoders import FILES
from egocache.backbones.last_frames import LastFrames
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.weights import hub
from tests.support.commands import arrays, extract, fit, run
from tests.support.futures import first_change, record
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text

WINDOWED = ("wav2vec2", "wav2vec2-mean", "whisper")
AUDIO = (*WINDOWED, "mimi")
SIZES = ["small_encoders", pytest.param("real", marks=pytest.mark.slow)]
ALL = (*AUDIO, "resnet50")
REAL = (*WINDOWED, "resnet50")  # Mimi's real weights have their test in test_mimi.py


@pytest.fixture(scope="module")
def real(download):
    return {name: download(RELEASES[name].repository, RELEASES[name].revision, FILES) for name in REAL}


def only(name, weights=None):
    return {"backbone": None, "audio_encoder" if name in AUDIO else "visual_encoder": name, "weights": weights}


@torch.no_grad()
def stock_rows(name, folder, windows):
    """Through the library's public calls, one window at a time."""
    model, prepare = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoFeatureExtractor.from_pretrained(folder),
    )
    for window in windows:
        if name == "whisper":
            # Its forward pass insists on 30 s, so its parts are run on the first second.
            mels, encoder = prepare(window, sampling_rate=16_000, max_length=16_000, return_tensors="pt"), model.encoder
            states = encoder.conv2(torch.nn.GELU()(encoder.conv1(mels.input_features)))
            states = torch.nn.GELU()(states).mT + encoder.embed_positions.weight[:50]
            for layer in encoder.layers:
                states = layer(states, None)
            yield encoder.layer_norm(states)[0, : len(window) // 320].mean(0)
            continue
        frames = model.feature_extractor(prepare(window, sampling_rate=16_000, return_tensors="pt").input_values)[0].T
        yield torch.cat([0 * frames[:1], frames])[-10:].flatten() if name == "wav2vec2" else frames.mean(0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", WINDOWED)
def test_each_window_is_encoded_alone(request, name, size):
    folder = request.getfixturevalue(size)[name]
    samples = wavfile.read(noise_wav("a.wav", 2.2))[1].astype("f4") / 32768
    cache = extract(
        write_text("m.csv", "audio", "a.wav"), "cache", **only(name, folder if size == "small_encoders" else None)
    )
    assert (cache.streams["audio"].random_weights, list(cache.streams)) == (False, ["audio"])
    cutoffs = [1, 2, 5, 6, 10, 11]
    windows = [samples[max(0, 3200 * cutoff - 16_000) : 3200 * cutoff] for cutoff in cutoffs]
    for cutoff, expected in zip(cutoffs, stock_rows(name, folder, windows), strict=True):
        got = torch.from_numpy(cache.recordings["a"].read("audio")[cutoff - 1]).float()
        assert (got - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("norm", ["group", "layer", pytest.param("real", marks=pytest.mark.slow)])
@torch.no_grad()
def test_wav2vec2_s_last_frames_equal_those_of_the_whole_window(request, norm):
    if norm == "real":
        stock = transformers.AutoModel.from_pretrained(request.getfixturevalue("real")["wav2vec2"]).feature_extractor
    else:
        torch.manual_seed(0)
        config = transformers.Wav2Vec2Config(conv_dim=[8] * 7, conv_bias=True, feat_extract_norm=norm)
        stock = transformers.models.wav2vec2.modeling_wav2vec2.Wav2Vec2FeatureEncoder(config)
        for weight in stock.parameters():  # a new norm's weights are all alike
            weight += 0.1 * torch.randn_like(weight)
    noise, times = torch.randn(16_000, generator=torch.Generator().manual_seed(0)), torch.arange(16_000) / 16_000
    bang, hum = noise * torch.where(times < 0.1, 3, 0.01), torch.sin(314 * times) + noise / 100
    clips = torch.stack([noise, bang, hum, noise + 2, 0 * noise])
    for length in range(3200, 16_001, 3200):
        expected = stock(clips[:, :length]).mT[:, -10:]
        got = LastFrames(stock, 10)(clips[:, :length], Ops(torch.device("cpu"), torch.float32))
        assert got.shape == expected.shape
        assert ((got - expected).norm(dim=(1, 2)) < 1e-4 * expected.norm(dim=(1, 2))).all()


@pytest.mark.parametrize("size", SIZES)
@torch.no_grad()
def test_resnet_s_grid_averages_to_its_pooled_output(request, size):
    folder, frames = request.getfixturevalue(size)["resnet50"], noise_frames(1, size=(64, 128))
    write_media("v.mkv", frames)
    cache = extract(write_text("m.csv", "video", "v.mkv"), "cache", **only("resnet50", folder))
    prepare = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = prepare(frames[10][1], do_resize=False, return_tensors="pt").pixel_values
    expected = transformers.AutoModel.from_pretrained(folder)(pixels).pooler_output.flatten()
    tokens = torch.from_numpy(cache.recordings["v"].read("visual")[1]).float()
    assert tokens.shape[:2] == (2, 4)
    assert (tokens.mean((0, 1)) - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(
    ("name", "size"),
    [(name, "small_encoders") for name in ALL] + [pytest.param(name, "real", marks=pytest.mark.slow) for name in REAL],
)
def test_the_audit_passes_an_encoder_and_catches_a_fault_in_its_preprocessing(request, monkeypatch, name, size):
    settings = only(name, request.getfixturevalue(size)[name])
    write_media("v.mkv", noise_frames(0.4))
    manifest = write_text("m.csv", "video,audio", f"v.mkv,{noise_wav('a.wav', 0.4)}")
    assert extract(manifest, "sound", {"audit": True}, **settings).recordings["v"].audits == {"passed"}
    monkeypatch.setattr(Ops, "upload", lambda ops, array: torch.from_numpy(array).flip(-1).to(ops.device))
    with pytest.raises(EgocacheError, match=r"FAILED +(audio|visual), the output in float32"):
        extract(manifest, "faulty", {"audit": True}, **settings)


@pytest.mark.parametrize("name", ALL)
def test_the_long_audit_catches_a_fault_in_an_encoder_s_preprocessing(small_encoders, monkeypatch, name):
    write_media("v.mkv", noise_frames(1.2))
    manifest = write_text("m.csv", "video,audio", f"v.mkv,{noise_wav('a.wav', 1.2)}")
    monkeypatch.setattr(Ops, "upload", lambda ops, array: torch.from_numpy(array).flip(-1).to(ops.device))
    extract(manifest, "faulty", **only(name, small_encoders[name]))
    checks = egocache.audit("faulty", Inputs(manifest=manifest), weights=small_encoders[name], samples=1)
    assert any(check.name.startswith("stored") and not check.passed for check in checks)


@pytest.mark.parametrize("name", ALL)
def test_causality(small_encoders, tmp_path, name):
    kinds = (), ("sound", "picture", "boxes")
    before, after = (
        record(tmp_path / str(len(each)), each, 1600, seconds=3, **only(name, small_encoders[name])) for each in kinds
    )
    changes = {
        array: row for array, row in first_change(before, after).items() if array in ("audio", "visual", "pooled")
    }
    assert changes == ({"audio": 8} if name in AUDIO else {"visual": 4, "pooled": 10})


@pytest.mark.slow
def test_joining_auditing_and_mixing_with_a_backbone(small_encoders, sample, sample_cache, monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda release, file: small_encoders[release.architecture.name] / file)
    flags = "--dataset", "easycom", "--root", sample, "--frame-tokens", 8
    assert run("egocache", "extract", *flags, "--audio-encoder", "whisper", "--visual-encoder", "resnet50").status == 0
    local, inputs = egocache.open_cache("caches/easycom-whisper-resnet50"), Inputs(dataset="easycom", root=sample)
    assert "passed all 11 checks" in run("egocache", "audit", local.path, "--root", sample, "--samples", 2).out
    joined = fit(sample_cache, fusion="person-set", history=1, audio_from=local.path, visual_from=local.path, epochs=1)
    assert joined.streams == {"global": sample_cache.streams["global"].id} | {
        name: local.streams[name].id for name in ("audio", "people")
    }
    mixed = arrays(extract(inputs, "mixed", audio_encoder="whisper"))
    expected = arrays(sample_cache) | {key: values for key, values in arrays(local).items() if key[1] == "audio"}
    for key, values in mixed.items():
        np.testing.assert_allclose(values, expected[key], atol=2e-3)
    noise_wav(f"{next(iter(local.recordings))}.wav", 6)
    other = extract(write_text("m.csv", "audio", f"{next(iter(local.recordings))}.wav"), "other", **only("whisper"))
    with pytest.raises(EgocacheError, match=r"can't be joined to .* (was made from other media|is not there)"):
        fit(sample_cache, audio_from=other.path)


def test_a_cache_from_a_local_copy_is_audited_on_the_hub_s_weights(small_encoders, monkeypatch):
    manifest = write_text("m.csv", "audio", noise_wav("a.wav", 1))
    extract(manifest, "cache", **only("whisper", shutil.copytree(small_encoders["whisper"], "copy")))
    monkeypatch.setattr(hub, "fetch", lambda _, file: small_encoders["whisper"] / file)
    assert "passed all" in run("egocache", "audit", "cache", "--manifest", manifest, "--samples", 1).out


@pytest.mark.slow
def test_real_whisper_tells_speech_from_background_in_real_meetings(real, data):
    clips = data / "ami" / "clips"
    with (clips / "manifest.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["id"] in ("trn04", "trn07")]
    lines = (f"{clips / row['audio']},{clips / row['labels']},{row['wearer']},{row['split']}" for row in rows)
    cache = extract(write_text("m.csv", "audio,labels,wearer,split", *lines), "cache", **only("whisper"))
    metrics = fit(cache, fusion="audio", batch_size=16).metrics
    assert metrics["ap"]["background"][0] > metrics["share"]["background"][0] + 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a --backbone, or an --audio-encoder"),
        ({"audio_encoder": "hubert"}, "choose from mimi, wav2vec2"),
        ({"audio_encoder": "whisper", "streams": ["global"]}, "whisper gives no global stream"),
        ({"audio_encoder": "whisper", "backbone": "tiny", "streams": ["global"]}, "leaves whisper nothing to do"),
        ({"audio_encoder": "whisper", "context": 4}, "--context acts on the global stream"),
        ({"audio_encoder": "whisper", "dtype": "bfloat16"}, "always run in float32"),
        ({"audio_encoder": "whisper", "visual_encoder": "resnet50", "weights": "."}, "one encoder at a time"),
    ],
)
def test_settings_that_make_no_sense(options, message):
    with pytest.raises(EgocacheError, match=message):
        Settings(**options)


def test_bad_checkpoints_are_named(small_encoders):
    def refusal(name, folder):
        flags = "--manifest", write_text("m.csv", "audio", noise_wav("a.wav", 1)), "--out", f"cache-{name}"
        result = run("egocache", "extract", *flags, "--audio-encoder", name, "--weights", folder)
        assert result.status == 1
        return result.err

    assert "of the type 'whisper', and not 'wav2vec2'" in refusal("wav2vec2", small_encoders["whisper"])
    assert "preprocessor_config.json: is missing" in refusal("whisper", ".")
    folder = shutil.copytree(small_encoders["whisper"], Path("broken"))
    weights = load_file(folder / FILES[2])
    save_file({key: value for key, value in weights.items() if "conv2" not in key}, folder / FILES[2])
    assert "lacks 2 weights, first encoder.conv2.bias" in refusal("whisper", folder)
    (folder / FILES[0]).write_text(json.dumps({"model_type": "whisper"}))
    assert "doesn't give the model's sizes" in refusal("whisper", folder)
    config = shutil.copytree(small_encoders["resnet50"], Path("coarse")) / FILES[0]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"downsample_in_first_stage": True}))
    with pytest.raises(EgocacheError, match=r"config.json: .* a token for every 32 pixels"):
        egocache.extract(Inputs(manifest="m.csv"), Settings(visual_encoder="resnet50", weights="coarse"), dry_run=True)

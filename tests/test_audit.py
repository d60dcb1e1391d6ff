import itertools
import shutil

import numpy as np
import pytest
import torch
from commands import extract, run, summary
from media_files import noise_frames, noise_wav, write_media, write_text
from test_exactness import random_media

import egocache
from egocache import EgocacheError, Execution, Inputs, open_cache, plan
from egocache.backbones.checkpoint import FolderCheckpoint
from egocache.backbones.qwen import stock, thinker, vision
from egocache.backbones.qwen.sizes import Sizes
from egocache.media import blocks
from egocache.plan import Sound

AUDITED = {"audit": True}


@pytest.fixture
def manifest():
    write_media("v.mkv", noise_frames(11))
    write_text("b.csv", "time,person,x1,y1,x2,y2", *(f"{n / 10},ann,{n % 30},0,40,30" for n in range(110)))
    return write_text("m.csv", "video,audio,boxes", f"v.mkv,{noise_wav('a.wav', 11, 48_000)},b.csv")


def failures(manifest, samples=3):
    checks = egocache.audit("cache", Inputs(manifest=manifest), samples=samples, execution=Execution(progress=False))
    assert checks
    return {check.name for check in checks if not check.passed}


@pytest.mark.parametrize(
    "settings",
    [{}, {"dtype": "bfloat16"}, {"refresh": "commit", "context": 3, "query": "Who?"}, {"streams": ["audio", "people"]}],
)
def test_a_sound_cache_passes_both_forms(manifest, settings, caplog):
    extract(manifest, "cache", AUDITED, **settings)
    assert failures(manifest) == set()
    assert "NOT audited" not in caplog.text


def test_the_command_on_easycom_and_on_sound_alone(sample, sample_cache, weights):
    result = run("egocache", "audit", sample_cache.path, "--root", sample, "--weights", weights, "--samples", 4)
    assert (result.status, result.out.splitlines()[-1]) == (0, f"{sample_cache.path}: passed all 13 checks")
    extract(write_text("m.csv", "audio", noise_wav("a.wav", 0.2)), "cache", AUDITED)
    assert "give --manifest" in run("egocache", "audit", "cache").err
    assert run("egocache", "audit", "cache", "--manifest", "m.csv", "--samples", 1).status == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_both_forms_catch_one_wrong_position(manifest, monkeypatch, dtype):
    right = thinker.prompt

    def shifted(window, lengths):
        return [(content, start + (content == "audio_end")) for content, start in right(window, lengths)]

    monkeypatch.setattr(thinker, "prompt", shifted)
    with pytest.raises(EgocacheError, match=r"FAILED +positions that differ +1 "):
        summary(manifest, "cache", AUDITED, dtype=dtype)
    assert open_cache("cache").unfinished() == ("v",)
    extract(manifest, "cache", dtype=dtype)
    assert {"positions that differ", "language model, a layer in float32"} <= failures(manifest, 1)


def test_a_fault_smaller_than_bfloat16_s_noise_is_pinned_on_its_tower(manifest, monkeypatch):
    monkeypatch.setattr(vision, "ROPE_THETA", 9000.0)
    extract(manifest, "cache", dtype="bfloat16", frame_tokens=144)
    failed = failures(manifest, 1)
    assert "vision tower, a layer in float32" in failed
    assert not failed & {"stored visual against stock", "audio tower, a layer in float32"}


def leak_a_millisecond_of_sound(monkeypatch):
    read = blocks.read_sound

    def early(*arguments):
        for (samples, real), (following, _) in itertools.pairwise(read(*arguments)):
            yield np.concatenate([samples[16:], following[:16]]), real

    monkeypatch.setattr(blocks, "read_sound", early)


def leak_a_step_of_sound(monkeypatch):
    monkeypatch.setattr(plan, "recent_sound", lambda n: Sound(max(0, n - 4), n + (n % 10 > 0)))


def leak_the_next_frame(monkeypatch):
    monkeypatch.setattr(plan, "first_slot_showing", lambda time: int(time * 2))


@pytest.mark.parametrize("leak", [leak_a_millisecond_of_sound, leak_a_step_of_sound, leak_the_next_frame])
def test_the_long_form_catches_a_leak_in_bfloat16(manifest, monkeypatch, leak):
    leak(monkeypatch)
    extract(manifest, "cache", dtype="bfloat16")
    assert "streams that the future changes" in failures(manifest, 2)


def test_a_cache_made_by_leaking_code_fails_under_sound_code(manifest, monkeypatch):
    with monkeypatch.context() as patch:
        leak_the_next_frame(patch)
        extract(manifest, "cache", dtype="bfloat16")
    result = run("egocache", "audit", "cache", "--manifest", manifest, "--samples", 2)
    assert result.status == 1
    assert "FAILED  stored visual against stock" in result.out


def test_other_media_or_weights_are_refused(manifest, weights):
    extract(manifest, "cache")
    config = shutil.copytree(weights, "other") + "/config.json"
    write_text(config, (weights / "config.json").read_text().replace("1000000.0", "10000.0"))
    with pytest.raises(EgocacheError, match="cache: its global stream was made with other weights"):
        egocache.audit("cache", Inputs(manifest=manifest), weights="other")
    noise_wav("a.wav", 11, 48_000, seed=1)
    with pytest.raises(EgocacheError, match="v was made from other media"):
        failures(manifest)


def test_the_streamed_reference_equals_stock_loaded_whole_and_holds_no_weights(weights, stock):
    media = random_media(14)
    with FolderCheckpoint(weights, Sizes).reference(torch.device("cpu")) as streamed:
        torch.testing.assert_close(streamed.at_cutoff(*media, 14), stock.at_cutoff(*media, 14))
        assert {parameter.untyped_storage().nbytes() for parameter in streamed.model.parameters()} == {4}


def test_a_transformers_that_cannot_be_driven_does_not_stop_the_extraction(manifest, monkeypatch, caplog):
    monkeypatch.setattr(stock, "StockModel", None)
    assert summary(manifest, "cache", AUDITED).extracted == 55
    assert "the weights were NOT audited" in caplog.text


def test_streams_made_with_different_settings_are_each_audited_with_their_own(manifest):
    extract(manifest, "cache", streams=["global"])
    extract(manifest, "cache", streams=["visual"], frame_tokens=2, dtype="bfloat16")
    assert failures(manifest, 1) == set()

import itertools
import shutil

import numpy as np
import pytest
import torch

import egocache
from egocache import EgocacheError, Execution, Inputs, open_cache, plan
from egocache.auditing.contrast import missed_change, over_spread
from egocache.backbones.checkpoint import FolderCheckpoint
from egocache.backbones.qwen import stock, thinker, vision
from egocache.backbones.qwen.sizes import Sizes, frame_size
from egocache.media import blocks
from egocache.plan import Sound
from tests.support.commands import extract, run, summary
from tests.support.featurizing import random_media
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text
from tests.support.paths import RELEASED

AUDITED = {"audit": True}
pytestmark = pytest.mark.usefixtures("widened_products")


@pytest.fixture
def manifest():
    write_media("v.mkv", noise_frames(3))
    write_text("b.csv", "time,person,x1,y1,x2,y2", *(f"{n / 10},ann,{n % 30},0,40,30" for n in range(30)))
    return write_text("m.csv", "video,audio,boxes", f"v.mkv,{noise_wav('a.wav', 3, 48_000)},b.csv")


def failures(manifest, samples=2):
    checks = egocache.audit("cache", Inputs(manifest=manifest), samples=samples, execution=Execution(progress=False))
    assert checks
    return {check.name for check in checks if not check.passed}


@pytest.mark.parametrize(
    "settings",
    [{}, {"dtype": "bfloat16"}, {"refresh": "commit", "context": 2, "query": "Who?"}, {"streams": ["audio", "people"]}],
)
def test_a_sound_cache_passes_both_forms(manifest, settings, caplog):
    extract(manifest, "cache", AUDITED, **settings)
    assert failures(manifest) == set()
    assert "NOT audited" not in caplog.text


def test_the_command_on_easycom_and_on_sound_alone(sample, sample_cache, weights):
    result = run("egocache", "audit", sample_cache.path, "--root", sample, "--weights", weights, "--samples", 2)
    assert (result.status, result.out.splitlines()[-1]) == (0, f"{sample_cache.path}: passed all 17 checks")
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
    extract(manifest, "cache", dtype="bfloat16", frame_tokens=144, streams=["audio", "visual"])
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
    monkeypatch.setattr(plan, "recent_sound", lambda n, _=1: Sound(max(0, n - 4), n + (n % 10 > 0)))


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
    noise_wav("a.wav", 3, 48_000, seed=1)
    with pytest.raises(EgocacheError, match="v was made from other media"):
        failures(manifest)


def test_the_streamed_reference_equals_stock_loaded_whole_and_holds_no_weights(weights, stock):
    media = random_media(14)
    with FolderCheckpoint(weights, Sizes).reference(torch.device("cpu")) as streamed:
        torch.testing.assert_close(streamed.at_cutoff(*media, 14), stock.at_cutoff(*media, 14))
        assert {parameter.untyped_storage().nbytes() for parameter in streamed.model.parameters()} == {4}


def bug(*_, **__):
    raise AttributeError("something broke")


@pytest.mark.parametrize(
    "inside",
    [
        "transformers.models.qwen2_5_omni.modeling_qwen2_5_omni.Qwen2_5OmniDecoderLayer.forward",
        "transformers.models.qwen2_5_omni.modeling_qwen2_5_omni.Qwen2_5OmniThinkerForConditionalGeneration.forward",
        "transformers.WhisperFeatureExtractor.pad",
    ],
)
def test_a_failure_inside_transformers_lets_the_extraction_go_on(manifest, monkeypatch, caplog, inside):
    monkeypatch.setattr(inside, bug)
    assert summary(manifest, "cache", AUDITED).extracted == 15
    assert "NOT audited in full: transformers" in caplog.text
    assert "NOT AUDITED in 1 of 1 recordings, because transformers failed" in run("egocache", "info", "cache").out
    assert "so nothing is proved" in run("egocache", "audit", "cache", "--manifest", manifest).err


@pytest.mark.parametrize(
    "ours",
    [
        "egocache.backbones.qwen.thinker.lay_out",
        "egocache.backbones.qwen.stock.StockThinker.inputs",
        "egocache.backbones.checkpoint.Checkpoint.merged",  # transformers calls it, through a hook
        "egocache.auditing.model.relative_error",
    ],
)
def test_a_failure_of_ours_stops_it(manifest, monkeypatch, caplog, ours):
    monkeypatch.setattr(ours, bug)
    adapter = RELEASED / "format-2/adapter"
    with pytest.raises(AttributeError, match="a bug in egocache"):
        summary(manifest, "cache", AUDITED, adapter=adapter)
    assert ("NOT audited" in caplog.text, open_cache("cache").unfinished()) == (False, ("v",))


def test_a_failure_inside_transformers_does_not_hide_a_disagreement(manifest, monkeypatch):
    monkeypatch.setattr(vision, "ROPE_THETA", 9000.0)
    monkeypatch.setattr("transformers.models.qwen2_vl.video_processing_qwen2_vl.math", None)
    with pytest.raises(EgocacheError, match="FAILED  vision tower"):
        summary(manifest, "cache", AUDITED)


def test_a_cache_says_whether_it_was_audited(manifest):
    extract(manifest, "cache", AUDITED, streams=["audio"])
    assert "audit     passed" in run("egocache", "info", "cache").out
    extract(manifest, "cache", streams=["visual"])
    assert "audit     NOT AUDITED in 1 of 1 recordings" in run("egocache", "info", "cache").out
    assert egocache.copy("cache", "part", streams=["audio"]).recordings["v"].audits == {"passed"}


@pytest.mark.parametrize(
    "files", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["alone", "with its processor"]
)
def test_a_wrong_prompt_is_caught(manifest, weights, request, monkeypatch, files):
    options = {"context": 2}
    options |= {"weights": request.getfixturevalue("with_tokenizer"), "query": "Who? 谁"} if files else {}
    extract(manifest, "sound", AUDITED, **options)
    extract(write_text("a.csv", "audio", "a.wav"), "heard", AUDITED, **options)
    assert open_cache("sound").recordings["v"].audits == open_cache("heard").recordings["a"].audits == {"passed"}
    monkeypatch.setattr(thinker, "AFTER_QUERY", (151645, 198, 151644, 872, 198))
    if files:  # then the processor alone must be enough
        monkeypatch.setattr(stock, "CLOSING", thinker.AFTER_QUERY)
    with pytest.raises(EgocacheError, match=r"FAILED +token ids that differ +1 "):
        summary(manifest, "cache", AUDITED, **options)


def test_a_wrong_frame_size_is_caught(manifest, monkeypatch):
    monkeypatch.setattr("egocache.backbones.qwen.sizes.MIN_FRAME_TOKENS", 64)
    with pytest.raises(EgocacheError, match=r"frame sizes that differ .* becomes \(168, 308\), and not \(252, 448\)"):
        summary(manifest, "cache", AUDITED, frame_tokens=144)


def test_frame_sizes_equal_the_stock_processor_s(stock):
    random = np.random.default_rng(0)
    shapes = [(9, 16), (16, 9), (3, 4), (1, 1), (1, 2), (2, 3)]
    pictures = [(a * n, b * n) for a, b in shapes for n in range(1, 500)] + random.integers(1, 4000, (3000, 2)).tolist()
    for picture, tokens in itertools.product(pictures, (1, 8, 40, 128, 144, 200, 768)):
        assert stock.frame_size(picture, tokens) in (None, frame_size(picture, tokens)), (picture, tokens)
    assert stock.frame_size((1080, 1920), 144) == (252, 448)


def test_a_cache_of_one_channel_and_no_sound_is_audited(sample):
    extract(Inputs(dataset="easycom", root=sample, channel=1), "cache", streams=["visual"])
    assert run("egocache", "audit", "cache", "--root", sample, "--samples", 1).status == 0


def test_the_measures_of_contrast_by_hand():
    true = np.array([[100, 0], [100, 3], [100, 0], [100, 3.0]])
    assert missed_change(true + np.array([1, 1]), true, 0) == 0
    assert missed_change(np.full((4, 2), 100), true, 0) == 1
    assert missed_change(true[[1, 0, 2, 3]], true, 0) == 1
    ramp = np.arange(100.0, 111)[:, None]
    assert missed_change(ramp[[1, 0, *range(2, 11)]], ramp, 0) == 1  # 3 of 10 steps in all, but 2 in the first
    assert missed_change(ramp + (ramp == 105) / 2, ramp, 0) == 0.25  # one row that rounding moved by half a step
    assert over_spread(true + np.array([3, 0]), true, 0) == pytest.approx(3 / 4.5**0.5)
    assert missed_change(true * np.nan, true, 0) > 1e9 < over_spread(true * np.nan, true, 0)


def test_streams_made_with_different_settings_are_each_audited_with_their_own(manifest):
    extract(manifest, "cache", streams=["global"])
    extract(manifest, "cache", streams=["visual"], frame_tokens=2, dtype="bfloat16")
    assert failures(manifest, 1) == set()

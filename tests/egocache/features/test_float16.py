"""float16 with planted outliers: an overflow is never hidden, costs no accuracy, and reaches no earlier row."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import egocache
import heads
from egocache import EgocacheError, Execution, Inputs, Settings, Tunable
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.backbones.qwen.sizes import TINY
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import pack, separate
from egocache.backbones.weights.layout import Stack
from egocache.features.featurizer import Featurizer
from egocache.features.retrying import with_retries
from egocache.media.blocks import Block
from egocache.plan import FramePair
from tests.support.commands import extract, fit
from tests.support.featurizing import DEVICE
from tests.support.media_files import noise_frames, rttm_line, write_media, write_text
from tests.support.minicpm import SMALL
from tests.support.outliers import Outliers
from tests.support.playing import QUIET, forecasts, played, scores_of

OVERFLOWED = "overflowed float16"
LOUD = slice(13, 18)  # steps
ROUNDING = 5e-3  # of a row's length
ONE_HEAD = Stack(16, 1, 1, 1, 1)
on_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # its interpreter meets the overflows


@pytest.fixture(params=["plain", "fused"])
def ops(request):
    if request.param == "plain":
        return Ops(DEVICE, torch.float16)
    return pytest.importorskip("egocache.backbones.transformer.kernels").FusedOps(DEVICE, torch.float16)


def sound(steps, loud=LOUD, seed=0):
    samples = np.random.default_rng(seed).uniform(-0.002, 0.002, (steps, 3200))
    samples[loud] *= 400
    return samples.astype(np.float32).ravel()


def error(got, expected):
    """The worst row's, as a share of its length."""
    got, expected = (torch.as_tensor(rows).flatten(1).float() for rows in (got, expected))
    return ((got - expected).norm(dim=1) / expected.norm(dim=1)).max()


def half(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float16)


def test_scores_past_float16_s_range_need_no_retry(ops):
    query_key = 2000 * half(9, 2, 16)
    value = half(9, 1, 16)
    best = (query_key[:, 0].double() @ query_key[:, 1].double().T).argmax(1)
    attended = ops.attention(separate(np.array([9])), ONE_HEAD)(query_key, value.clone())
    torch.testing.assert_close(attended, value[best, 0], rtol=2e-3, atol=0)


def test_nor_does_a_stream_past_it(ops):
    inputs = torch.full((3, 16), 1000.0, dtype=torch.float16, device=DEVICE)
    stream = ops.add_product(Residual.of(torch.ones(3, 3, device=DEVICE)), inputs, Linear(inputs, None))
    assert (stream.total() == 16_000_001).all()


@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_an_overflow_shows_where_it_is_seen_and_can_be_kept_from_the_rest(ops, part):
    """The signs make each infinite score negative, which a softmax would hide."""
    visibility = pack([[0, 1], [0, 2]], [4, 3, 3].__getitem__).visibility

    def attend(planted):
        heads = half(10, 3, 16).abs()
        heads[5, part, 0] = planted
        return ops.attention(visibility, ONE_HEAD)(heads[:, :2], heads[:, 2:])

    assert not attend(-torch.inf)[5].isfinite().all()
    with ops.isolating_overflows():
        isolated = attend(-torch.inf)
    assert isolated[[5, 6] if part else [5]].isnan().all()
    unaffected = [0, 1, 2, 3, 4, 7, 8, 9]
    assert torch.equal(isolated[unaffected], attend(1)[unaffected])


def featurized(checkpoint, ops, samples, batch):
    backbone = "minicpmo" if checkpoint.sizes is SMALL else "tiny"
    settings = Settings(backbone=backbone, context=4, streams=["global", "audio"])
    featurize = Featurizer(checkpoint.load(ops, settings.streams, False), settings, settings.streams)
    blocks = [
        Block(index, 10 * index + 10, part, np.ones(10, bool), None, np.zeros(4, bool))
        for index, part in enumerate(samples.reshape(-1, 32_000))
    ]
    parts = [featurize(blocks[first : first + batch]) for first in range(0, len(blocks), batch)]
    return {name: torch.cat([part[name] for part in parts]) for name in settings.streams}


@pytest.mark.parametrize("sizes", [TINY, SMALL], ids=["qwen", "minicpm"])
@pytest.mark.parametrize("plain", [True, pytest.param(False, marks=on_a_gpu)], ids=["plain", "fused"])
def test_rows_stay_right_and_a_later_overflow_in_the_batch_changes_no_bit(sizes, plain):
    checkpoint = Outliers(sizes)
    ops = checkpoint.choose_ops(DEVICE, torch.float16, plain)
    quiet = featurized(checkpoint, ops, sound(40, loud=[]), batch=2)
    assert not ops.has_overflowed
    loud = featurized(checkpoint, ops, sound(40), batch=2)
    assert ops.has_overflowed
    exact = featurized(checkpoint, Ops(DEVICE, torch.float32), sound(40), batch=2)
    for name, rows in loud.items():
        assert torch.equal(rows[: LOUD.start], quiet[name][: LOUD.start])
        assert error(rows, exact[name]) < ROUNDING  # the second batch carries tokens that were made again


@torch.inference_mode()
def test_the_language_model_makes_only_the_overflowed_windows_again(ops):
    sizes = replace(TINY, text=replace(TINY.text, layers=1))  # the interpreter is slow
    models = [Outliers(sizes).load(kind, ["global"], False) for kind in (ops, Ops(DEVICE, torch.float32))]
    windows = [egocache.plan.window(cutoff, 4, "ptr", False, 10) for cutoff in (1, 2, 3)]
    quiet = {tail: half(5 * tail.stop, sizes.text.width).float() / 4 for (tail,) in windows}
    loud = {tail: tokens.clone() for tail, tokens in quiet.items()}
    loud[windows[1][0]][-1, 0] = 1e6
    assert models[0].think(windows, loud, 1)[1].isnan().all()
    think = with_retries(models[0]).think
    states = think(windows, loud, 1)
    assert torch.equal(states[::2], think(windows, quiet, 1)[::2])
    assert error(states[1:2], models[1].think(windows, loud, 1)[1:2]) < ROUNDING


@pytest.mark.parametrize(
    ("sizes", "key", "side"),
    [(TINY, "visual.patch_embed.proj.weight", 56), (SMALL, "patch_embedding.weight", 28)],
    ids=["qwen", "minicpm"],
)
@torch.inference_mode()
def test_so_does_each_vision_tower_for_a_white_frame(sizes, key, side):
    class Dazzled(RandomCheckpoint):
        def tensor(self, name):
            values = super().tensor(name)
            if name.endswith(key):
                values[0] = 100_000 / values[0].numel()
            return values

    frames = np.random.default_rng(0).integers(100, 156, (2, side, side, 3), np.uint8)
    pairs = [FramePair(0, 0), FramePair(1, 1)]
    rounded, exact = (Dazzled(sizes).load(Ops(DEVICE, x), ["global"], True) for x in (torch.float16, torch.float32))
    before = with_retries(rounded).see(frames, 0, pairs)
    frames[1] = 255
    assert not rounded.see(frames, 0, pairs).isfinite().all()
    seen = with_retries(rounded).see(frames, 0, pairs)
    assert torch.equal(seen[0], before[0])
    assert error(seen[1:], exact.see(frames, 0, pairs)[1:]) < 1e-4


def test_a_retry_widens_biases_and_adapters_too():
    linear = Linear(half(5, 4), half(5), (half(2, 4), half(5, 2)))
    down, up = (part.float() for part in linear.low_rank)
    inputs = 1e6 * half(3, 4).float()
    expected = inputs @ (linear.weight + up @ down).T
    torch.testing.assert_close(linear(inputs), expected + linear.bias, rtol=1e-4, atol=1)
    total = torch.zeros_like(expected)
    linear.add_to(total, inputs)
    torch.testing.assert_close(total, expected, rtol=1e-4, atol=1)


def test_other_dtypes_never_wait_for_the_device():
    for dtype in (torch.bfloat16, torch.float32):
        model = RandomCheckpoint(TINY).load(Ops(DEVICE, dtype), ["audio"], False)
        assert with_retries(model) is model


def test_a_weight_that_does_not_fit_is_refused():
    class Huge(RandomCheckpoint):
        def tensor(self, key):
            return super().tensor(key) * (1e7 if key.endswith("conv2.weight") else 1)

    with pytest.raises(EgocacheError, match=r"conv2\.weight is too large for float16.*--dtype float32"):
        Huge(TINY).load(Ops(DEVICE, torch.float16), ["audio"], False)


def test_the_local_encoders_stay_in_float32():
    with pytest.raises(EgocacheError, match="--dtype float16 is for a --backbone"):
        Settings(audio_encoder="whisper", dtype="float16")


def test_extraction_the_audits_predict_live_use_and_tuning_all_get_past_an_overflow(caplog):
    """One test, so that the cache is made once however tests are shared out."""
    Outliers(TINY).save(weights := Path("weights"))
    for seed, split in enumerate(("train", "dev", "test")):
        samples = (32_767 * sound(35, seed=seed)).astype(np.int16)
        write_media(f"{split}.mkv", noise_frames(7, seed)[::10], [(0, samples)], 16_000)
        write_text(f"{split}.rttm", rttm_line("me", 1, 1.5), rttm_line("a", 3, 1 + seed / 10), rttm_line("me", 5, 1))
    lines = [f"{split},{split}.mkv,{split}.rttm,me,{split}" for split in ("train", "dev", "test")]
    inputs = Inputs(manifest=write_text("m.csv", "id,video,labels,wearer,split", *lines))
    settings = {"weights": weights, "context": 2, "streams": ["global", "audio"]}

    def overflows_since():
        count = caplog.text.count(OVERFLOWED)
        caplog.clear()
        return count

    exact = extract(inputs, "exact", **settings)
    cache = extract(inputs, "cache", {"audit": True}, dtype="float16", **settings)
    assert overflows_since() == 1
    assert cache.streams["global"].id != exact.streams["global"].id
    for array in settings["streams"]:
        assert error(*(made.recordings["test"].read(array) for made in (cache, exact))) < ROUNDING

    checks = egocache.audit("cache", inputs, weights=weights, samples=3, execution=Execution(progress=False))
    assert [check for check in checks if not check.passed] == []
    assert overflows_since() == 1

    offline = scores_of(fit(cache, "run", epochs=1), "test")
    live = played("run", "test.mkv", "--weights", weights)
    assert overflows_since() == 1
    predicted = forecasts(heads.predict("run", "test.mkv", weights=weights, execution=QUIET))
    assert overflows_since() == 1
    for scores in (live, predicted):
        np.testing.assert_allclose(scores[: len(offline)], offline, atol=2e-3)

    pytest.importorskip("peft")
    gradients = []
    for made in (cache, exact):
        torch.manual_seed(0)
        tunable = Tunable(made, inputs, ["train"], weights=weights)
        (passes,) = tunable.passes([[("train", 0)]])
        loss = 1e-9 * passes[1].states().sum()  # whose gradients float16 would round to 0
        gradients.append(torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*tunable.parameters.values()])]))
    assert gradients[0].any()
    assert error(gradients[0][None], gradients[1][None]) < 1e-4

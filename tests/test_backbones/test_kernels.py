"""The Triton kernels against the plain path: compiled on a GPU, interpreted elsewhere."""

import numpy as np
import pytest
import torch

from egocache.backbones.qwen.sizes import QWEN_3B, QWEN_7B, TINY
from egocache.backbones.transformer.kernel_choice import choose_ops, choose_tuning_ops
from egocache.backbones.transformer.ops import Norm, Ops
from egocache.backbones.transformer.tree import pack, separate
from test_backbones.test_exactness import DEVICE, featurize, random_media

kernels = pytest.importorskip("egocache.backbones.transformer.kernels", reason="Triton is not installed")
gated_kernel = pytest.importorskip("egocache.backbones.transformer.gated_kernel")
gradient_kernels = pytest.importorskip("egocache.backbones.transformer.gradient_kernels")
DIFFERENTIABLE = gradient_kernels.DifferentiableOps(DEVICE, torch.float32)
PLAIN, FUSED = Ops(DEVICE, torch.float32), kernels.FusedOps(DEVICE, torch.float32)
on_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def random_tree(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 40, 6)
    sequences = [random.integers(0, 2, random.integers(1, 6)).cumsum().tolist() for _ in range(6)]
    return sequences, lengths, pack(sequences, lambda piece: lengths[piece])


@pytest.mark.parametrize("seed", range(20))
def test_a_last_token_sees_its_own_sequence_and_nothing_else(seed):
    sequences, lengths, tree = random_tree(seed)
    tokens = np.repeat(tree.pieces, lengths[tree.pieces])
    for sequence, last in zip(sequences, tree.last_tokens, strict=True):
        seen = (tree.visibility.start <= last) & (last < tree.visibility.end)
        assert tokens[seen].tolist() == np.repeat(sequence, lengths[sequence]).tolist()


@pytest.mark.parametrize("ops", [PLAIN, FUSED], ids=["plain", "fused"])
@pytest.mark.parametrize(("width", "kv_heads"), [(128, 1), (80, 2), (24, 2)])
@pytest.mark.parametrize("visibility", [random_tree(1)[2].visibility, separate(np.array([5, 100, 1, 64, 33]))])
def test_attention_equals_a_dense_masked_softmax(ops, width, kv_heads, visibility):
    count = len(visibility.end)
    query, key, value = noise(count, 2 + 2 * kv_heads, width).split([2, kv_heads, kv_heads], dim=1)
    rows = np.arange(count)[:, None]
    hidden = torch.from_numpy((rows < visibility.start) | (rows >= visibility.end)).to(DEVICE)
    scores = torch.einsum("qhd,khd->hqk", query, key.expand(-1, 2, -1)) / width**0.5
    expected = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value.expand(-1, 2, -1))
    torch.testing.assert_close(ops.attention(visibility, width)(query, key, value), expected.flatten(1))


@pytest.mark.parametrize("centred", [True, False])
def test_add_norm(centred):
    norm = Norm(noise(48), noise(1, 48)[0] if centred else None, 1e-5)
    torch.testing.assert_close(*(ops.add_norm(noise(7, 48) + 1, noise(8, 48)[1:], norm) for ops in (FUSED, PLAIN)))


def test_rotate():
    rotation = noise(5, 40).cos(), noise(5, 40).sin()
    torch.testing.assert_close(*(ops.rotate(noise(5, 4, 80)[:, :3], rotation) for ops in (FUSED, PLAIN)))


def test_swiglu():
    torch.testing.assert_close(FUSED.swiglu(noise(3, 2 * 2112)), PLAIN.swiglu(noise(3, 2 * 2112)))


@pytest.mark.parametrize("biased", [True, False])
def test_the_gated_product_equals_a_product_and_then_the_activation(biased, monkeypatch):
    if DEVICE.type == "cuda" and not gated_kernel.runs_on(DEVICE, torch.bfloat16):
        pytest.skip("needs a Hopper card, or none")
    monkeypatch.setattr(gated_kernel, "GROUP", 2)  # so that three tiles of rows end in a short group
    inputs, weight, bias = noise(300, 128).half(), noise(512, 128).half() / 11, noise(512).half()
    expected = PLAIN.swiglu(inputs.float() @ weight.float().T + bias * biased)
    got = gated_kernel.gated_product(inputs, weight, bias if biased else None)
    torch.testing.assert_close(got, expected.half())


def outputs_and_gradients(ops, step, *shapes):
    inputs = [noise(*shape).requires_grad_() for shape in shapes]
    outputs = step(ops, *inputs)
    directions = [noise(number + 1, *each.shape)[0] for number, each in enumerate(outputs)]
    return *outputs, *torch.autograd.grad(outputs, inputs, directions), *inputs


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (lambda ops, a, b: ops.add_norm(a, b[1:], Norm(noise(48), None, 1e-5)), [(7, 48), (8, 48)]),
        (lambda ops, a: [ops.rotate(a[:, :3], (noise(5, 40).cos(), noise(5, 40).sin()))], [(5, 4, 80)]),
        (lambda ops, a: [ops.swiglu(a)], [(3, 2 * 1100)]),
    ],
    ids=["add_norm", "rotate", "swiglu"],
)
def test_fused_gradients_equal_autograd_s(step, shapes):
    torch.testing.assert_close(*(outputs_and_gradients(ops, step, *shapes) for ops in (DIFFERENTIABLE, PLAIN)))


@pytest.mark.parametrize(("width", "kv_heads"), [(32, 1), (24, 2)])
@pytest.mark.parametrize("visibility", [random_tree(1)[2].visibility, separate(np.array([5, 100, 1, 33]))])
def test_attention_s_gradients_equal_autograd_s(width, kv_heads, visibility):
    def step(ops, query_key, value):
        return [ops.attention(visibility, width)(*query_key.split([2, kv_heads], dim=1), value)]

    shapes = [(len(visibility.end), heads, width) for heads in (2 + kv_heads, kv_heads)]
    torch.testing.assert_close(*(outputs_and_gradients(ops, step, *shapes) for ops in (DIFFERENTIABLE, PLAIN)))


def test_a_wrong_backward_pass_is_noticed_and_not_used(monkeypatch, caplog):
    monkeypatch.setattr("egocache.backbones.transformer.kernel_choice.TRIAL_LENGTHS", (20, 12))
    assert choose_tuning_ops(FUSED, TINY).name == "triton"
    monkeypatch.setattr(gradient_kernels._Rotate, "backward", lambda _, gradient: (None, gradient, None))
    assert choose_tuning_ops(FUSED, TINY).name == "plain"
    assert "their result is wrong" in caplog.text


@on_a_gpu
@pytest.mark.parametrize("sizes", [TINY, QWEN_3B, QWEN_7B])
def test_the_fused_kernels_are_chosen(sizes):
    assert choose_tuning_ops(choose_ops(DEVICE, torch.bfloat16, sizes), sizes).name == "triton"


@on_a_gpu
def test_without_a_compiler_the_plain_path_gives_the_same_features(weights, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    media = random_media(25, (5, 7))
    fused = featurize(weights, *media, 25)
    monkeypatch.setattr(kernels.FusedOps, "add_norm", fail)
    torch.testing.assert_close(featurize(weights, *media, 25), fused, atol=1e-4, rtol=0)
    assert "the slower plain ones run" in caplog.text

"""The Triton kernels against the plain path: compiled on a GPU, interpreted elsewhere."""

import numpy as np
import pytest
import torch

from egocache.backbones.qwen.sizes import QWEN_3B, QWEN_7B, TINY
from egocache.backbones.transformer.kernel_choice import choose_ops
from egocache.backbones.transformer.ops import Norm, Ops
from egocache.backbones.transformer.tree import pack, separate
from test_backbones.test_exactness import DEVICE, featurize, random_media

kernels = pytest.importorskip("egocache.backbones.transformer.kernels", reason="Triton is not installed")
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


@on_a_gpu
@pytest.mark.parametrize("sizes", [TINY, QWEN_3B, QWEN_7B])
def test_the_fused_kernels_are_chosen(sizes):
    assert choose_ops(DEVICE, torch.bfloat16, sizes).name == "triton"


@on_a_gpu
def test_without_a_compiler_the_plain_path_gives_the_same_features(weights, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    media = random_media(25, (5, 7))
    fused = featurize(weights, *media, 25)
    monkeypatch.setattr(kernels.FusedOps, "add_norm", fail)
    torch.testing.assert_close(featurize(weights, *media, 25), fused, atol=1e-4, rtol=0)
    assert "the slower plain ones run" in caplog.text

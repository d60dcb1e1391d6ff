"""The Triton kernels against the plain path: compiled on a GPU, interpreted elsewhere."""

import numpy as np
import pytest
import torch

from egocache import plan
from egocache.backbones.minicpm.sizes import MINICPM_O
from egocache.backbones.qwen.sizes import MAX_FRAME_TOKENS, MERGE, QWEN_3B, QWEN_7B, TINY
from egocache.backbones.transformer.kernel_choice import choose_ops, choose_tuning_ops
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.ops import Norm, Ops
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import pack, separate
from egocache.backbones.weights.layout import Stack
from egocache.devices import is_hopper
from egocache.store.format import SHARD_BLOCKS
from tests.support.featurizing import DEVICE, featurize, random_media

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


def stack_of(heads, kv_heads, width):
    return Stack(heads * width, 1, 1, heads, kv_heads)


def dense_attention(query_key, value, visibility, angles):
    """In float64, with rotary positions as complex products."""
    if angles is not None:
        turned = torch.complex(*query_key.double().chunk(2, 2)) * torch.exp(1j * angles.double())[:, None]
        query_key = torch.cat([turned.real, turned.imag], 2)
    query, key = query_key.double().tensor_split([-value.shape[1]], 1)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value.double()))
    rows = np.arange(len(query))[:, None]
    hidden = torch.from_numpy((rows < visibility.start) | (rows >= visibility.end)).to(DEVICE)
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value).flatten(1)


@pytest.mark.parametrize(
    "ops", [PLAIN, FUSED, kernels.FusedOps(DEVICE, torch.float16)], ids=["plain", "fused", "fused in 16 bits"]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rotated"),
    [(4, 1, 128, True), (12, 2, 16, False), (2, 2, 80, True), (4, 2, 24, True)],
)
@pytest.mark.parametrize(
    "visibility",
    [pack([[0, 1], [0, 2, 3], [4]], [70, 21, 40, 9, 3].__getitem__).visibility, separate(np.array([1, 5, 128, 33]))],
    ids=["a tree", "stretches"],
)
def test_attention_equals_a_dense_masked_softmax(ops, heads, kv_heads, width, rotated, visibility):
    count = len(visibility.end)
    query_key, value = noise(count, heads + 2 * kv_heads, width).to(ops.dtype).tensor_split([-kv_heads], 1)
    angles = noise(count, width // 2) if rotated else None
    expected = dense_attention(query_key, value, visibility, angles)
    attend = ops.attention(
        visibility, stack_of(heads, kv_heads, width), (angles.cos(), angles.sin()) if rotated else None
    )
    limit = 1e-5 if ops.dtype == torch.float32 else 5e-3
    torch.testing.assert_close(attend(query_key, value).double(), expected, atol=limit, rtol=0)


@pytest.mark.parametrize("lengths", [(1, 200), (63, 70), (65, 5), (127, 3), (128, 64), (129, 70)], ids=str)
def test_a_stretch_that_ends_beside_a_tile_s_edge_sees_itself_alone(lengths):
    visibility, (query_key, value) = separate(np.array(lengths)), noise(sum(lengths), 3, 16).tensor_split([2], 1)
    got = FUSED.attention(visibility, stack_of(1, 1, 16))(query_key, value)
    torch.testing.assert_close(got, dense_attention(query_key, value, visibility, None).float())


def test_the_largest_batch_of_the_largest_frames_stays_within_32_bit_offsets():
    pairs = SHARD_BLOCKS * (plan.BLOCK_SLOTS + plan.BLOCK_SLOTS // 2)  # each slot doubled, and each two together
    for sizes in (QWEN_3B, QWEN_7B):
        assert pairs * MAX_FRAME_TOKENS * MERGE**2 * 3 * sizes.vision.width < 2**31


@pytest.mark.parametrize("ops", [PLAIN, FUSED], ids=["plain", "fused"])
@pytest.mark.parametrize("centred", [True, False])
def test_the_stream_carries_every_product_bias_and_adapter_to_the_next_norm(ops, centred):
    norm, inputs = Norm(noise(48), noise(1, 48)[0] if centred else None, 1e-5), noise(7, 16)
    stream, expected = Residual(noise(7, 48) + 1, noise(8, 48)[1:]), noise(7, 48) + 1 + noise(8, 48)[1:]
    for bias, low_rank in ((noise(2, 48)[0], None), (None, (noise(2, 16), noise(48, 2))), (noise(3, 48)[0], None)):
        linear = Linear(noise(48, 16), bias, low_rank)
        stream, normed = ops.norm(ops.add_product(stream, inputs, linear), norm)
        expected += linear(inputs)
        torch.testing.assert_close((stream.total(), normed), (expected, norm(expected)))
    rows = torch.tensor([5, 0], device=DEVICE)
    torch.testing.assert_close(stream[rows].total(), expected[rows])


@on_a_gpu
def test_a_bfloat16_product_reaches_the_stream_unrounded():
    inputs, weight, total = noise(300, 128).bfloat16(), noise(64, 128).bfloat16(), noise(300, 64)
    expected = total + inputs.float() @ weight.float().T
    Linear(weight, None).add_to(total, inputs)
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=0)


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
    torch.testing.assert_close(got, expected.half(), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter meets the overflow
def test_the_gated_product_shows_an_overflow_and_leaves_the_retry_to_others(monkeypatch):
    if DEVICE.type == "cuda" and not gated_kernel.runs_on(DEVICE, torch.float16):
        pytest.skip("needs a Hopper card, or none")
    monkeypatch.setattr(gated_kernel, "MIN_TOKENS", 1)
    ops = kernels.FusedOps(DEVICE, torch.float16)
    ops.joins_gate = True
    inputs = torch.full((2, 64), 8.0, device=DEVICE)
    linear = Linear(torch.ones(256, 64, dtype=torch.float16, device=DEVICE), None)
    assert ops.gated(inputs.half(), linear).isinf().all()
    with ops.in_float32():
        torch.testing.assert_close(ops.gated(inputs, linear), torch.full((2, 128), 512.0**2, device=DEVICE))


def norm_step(ops, residual, update):
    stream, normed = ops.norm(Residual(residual, update[1:]), Norm(noise(48), None, 1e-5))
    return stream.total(), normed


def outputs_and_gradients(ops, step, *shapes):
    inputs = [noise(*shape).requires_grad_() for shape in shapes]
    outputs = step(ops, *inputs)
    directions = [noise(number + 1, *each.shape)[0] for number, each in enumerate(outputs)]
    return *outputs, *torch.autograd.grad(outputs, inputs, directions), *inputs


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (norm_step, [(7, 48), (8, 48)]),
        (lambda ops, a: [ops.rotate(a[:, :3], (noise(5, 40).cos(), noise(5, 40).sin()))], [(5, 4, 80)]),
        (lambda ops, a: [ops.swiglu(a)], [(3, 2 * 1100)]),
    ],
    ids=["norm", "rotate", "swiglu"],
)
def test_fused_gradients_equal_autograd_s(step, shapes):
    torch.testing.assert_close(*(outputs_and_gradients(ops, step, *shapes) for ops in (DIFFERENTIABLE, PLAIN)))


@pytest.mark.parametrize(("width", "kv_heads"), [(32, 1), (24, 2)])
@pytest.mark.parametrize("visibility", [random_tree(1)[2].visibility, separate(np.array([5, 100, 1, 33]))])
def test_attention_s_gradients_equal_autograd_s(width, kv_heads, visibility):
    def step(ops, query_key, value):
        return [ops.attention(visibility, stack_of(2, kv_heads, width))(query_key, value)]

    shapes = [(len(visibility.end), heads, width) for heads in (2 + kv_heads, kv_heads)]
    torch.testing.assert_close(*(outputs_and_gradients(ops, step, *shapes) for ops in (DIFFERENTIABLE, PLAIN)))


def test_a_wrong_backward_pass_is_noticed_and_not_used(monkeypatch, caplog):
    monkeypatch.setattr("egocache.backbones.transformer.kernel_choice.TRIAL_LENGTHS", (20, 12))
    assert choose_tuning_ops(FUSED, TINY).name == "triton"
    monkeypatch.setattr(gradient_kernels._Rotate, "backward", lambda _, gradient: (None, gradient, None))
    assert choose_tuning_ops(FUSED, TINY).name == "plain"
    assert "their result is wrong" in caplog.text


@on_a_gpu
@pytest.mark.parametrize("sizes", [TINY, QWEN_3B, QWEN_7B, MINICPM_O], ids=["tiny", "3B", "7B", "MiniCPM-o"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_fused_kernels_are_chosen(sizes, dtype):
    assert choose_tuning_ops(choose_ops(DEVICE, dtype, sizes), sizes).name == "triton"


@on_a_gpu
@pytest.mark.parametrize("sizes", [QWEN_3B, QWEN_7B, MINICPM_O], ids=["3B", "7B", "MiniCPM-o"])
def test_and_in_float16(sizes):
    chosen = choose_ops(DEVICE, torch.float16, sizes)
    assert (chosen.name, chosen.joins_gate) == ("triton", is_hopper(DEVICE))


@on_a_gpu
def test_without_a_compiler_the_plain_path_gives_the_same_features(weights, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    media = random_media(25, (5, 7))
    fused = featurize(weights, *media, 25)
    monkeypatch.setattr(kernels.FusedOps, "norm", fail)
    torch.testing.assert_close(featurize(weights, *media, 25), fused, atol=1e-4, rtol=0)
    assert "the slower plain ones run" in caplog.text

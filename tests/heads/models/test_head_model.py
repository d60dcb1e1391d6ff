import math

import numpy as np
import pytest
import torch

from egocache import Speech
from heads.labels import targets
from heads.losses import multi_positive
from heads.models.parts import GridGRU, TokenAttention
from heads.scores.metrics import ap_by_horizon
from heads.settings import Settings
from heads.training.loop import AdamW
from tests.support.planted import build_head

SHAPES = {"global": (4, 8), "audio": (8,), "pooled": (8,), "visual": (8,)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_activity_worked_by_hand():
    milliseconds = [(0, 100, 499), (1, 0, 60), (2, 20, 80), (1, 600, 650), (2, 750, 800), (1, 390, 500), (0, 990, 5000)]
    speech = [Speech(person, 1000 * start, 1000 * end) for person, start, end in milliseconds]
    # Bin 0: the others overlap, so 120 ms of speech cover only 80. Bin 3: two others add up to exactly half.
    half = [[0, 1, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [1, 0, 0]]
    assert targets.activity(speech, 0, 5, "half").tolist() == half
    assert targets.activity(speech, 0, 5, "any").tolist() == [[0, 1, 1], [0, 1, 1], [0, 1, 1], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("seed", range(10))
def test_activity_equals_counting_milliseconds(seed):
    random = np.random.default_rng(seed)
    spans = [(random.integers(3), start, start + random.integers(1, 500)) for start in random.integers(-300, 4200, 15)]
    speaking = np.zeros((2, 4000), bool)
    for person, start, end in spans:
        speaking[int(person != 1), max(0, start) : max(0, end)] = True
    speech = [Speech(person, 1000 * start, 1000 * end) for person, start, end in spans]
    assert ((speaking.reshape(2, 20, 200).sum(2) >= 100) == targets.activity(speech, 1, 20, "half")[:, 1:].T).all()


def test_the_first_horizon_starts_at_the_cutoff_and_none_passes_the_end():
    forecasts = targets.bins_ahead(targets.activity([Speech(0, 600_000, 800_000)], 0, 12, "half"))
    assert np.argwhere(forecasts[..., 1]).tolist() == [[0, 2], [1, 1], [2, 0]]
    assert forecasts.any(2).sum(1).tolist() == [10, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]


def test_loss_worked_by_hand():
    logits = torch.tensor([[[1.0, 2, 5], [1, 1, 2], [9, 1, 1]]]).log()
    truth = torch.tensor([[[0, 1, 1], [1, 0, 0], [0, 0, 0]]], dtype=torch.bool)
    expected = (-(math.log(2 / 8) + math.log(5 / 8)) / math.sqrt(2) - math.log(1 / 4)) / 2
    assert multi_positive(logits, truth, shares=None).item() == pytest.approx(expected)


def test_a_class_with_no_positive_is_left_out_of_the_mean():
    truth = np.zeros((3, 10, 3), bool)
    truth[[0, 2], :, 0] = truth[1, :, 1] = True
    scores = np.broadcast_to(np.array([0.9, 0.5, 0.1])[:, None, None], (1, 3, 10, 3))
    metrics = ap_by_horizon([0], scores, truth)
    assert metrics["ap"]["others"] == [None] * 10
    assert metrics["mean_map"] == pytest.approx(100 * ((1 + 2 / 3) / 2 + 1 / 2) / 2)
    assert metrics["mean_map_std"] is None


def test_projecting_the_query_equals_projecting_every_token():
    attention = TokenAttention(12, 8)
    torch.nn.init.normal_(attention.null)
    context, tokens, valid = torch.randn(5, 12), torch.randn(5, 6, 8), torch.rand(5, 6) < 0.6
    valid[0] = False
    every = torch.cat([attention.null.expand(5, 1, 8), tokens], dim=1)
    projected = attention.query(context)[:, None], attention.key(every), attention.value(every)
    mask = torch.cat([torch.ones(5, 1, dtype=torch.bool), valid], dim=1)[:, None, None]
    heads = (part.unflatten(2, (4, -1)).transpose(1, 2) for part in projected)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, mask).flatten(1)
    torch.testing.assert_close(attention(context, tokens, valid)[0], expected)


@pytest.mark.parametrize("shown", [[0, 1], [0], [1]])
def test_the_grid_gru_equals_a_gru_over_each_position_s_valid_slots(shown):
    grid, reference = GridGRU(8), torch.nn.GRU(256, 256)
    reference.load_state_dict({f"{name}_l0": value for name, value in grid.cell.state_dict().items()})
    tokens, valid = torch.randn(1, 2, 3, 8), torch.zeros(1, 2, 3, dtype=torch.bool)
    valid[:, shown] = True
    expected = torch.nn.functional.layer_norm(reference(grid.projection(tokens[0, shown]))[1], [256])
    torch.testing.assert_close(grid(tokens, valid), expected)


@pytest.mark.parametrize("name", ["global", "audio", "global+audio", "pooled", "sva", "tsva"])
def test_masked_inputs_cannot_affect_the_output_and_every_valid_one_does(name):
    arrays = (settings := Settings(fusion=name)).arrays
    head = build_head(settings, SHAPES).eval()
    batch = {}
    for array in arrays:
        leading = (32, 2 if name == "tsva" else 1, 3) if array == "visual" else (32,)
        batch |= {array: torch.randn(*leading, *SHAPES[array]), f"{array}_valid": torch.rand(leading) < 0.4}
    clean = head(batch)
    for array in arrays:
        valid = batch[f"{array}_valid"]
        for filler in (torch.nan, torch.inf, 1e4):
            spoiled = batch[array].clone()
            spoiled[~valid] = filler
            assert torch.equal(head(batch | {array: spoiled}), clean)
        changed = (head(batch | {array: -batch[array]}) != clean).flatten(1).any(1)
        assert torch.equal(changed, valid.view(32, -1).any(1))


def test_the_optimizer_is_pytorch_s_adamw():
    ours, theirs = (torch.arange(6.0).view(2, 3).requires_grad_() for _ in range(2))
    optimizer, reference = AdamW([ours]), torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.05)
    optimizer.lr.fill_(0.1)
    for _ in range(5):
        optimizer.step(ours.T.sin().sum())
        reference.zero_grad()
        theirs.T.sin().sum().backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)

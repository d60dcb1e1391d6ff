"""On a GPU the seeds train at the same time. Plain steps, one seed after another, are the reference."""

import numpy as np
import pytest
import torch

import heads
from heads.training import loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def recorded(monkeypatch):
    """The stream of each graph that is recorded."""
    streams = []
    record = loop._as_graph

    def noting(step, like, stream=None):
        streams.append(stream)
        return record(step, like, stream)

    monkeypatch.setattr(loop, "_as_graph", noting)
    return streams


def require_same_numbers(found, expected, seed):
    """Another dropout mask or order of rows moves a forecast by a hundred times this tolerance."""
    np.testing.assert_allclose(found.predictions(seed)["p_wearer"], expected.predictions(seed)["p_wearer"], atol=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"fusion": "global+audio", "calibrate": True},  # dev is scored between the epochs
        {"fusion": "global", "batch_size": 100},  # no step is short
        {"fusion": "global", "batch_size": 2400, "epochs": 22},  # an epoch is one step
        {"fusion": "tsva"},
        {"fusion": "tracks", "gated": True, "loss": "bce", "asd_weight": 0.5},
        {"fusion": "timing"},
    ],
    ids=str,
)
def test_seeds_side_by_side_have_the_numbers_of_plain_steps(talks, options, recorded, monkeypatch):
    settings = heads.Settings(**{"epochs": 3} | options)
    before = torch.cuda.get_rng_state()
    together = heads.fit(talks, settings, "together")
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert len(recorded) == len(set(recorded)) == 3

    monkeypatch.setattr(loop, "MIN_GRAPH_STEPS", 10**9)
    plain = heads.fit(talks, settings, "plain")
    assert len(recorded) == 3
    for seed in settings.seeds:
        require_same_numbers(together, plain, seed)


def test_a_seed_has_the_same_numbers_without_the_others(talks):
    three = heads.fit(talks, heads.Settings(fusion="sva"), "three")
    one = heads.fit(talks, heads.Settings(fusion="sva", seeds=[1]), "one")
    require_same_numbers(three, one, seed=1)


def test_seeds_go_one_after_another_on_a_card_with_little_room(talks, recorded, monkeypatch):
    settings = heads.Settings(fusion="global+audio", batch_size=64, epochs=2)
    together = heads.fit(talks, settings, "together")
    recorded.clear()
    monkeypatch.setattr(loop, "free_on_gpu", lambda device: 10**6)
    in_turn = heads.fit(talks, settings, "in-turn")
    assert set(recorded) == {None}
    require_same_numbers(together, in_turn, seed=2)

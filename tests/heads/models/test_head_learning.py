"""Each head learns a signal that lies only in what it adds, and the simpler head does not."""

import numpy as np
import pytest
import torch

import heads
from egocache import plan
from tests.support.planted import noise, speech_in_bins, write_cache

WIDTH = 16
PATTERN = 2 * np.resize([1.0, -1.0], WIDTH)


def recording(place, seed, cutoffs):
    """Whether the wearer speaks in the next bin is a coin, tossed at each slot, that shows only in `place`."""
    random = np.random.default_rng(seed)
    rows = noise(random, cutoffs, WIDTH, (1, 2))
    coins = random.choice([-1, 1], plan.count_slots(cutoffs))
    by_cutoff = coins[[plan.count_slots(cutoff) - 1 for cutoff in range(1, cutoffs + 1)]]
    if place == "visual":
        rows["visual"][np.arange(len(coins)), 0, random.integers(0, 2, len(coins))] += coins[:, None] * PATTERN
    elif place == "change":
        # Either frame alone is a fair coin too. Only whether the picture flipped tells.
        rows["visual"] += coins.cumprod()[:, None, None, None] * PATTERN
    else:
        signal = by_cutoff[:, None] * PATTERN
        rows[place] += signal[:, None] if place == "global" else signal
    return rows, speech_in_bins([0, *(by_cutoff[:-1] > 0)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "able", "simpler"),
    [
        ("global", "global", "audio"),
        ("audio", "audio", "global"),
        ("audio", "global+audio", "global"),
        ("pooled", "pooled", "global+audio"),
        ("visual", "sva", "pooled"),
        ("change", "tsva", "sva"),
    ],
)
def test_planted_signal(tmp_path, narrow, place, able, simpler):
    sizes = {"train": 3000 if place == "change" else 1500, "test": 1000}
    parts = {split: (split, *recording(place, seed, size)) for seed, (split, size) in enumerate(sizes.items())}
    cache = write_cache(tmp_path / "cache", parts)
    settings = (heads.Settings(fusion=fusion, lr=3e-3, batch_size=64) for fusion in (able, simpler))
    learned, unable = (heads.fit(cache, each).metrics for each in settings)
    assert learned["ap"]["wearer"][0] > 95
    assert unable["ap"]["wearer"][0] < unable["share"]["wearer"][0] + 8
    # No row knows a coin that is tossed a second later.
    assert learned["ap"]["wearer"][6] < learned["share"]["wearer"][6] + 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_streaming_onto_a_gpu_that_is_too_small(tmp_path, monkeypatch, caplog):
    parts = {split: (split, *recording("change", size, size)) for split, size in (("train", 12_000), ("test", 1000))}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (4e6, 4e6))
    settings = heads.Settings(fusion="tsva", seeds=(0, 1), batch_size=64)
    run = heads.fit(write_cache(tmp_path / "cache", parts), settings)
    assert "they stream" in caplog.text
    assert run.metrics["ap"]["wearer"][0] > 95


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "options",
    [
        {"fusion": "person-audio", "gated": True, "loss": "bce", "asd_weight": 0.5},
        {"fusion": "privileged-shuffled"},
        *({"fusion": f"egospeak-{kind}", "history": 9, "lr": 1e-4} for kind in ("gru", "mamba", "transformer")),
    ],
    ids=lambda options: options["fusion"],
)
def test_the_other_families_learn_at_full_width_on_a_gpu(talks, options):
    metrics = heads.fit(talks, heads.Settings(**options, batch_size=32, epochs=2)).metrics
    assert metrics["ap"]["wearer"][2] > metrics["share"]["wearer"][2] + 25

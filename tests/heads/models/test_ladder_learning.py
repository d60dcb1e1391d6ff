"""Each rung, probe and baseline learns a planted signal that its control can't."""

from pathlib import Path

import numpy as np
import pytest

import heads
from egocache import Speech, plan
from heads.models import egospeak
from tests.support.planted import noise, write_cache

WIDTH = 16
P, Q = 3 * np.resize([1.0, -1.0], WIDTH), 3 * np.resize([1.0, 1.0, -1.0, -1.0], WIDTH)
GUESTS = 2
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_queries(narrow, monkeypatch):
    monkeypatch.setattr(egospeak, "COMPRESSION", ((2, 1), (2, 2)))


def ago(values, steps):
    return np.concatenate([np.zeros_like(values[:steps]), values[: len(values) - steps]])


def plant(signal, seed, cutoffs):
    """Two guests in view. `signal` changes the rows and says at which cutoffs the wearer is about to speak."""
    random = np.random.default_rng(seed)
    rows, slots = noise(random, cutoffs), plan.count_slots(cutoffs)
    rows["person"] = random.standard_normal((slots, GUESTS, WIDTH), np.float32)
    rows["person_valid"] = np.ones((slots, GUESTS), bool)
    rows["global"][:], rows["audio"][:] = 0, 0
    latest = np.array([plan.count_slots(cutoff) - 1 for cutoff in range(1, cutoffs + 1)])
    spoke = random.random((cutoffs, GUESTS)) < 0.5
    coming = signal(random, rows, latest, spoke)
    rows["pooled"] = (rows["person"] + ago(rows["person"], 1)).mean(1)[latest] / 2
    active = np.column_stack([spoke, ago(coming, 1)])
    return rows, tuple(Speech(int(who), 200_000 * int(b), 200_000 * int(b + 1)) for b, who in np.argwhere(active))


def a_second_ago(random, rows, latest, spoke):
    coins = random.choice([-1, 1], len(rows["person"]))
    rows["person"] += coins[:, None, None] * P
    return ago(coins, 2)[latest] > 0


def lost_in_the_mean(random, rows, latest, spoke):
    coins = random.random(len(rows["person"])) < 0.5
    rows["person"] += np.where(coins[:, None], P, Q)[:, None] * np.array([[1], [-1]])
    return coins[latest]


def who_did_what(random, rows, latest, spoke):
    """Exactly one guest gestures in every frame. The sign is that the same one did a second before."""
    who = random.integers(0, GUESTS, len(rows["person"]))
    rows["person"] += np.where(who[:, None] == np.arange(GUESTS), 1, -1)[..., None] * P
    return (who == ago(who, 2))[latest]


def whose_voice(random, rows, latest, spoke):
    """Ten voices take turns, and each says yes or no. The answer is the last word of the one in view."""
    voice, said = np.arange(len(latest)) % 10, random.choice([-1, 1], len(latest))
    rows["audio"][np.arange(len(latest)), voice], rows["audio"][:, 10:] = 4, said[:, None] * P[:6] / 3
    seen = random.integers(0, 10, len(rows["person"]))
    rows["person"][:] = np.eye(WIDTH)[seen][:, None]
    return said[np.arange(len(latest)) - (voice - seen[latest]) % 10] > 0


def anyone_in_view(random, rows, latest, spoke):
    rows["person_valid"] &= (random.random(len(rows["person"])) < 0.5)[:, None]
    return rows["person_valid"][latest, 0]


def anyone_spoke(random, rows, latest, spoke):
    return spoke.any(1)


def anyone_spoke_earlier(random, rows, latest, spoke):
    return ago(spoke.any(1), 6)


def two_spoke(random, rows, latest, spoke):
    spoke[:, 0] |= ~spoke[:, 1]
    return spoke.all(1)


def the_same_one_went_on(random, rows, latest, spoke):
    spoke[:, 0] = ~spoke[:, 1]
    return spoke[:, 0] == ago(spoke[:, 0], 1)


def heard(lag):
    def signal(random, rows, latest, spoke):
        coins = random.choice([-1, 1], len(latest))
        rows["audio"] += coins[:, None] * P
        return ago(coins, lag) > 0

    return signal


def in_global(random, rows, latest, spoke):
    coins = random.choice([-1, 1], len(latest))
    rows["global"] += coins[:, None, None] * P
    return coins > 0


def in_the_picture(random, rows, latest, spoke):
    coins = random.choice([-1, 1], len(rows["visual"]))
    rows["visual"] += coins[:, None, None, None] * P
    return coins[latest] > 0


def cache_with(signal, cutoffs):
    sizes = {"train": cutoffs, "test": 500}
    seeds = {"train": cutoffs, "test": 501 if cutoffs == 500 else 500}
    return write_cache(Path("cache"), {split: (split, *plant(signal, seeds[split], sizes[split])) for split in sizes})


def fit(cache, **options):
    settings = heads.Settings(**{"seeds": [0], "lr": 5e-3, "batch_size": 64} | options)
    return heads.fit(cache, settings, execution=heads.Execution(progress=False))


def skill(run):
    """The wearer's AP at 0.2 s, from 0 for chance to 1 for perfect."""
    ap, chance = run.metrics["ap"]["wearer"][0], run.metrics["share"]["wearer"][0]
    return (ap - chance) / (100 - chance)


def options(text):
    fusion, *rest = text.split()
    pairs = (each.split("=") for each in rest)
    return {"fusion": fusion} | {key: value if value.isalpha() else float(value) for key, value in pairs}


@pytest.mark.parametrize(
    ("signal", "able", "control", "cutoffs"),
    [
        (a_second_ago, "temporal history=1.5", "pooled", 1500),
        (lost_in_the_mean, "person-set history=0.5", "temporal history=0.5", 1500),
        (whose_voice, "person-audio history=2", "tracks history=2", 5000),
        (anyone_in_view, "privileged-visibility", "global+audio", 1000),
        (anyone_spoke_earlier, "privileged-delayed", "privileged-aggregate", 1000),
        (anyone_spoke, "privileged-aggregate", "privileged-visibility", 1000),
        (two_spoke, "privileged-shuffled", "privileged-aggregate", 1000),
        (the_same_one_went_on, "privileged-per-person", "privileged-shuffled", 2000),
        (heard(5), "global+audio audio_delay=1", "global+audio", 500),
        (heard(0), "global+audio loss=bce", "global-matched loss=bce", 500),
        (in_global, "global-matched", "prior", 500),
        (heard(3), "egospeak-gru history=0.8 modality=audio", "audio", 3000),
        (heard(3), "egospeak-mamba history=0.8", "egospeak-mamba history=0.6", 1500),
        (heard(3), "egospeak-transformer history=0.8 modality=audio", "audio", 2000),
        (heard(40), "egospeak-transformer history=8.2 modality=audio", "egospeak-gru history=8 modality=audio", 1500),
        (in_the_picture, "egospeak-gru history=1 modality=visual", "egospeak-gru history=1 modality=audio", 1000),
    ],
)
def test_planted_signal(signal, able, control, cutoffs):
    cache = cache_with(signal, cutoffs)
    assert skill(fit(cache, **options(able))) > 0.9
    assert skill(fit(cache, **options(control))) < (0.6 if signal is whose_voice else 0.2)


def test_the_track_encoder_needs_continuity_and_not_names():
    cache = cache_with(who_did_what, 2000)
    tracks = fit(cache, fusion="tracks", history=1.5)
    assert skill(tracks) > 0.9
    assert skill(fit(cache, fusion="person-set", history=1.5)) < 0.2
    assert heads.evaluate(tracks, cache, counterfactual="rename").predictions(0).equals(tracks.predictions(0))
    for kind in ("break", "shift", "remove"):
        assert skill(heads.evaluate(tracks, cache, counterfactual=kind)) < 0.2, kind
    for kind in ("dropout", "fragment", "switch"):
        none, some, much = (skill(heads.evaluate(tracks, cache, counterfactual=kind, amount=x)) for x in (0, 0.1, 0.5))
        assert skill(tracks) == none > some > much, kind


def test_the_adapter_opens_its_gate():
    cache = cache_with(heard(0), 500)
    assert skill(fit(cache, fusion="global+audio", gated=True)) > 0.9
    assert skill(fit(cache, fusion="global-matched", gated=True)) < 0.2

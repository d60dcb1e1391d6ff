"""`--detector-errors`: what it does to the labels, and where."""

import numpy as np
import pytest

import egocache
import heads
from egocache import EgocacheError
from heads.batches.corpus import open_corpus
from heads.batches.detector_errors import as_detected
from heads.batches.paths import CachePaths
from heads.batches.shares import future_vectors, talk_shares
from heads.runs.caveats import caveats

ON_CPU = heads.Execution(device="cpu", progress=False)


def turns(seed, bins):
    return np.random.default_rng(seed).integers(2, size=(bins // 20, 2)).repeat(20, axis=0).astype("f4")


@pytest.mark.parametrize("seed", range(10))
def test_the_errors_depend_on_nothing_later(seed):
    shares = turns(seed, 400)
    cut = 20 * seed + 7
    other_future = np.concatenate([shares[:cut], 1 - shares[cut:], shares])
    heard = as_detected(shares, seed)
    assert np.array_equal(heard[:cut], as_detected(other_future, seed)[:cut])
    assert np.array_equal(heard[:cut], as_detected(shares[:cut], seed))
    assert 0 <= heard.min() <= heard.max() <= 1


def test_speech_is_missed_invented_and_late_about_as_often_as_by_the_detector():
    shares = turns(0, 2000)
    heard = np.mean([as_detected(shares, seed) for seed in range(100)], axis=0)
    before = np.roll(shares, 1, axis=0)
    going_on = heard[(shares == 1) & (before == 1)].mean()
    silent = heard[(shares == 0) & (before == 0)].mean()
    assert 0.8 < going_on < 0.92
    assert 0.02 < silent < 0.07
    assert heard[shares > before].mean() < going_on - 0.1
    assert heard[shares < before].mean() > silent + 0.2


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    recordings = []
    for number, split in enumerate(("train", "dev", "test")):
        edges = np.cumsum(np.random.default_rng(number).uniform(0.5, 3, 30)).round(3).tolist()
        labels = [(("me", "you")[turn % 2], edges[2 * turn], edges[2 * turn + 1]) for turn in range(15)]
        recordings.append({"id": split, "length": 80 + number, "labels": labels, "wearer": "me", "split": split})
    path = tmp_path_factory.mktemp("errors") / "cache"
    egocache.extract(egocache.Inputs(recordings=recordings), egocache.Settings(labels_only=True), path)
    return path


def test_only_the_inputs_of_train_and_dev_get_errors(cache):
    plain = heads.Settings(fusion="timing", calibrate=True)
    erring = heads.Settings(fusion="timing", calibrate=True, detector_errors=True)
    corpus = open_corpus(CachePaths(cache), erring, erring.splits)
    for recording in [*corpus.training, *corpus.calibration, *corpus.scored]:
        truth = talk_shares(recording, plain)
        assert np.array_equal(talk_shares(recording, erring), truth) == (recording.id == "test")
        assert np.array_equal(future_vectors(recording)["future"].read(0, recording.cutoffs), truth)


def test_a_fit_on_dev_says_that_it_had_errors_and_an_evaluation_has_none(cache):
    settings = heads.Settings(fusion="timing", seeds=[0], epochs=8, lr=0.01, eval="dev", detector_errors=True)
    fitted = heads.fit(cache, settings, execution=ON_CPU)
    again = heads.evaluate(fitted, cache, execution=ON_CPU)
    assert again.metrics["map"][0] > fitted.metrics["map"][0]
    assert "SIMULATED ERRORS" in " ".join(caveats([fitted]))
    assert "SIMULATED ERRORS" not in " ".join(caveats([again]))


@pytest.mark.parametrize("fusion", ["audio", "persistence", "timing-per-person"])
def test_a_head_that_no_detector_can_serve_refuses_the_option(fusion):
    with pytest.raises(EgocacheError, match="--detector-errors has nothing to act on"):
        heads.Settings(fusion=fusion, detector_errors=True)

"""A measure is one row of a table."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import heads
from heads.runs.comparable import load_runs
from heads.scores import forecast
from heads.scores.bootstrap import Resamples, ratio
from heads.scores.measure import SECONDS, Cost, Kind, Measure, Place
from heads.scores.measures import MEASURES, compute
from tests.support.commands import fit, run


def brier_score(forecast):
    truth, resamples = forecast.truth, forecast.resamples
    rows = np.flatnonzero(truth.has_next_bin)
    errors = (forecast.q[rows] - truth.targets[rows, 0, 1]) ** 2
    by_cluster = np.bincount(resamples.cluster[rows], errors, resamples.clusters)
    return ratio(resamples.counts @ by_cluster, resamples.total(rows))


BRIER = Measure(
    name="brier",
    title="Brier score",
    unit="",
    range=(0, 1),
    digits=4,
    higher_is_better=False,
    kind=Kind.EVENTS,
    rests_on=lambda truth: np.flatnonzero(truth.has_next_bin),
    compute=brier_score,
    cost=Cost("a worse Brier score", 0.01),
)


@pytest.fixture
def add_row():
    rows = list(MEASURES)
    yield MEASURES.append
    MEASURES[:] = rows


def brier_by_hand(fitted):
    by_seed = []
    for seed in fitted.settings.seeds:
        pairs = fitted.predictions(seed)
        horizons = pairs["horizon"].to_numpy()
        errors = pairs["p_wearer"].to_numpy().astype(float) - pairs["y_wearer"].to_numpy()
        by_seed.append(np.mean(errors[horizons == horizons.min()] ** 2))
    return np.mean(by_seed)


@pytest.mark.parametrize("kind", [Kind.EVENTS, Kind.DENSE])
def test_one_new_row_appears_in_eval_compare_and_the_report(talks, deaf_and_keen, add_row, standard_fonts, kind):
    old = deaf_and_keen[1]
    add_row(replace(BRIER, kind=kind))
    new = fit(talks, "new", "prior", calibrate=True)
    stored = ["brier" in (fitted.path / "metrics.json").read_text() for fitted in (old, new)]
    assert stored == [False, True]
    expected = [brier_by_hand(old), brier_by_hand(new)]

    for fitted, value in zip((old, new), expected, strict=True):
        assert re.search(rf"Brier score\n.* {value:.4f}", run("heads", "eval", fitted.path).out)
        metrics = json.loads(run("heads", "eval", fitted.path, "--json").out)["metrics"]
        assert metrics[kind.value]["mean"]["brier"] == pytest.approx(value)

    both = old.path, new.path, "--resamples", 100
    assert re.search(r"Brier score +{:.4f} +{:.4f}".format(*expected), run("heads", "compare", *both).out)
    compared = json.loads(run("heads", "compare", *both, "--json").out)
    found = compared["measures"]["brier"]
    assert [found["a"], found["b"]] == pytest.approx(expected)
    assert found["low"] < found["difference"] < found["high"]

    assert run("heads", "report", *both).status == 0
    assert "Brier score" in Path("report.html").read_text()
    rows = list(csv.DictReader(Path("report-files/further.csv").read_text("utf-8-sig").splitlines()))
    assert [float(row["Brier score"]) for row in rows[:2]] == pytest.approx(expected)
    assert "Brier score" in Path("report-files/differences.csv").read_text("utf-8-sig")


def test_a_new_cost_is_named_in_the_verdict_of_a_stored_run(deaf_and_keen, add_row):
    def loses_to_every_control(forecast):
        return 0.9 * (forecast.scores.ndim > 1) + 0.01 * brier_score(forecast)

    add_row(replace(BRIER, compute=loses_to_every_control))
    assert BRIER.cost.words in heads.run_info(deaf_and_keen[1].path)["verdict"]


def test_a_heading_takes_its_unit_from_the_row():
    delay = replace(BRIER, name="recall_auc", title="Delay", unit=SECONDS)
    assert delay.heading(Place.FURTHER) == delay.heading(Place.COMPARISON) == "Delay (s)"


def test_no_two_measures_share_a_name():
    assert len({measure.name for measure in MEASURES}) == len(MEASURES)


def test_measures_share_their_slow_work(deaf_and_keen, monkeypatch):
    calls = []

    def count_calls_of(name):
        work = getattr(forecast, name)

        def counting(*arguments):
            calls.append(name)
            return work(*arguments)

        monkeypatch.setattr(forecast, name, counting)

    slow = ["choose_thresholds", "dense_ap", "held_out_thresholds", "pause_scores"]
    for name in slow:
        count_calls_of(name)
    (loaded,) = load_runs(deaf_and_keen[:1])
    resamples = Resamples.draw(loaded.truth.conversation, 3, 0)
    compute(MEASURES, forecast.Forecast(loaded.truth, loaded.probabilities[0], resamples))
    assert sorted(calls) == slow

"""Each quick way of scoring many resamples at once equals a plain one."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import heads
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.runs.comparable import load_runs
from heads.scores import average_precision as ap
from heads.scores import entries, thresholds
from heads.scores.bootstrap import Resamples
from tests.benchmarks import scoring as bench_scoring
from tests.support.planted import conversation


@pytest.mark.parametrize("clusters", [1, 2, 16, ap.FEW_CLUSTERS + 1])
@pytest.mark.parametrize("digits", [0, 2, 6])
def test_ap_in_many_small_parts_equals_scikit_learn_s(monkeypatch, clusters, digits):
    sizes = {"CELLS_AT_ONCE": 500, "CELLS_IN_CACHE": 20, "SMALL_PRODUCT": 100, "TILE_WIDTH": 3, "RESAMPLES_AT_ONCE": 5}
    for name, size in sizes.items():
        monkeypatch.setattr(ap, name, size)
    random = np.random.default_rng([clusters, digits])
    cluster = np.arange(700) * clusters // 700
    positive = random.random(700) < 0.4 * (cluster != 1)  # one cluster has no positive
    scores, resamples = (random.random(700) + 0.3 * positive).round(digits), Resamples.draw(cluster, 11, 0)
    expected = [
        100 * average_precision_score(positive, scores, sample_weight=weights) if weights[positive].any() else np.nan
        for weights in resamples.counts[:, cluster]
    ]
    assert ap.average_precision(scores, positive, np.arange(700), resamples) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("seed", range(12))
def test_entries_at_many_thresholds_equal_a_walk_through_the_rows(monkeypatch, seed):
    monkeypatch.setattr(entries, "CELLS_AT_ONCE", [1, 200, 10**6][seed % 3])
    random = np.random.default_rng(seed)
    q, rows = random.random(600).round(2), np.flatnonzero(random.random(600) < random.random())
    levels, cluster = np.unique(random.uniform(seed / 10, 1.2, 20).round(2)), np.arange(600) // 37 % 5
    expected = np.zeros((len(levels), 5))
    for counts, level in zip(expected, levels, strict=True):
        last = -5
        for row in rows:
            if q[row] >= level and row - last >= 5:
                counts[cluster[row]], last = counts[cluster[row]] + 1, row
    assert np.array_equal(entries.count_entries(rows, q, levels, Resamples.draw(cluster, 1, 0)), expected)


@pytest.mark.parametrize("count", [1, 2, 9, 10, 99])
@pytest.mark.parametrize("percent", [0, 5, 30])
def test_each_resample_s_threshold_is_that_of_its_values_written_out(count, percent):
    random = np.random.default_rng(count)
    values, resamples = random.random(count).round(2), Resamples.draw(np.arange(100) % 4, 30, 0)
    written = [np.sort(values.repeat(counts[np.arange(count) % 4].astype(int))) for counts in resamples.counts]
    expected = [own[len(own) * percent // 100] if own.size else np.nan for own in written]
    np.testing.assert_array_equal(thresholds._with_few_below(values, np.arange(count), percent, resamples), expected)


@pytest.mark.parametrize("seed", range(3))
def test_hits_at_each_resample_s_own_threshold_equal_those_found_one_by_one(seed):
    random = np.random.default_rng(seed)
    truth = Truth([Timeline(name, name, 900, 3, conversation(random, 900)) for name in "abc"], "half")
    q, resamples = random.random(2700).round(1), Resamples.draw(truth.recording, 8, seed)
    given = np.array([*random.uniform(0.2, 0.8, 8).round(1), np.nan])
    for kind, windows, operate, fires in (
        ("onset", truth.onsets, thresholds.at_entry_threshold, np.greater_equal),
        ("yield", truth.yields, thresholds.at_yield_threshold, np.less),
    ):
        found = operate(truth, q, given, resamples)._asdict()
        assert np.isnan([values[-1] for values in found.values()]).all()
        for number, threshold in enumerate(given[:-1]):
            weights, fired = resamples.counts[number, truth.recording[windows.last]], fires(q[windows.rows], threshold)
            hit = fired.any(1)
            latency = np.average(windows.lags[hit, fired[hit].argmax(1)], weights=weights[hit])
            assert found[f"{kind}_recall"][number] == pytest.approx(100 * np.average(hit, weights=weights))
            assert found[f"{kind}_latency"][number] == pytest.approx(latency)


def test_runs_on_the_same_labels_share_one_truth(deaf_and_keen):
    deaf, keen = load_runs(deaf_and_keen)
    assert deaf.truth is keen.truth is deaf.only([each.id for each in deaf.truth.timelines]).truth
    assert not np.array_equal(deaf.probabilities, keen.probabilities)


def test_the_benchmark_s_stand_in_runs_can_be_compared(data):
    archive = data / "ami/diarization-setup.tar.gz"
    truths = [bench_scoring.first_meetings(archive, split, 2, 900) for split in ("dev", "test")]
    for skill in (1, 3):
        bench_scoring.write_stand_in(Path(f"run-{skill}"), *truths, [0], skill)
    compared = heads.compare("run-1", "run-3", resamples=100)
    assert compared.clusters == 2 and compared.measures["mean_map"].difference > 5

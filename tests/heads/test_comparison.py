import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import heads
from egocache import EgocacheError
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.scores.average_precision import average_precision
from heads.scores.bootstrap import Resamples
from heads.scores.forecast import Forecast
from heads.scores.measures import MEASURES, compute
from tests.support.commands import fit, run
from tests.support.planted import conversation, talking, write_cache


def conversations(random, count, cutoffs):
    return Truth([Timeline(str(n), f"{n:04}", cutoffs, 3, conversation(random, cutoffs)) for n in range(count)], "half")


@pytest.mark.parametrize("seed", range(5))
def test_ap_in_each_resample_equals_scikit_learn_s_with_weights(seed):
    random = np.random.default_rng(seed)
    scores, positive, cluster = random.random(300).round(1 + seed), random.random(300) < 0.3, random.integers(0, 6, 300)
    resamples, rows = Resamples.draw(cluster, 20, seed), np.arange(20, 280)
    expected = [
        100 * average_precision_score(positive[rows], scores[rows], sample_weight=counts[cluster[rows]])
        for counts in resamples.counts
    ]
    assert average_precision(scores, positive, rows, resamples) == pytest.approx(expected)


def test_a_resample_equals_judging_its_recordings_written_out():
    random = np.random.default_rng(0)
    truth = conversations(random, 10, 300)
    probabilities = random.random(truth.targets.shape) + 0.3 * truth.targets

    def measures(truth, probabilities, resamples):
        thresholds = {"entry_70": 0.9, "entry_80": 0.8, "entry_90": 0.7, "yield": 0.4}
        found = compute(MEASURES, Forecast(truth, probabilities, resamples, thresholds))
        return {name: values.ravel() for name, values in found.items()}

    resamples = Resamples.draw(truth.conversation, 4, 0)
    together = measures(truth, probabilities, resamples)
    for number, counts in enumerate(resamples.counts):
        part, rows = truth.part(np.repeat(range(10), counts.astype(int)))
        alone = {
            name: each[0] for name, each in measures(part, probabilities[rows], Resamples.plain(len(rows))).items()
        }
        assert {name: each[number] for name, each in together.items()} == pytest.approx(alone, nan_ok=True)


def test_a_keener_head_interrupts_less(deaf_and_keen):
    deaf, keen = deaf_and_keen
    found = heads.compare(deaf, keen, resamples=200).measures
    assert found["mean_map"].difference == pytest.approx(keen.metrics["mean_map"] - deaf.metrics["mean_map"])
    assert found["false_entries_80"].b == pytest.approx(keen.metrics["events"]["mean"]["false_entries_80"])
    assert found["false_entries_80"].difference < -20
    back = heads.compare(keen, deaf, resamples=200).measures["mean_map"]
    assert (back.low, back.high) == pytest.approx((-found["mean_map"].high, -found["mean_map"].low))


def test_three_seeds_are_the_default_and_one_gets_no_verdict(talks, deaf_and_keen, narrow):
    command = "heads", "fit", "--features", talks, "--fusion", "audio", "--epochs", 1
    assert "Verdict: Against the prior" in run(*command, "--out", "three").out
    assert heads.open_run("three").settings.seeds == heads.Settings(fusion="audio").seeds == (0, 1, 2)
    assert "Verdict: None, because a trained run has only one seed" in run(*command, "--seeds", 7, "--out", "one").out
    assert set(heads.open_run("one").metrics["pauses"]["interval"].values()) == {None}
    printed = json.loads(run("heads", "compare", "three", "one", "--json").out)
    assert printed["verdict"] == "no verdict, because a trained run has only one seed"
    assert printed["measures"]["mean_map"]["difference"] is not None
    assert {found["low"] for found in printed["measures"].values()} == {None}
    rule = fit(talks, "rule", "persistence", seeds=[0])
    assert heads.compare(rule, "three").measures["mean_map"].low is not None


def test_a_run_equals_itself_in_every_resample(deaf_and_keen):
    found = heads.compare(deaf_and_keen[1], deaf_and_keen[1], resamples=100).measures
    assert found["pause_auc_after_wearer"].a is None  # in these talks, someone else always answers the wearer
    defined = (each for name, each in found.items() if name != "pause_auc_after_wearer")
    assert {(each.difference, each.low, each.high) for each in defined} == {(0, 0, 0)}


def test_the_command_prints_an_answer_or_json(deaf_and_keen):
    paths = [each.path for each in deaf_and_keen]
    assert "Does B interrupt less?" in run("heads", "compare", *paths).out
    printed = json.loads(run("heads", "compare", *paths, "--json", "--resamples", 200).out)
    assert (printed["resamples"], printed["counts"]) == (200, deaf_and_keen[0].metrics["events"]["counts"])
    assert "not accuracy" in printed["caveats"][0]
    assert "give 100 to 100,000" in run("heads", "compare", *paths, "--resamples", 10**9).err


def small_run(name, change=lambda recordings: None, **options):
    recordings = {name: (name.rstrip("12"), *talking([*name.encode()], 200)) for name in ("train", "test1", "test12")}
    change(recordings)
    return fit(write_cache(Path(f"{name}-cache"), recordings), name, "audio", epochs=1, **options)


def test_only_the_recordings_that_both_have_are_compared():
    a, b = small_run("a"), small_run("b", lambda recordings: recordings.pop("test12"))
    comparison = heads.compare(a, b)
    assert comparison.measures["mean_map"] == heads.Difference(
        *[pytest.approx(b.metrics["mean_map"])] * 2, 0, None, None
    )
    assert "only the 1 that both have" in " ".join(comparison.warnings)
    with pytest.raises(EgocacheError, match="scored different recordings"):
        heads.write_report([a, b])


def test_runs_on_other_labels_or_data_are_refused(deaf_and_keen):
    def relabel(recordings):
        split, rows, (first, *rest) = recordings["test1"]
        recordings["test1"] = split, rows, (replace(first, end_us=first.end_us + 1), *rest)

    def move(recordings):
        recordings["test1"] = "train", *recordings["test1"][1:]

    def lengthen(recordings):
        recordings["test1"] = "test", *talking(5, 201)

    base = small_run("base")
    for other, cause in (
        (small_run("a", relabel), "test1 has other speech labels"),
        (small_run("b", move), "test1 has another split"),
        (small_run("c", lengthen), "test1 has other speech labels"),
        (small_run("d", label_rule="any"), "their label rules are half and any"),
        (deaf_and_keen[0], "test1 has other speech labels"),
    ):
        result = run("heads", "compare", base.path, other.path)
        assert result.status == 1
        assert cause in result.err


@pytest.mark.parametrize("name", ["run.json", "metrics.json", "timelines.parquet", "seed-1/predictions.parquet"])
@pytest.mark.parametrize("command", ["compare", "report"])
def test_a_damaged_run_is_named(deaf_and_keen, command, name):
    path = shutil.copytree(deaf_and_keen[1].path, Path("copy")) / name
    path.write_bytes(path.read_bytes()[:-20])
    error = run("heads", command, deaf_and_keen[0].path, "copy").err
    assert error.startswith(f"error: {path}: ") and error.count("damaged") == 1

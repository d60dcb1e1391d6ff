"""No trick may pass for a finding: each measure either sees through it, or shows what it costs."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import heads
from heads.labels.controls import CONTROLS, control_scores
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.reporting.verdicts import verdict
from heads.runs.comparable import load_runs
from heads.scores.average_precision import raw_boundary_measures
from heads.scores.bootstrap import Resamples
from heads.scores.held_out_thresholds import held_out_thresholds
from heads.scores.intervals import Bootstrap, Difference
from heads.scores.metrics import estimate_run, thresholds_on
from tests.support.ami_labels import ami_timelines
from tests.support.commands import fit, run
from tests.support.planted import conversation, talking, write_cache
from tests.support.scoring import at_thresholds, boundary_measures

FROZEN = {"0": {"entry_70": 0.6, "entry_80": 0.6, "entry_90": 0.6, "yield": 0.4}}


def plain(measure, truth, q, *arguments):
    return {name: values[0] for name, values in measure(truth, q, *arguments, Resamples.plain(len(q))).items()}


def heard(truth, milliseconds):
    """The share of the last so many milliseconds in which the wearer spoke."""
    shares = []
    for timeline in truth.timelines:
        speaking = np.zeros(200 * timeline.cutoffs, bool)
        for said in timeline.speech:
            speaking[said.start_us // 1000 : -(-said.end_us // 1000)] |= said.person == timeline.wearer
        shares.append(speaking.reshape(-1, 200)[:, -milliseconds:].mean(1))
    return np.concatenate(shares)


@pytest.fixture(scope="module")
def meetings(data):
    return ami_timelines(data / "ami/diarization-setup.tar.gz", "dev")[::6]


@pytest.mark.parametrize("milliseconds", [1, 50, 200])
def test_hearing_the_wearer_gives_onset_and_offset_ap_at_chance(meetings, milliseconds):
    by_rule = []
    for rule in ("half", "any"):
        truth = Truth(meetings, rule)
        noticing = heard(truth, milliseconds)
        assert plain(boundary_measures, truth, noticing) == plain(boundary_measures, truth, 0 * noticing)
        by_rule.append(plain(boundary_measures, truth, control_scores("recency", truth)))
    assert by_rule[0] == by_rule[1]


def test_the_raw_columns_do_reward_hearing(meetings):
    truth = Truth(meetings, "half")
    found = plain(raw_boundary_measures, truth, heard(truth, 50))
    assert found["raw_onset_ap"] > 20 and found["raw_offset_ap"] > 30


def test_being_slow_to_notice_a_start_earns_no_yield(meetings):
    truth = Truth(meetings, "half")
    q = np.ones(len(truth.has_next_bin))
    for first, timeline, events in zip(truth.first_rows, truth.timelines, truth.events, strict=False):
        for segment in events.segments[timeline.wearer]:
            q[first + np.array(segment._replace(stop=min(segment.stop, segment.start + 400)).rows, int)] = 0
    found = plain(at_thresholds, truth, q, FROZEN["0"] | {"yield": 0.5})
    assert (found["false_yields"], found["yield_recall"]) == (0, 0)


@pytest.fixture(scope="module")
def truth():
    random = np.random.default_rng(0)
    return Truth([Timeline(name, name, 3000, 3, conversation(random, 3000)) for name in "abcde"], "half")


def honest(truth):
    soon = truth.targets[:, :2, 1].any(1)
    return 0.65 * np.random.default_rng(0).random(len(soon)) + 0.35 * soon


def outside_exchanges(truth):
    q = np.ones(len(truth.has_next_bin))
    q[truth.exchange_rows] = 0
    return q


@pytest.mark.parametrize(
    ("trick", "gain", "cost"),
    [
        (lambda truth: 0 * honest(truth), "yield_recall", "more false yields"),
        (lambda truth: 0 * honest(truth), "false_entries_80", "lower onset recall"),
        (lambda truth: 1 + 0 * honest(truth), "onset_recall_80", "more false entries"),
        (lambda truth: 1 + 0 * honest(truth), "false_yields", "lower yield recall"),
        (outside_exchanges, "false_entries_80", "more entries in any silence"),
    ],
    ids=["always yields", "never enters", "always enters", "never yields", "enters unless two others talk"],
)
def test_the_verdict_names_the_cost_of_a_trick(truth, trick, gain, cost):
    bootstrap = Bootstrap(truth, 100, 0)
    forecasts = (np.broadcast_to(q[:, None, None], truth.targets.shape) for q in (honest(truth), trick(truth)))
    found = bootstrap.differences(*(estimate_run(bootstrap, [0], each[None], FROZEN, False) for each in forecasts))
    assert found[gain].direction == (-1 if gain.startswith("false") else 1)
    assert cost in verdict(found, truth.counts(), None)


def test_a_wide_interval_doesn_t_hide_a_cost_beside_a_gain(truth):
    bootstrap = Bootstrap(truth, 100, 0)
    forecast = np.broadcast_to(honest(truth)[:, None, None], truth.targets.shape)
    found = bootstrap.differences(*[estimate_run(bootstrap, [0], forecast[None], FROZEN, False)] * 2)
    found["onset_recall_80"] = Difference(80, 70, -10, -25, 5)
    assert verdict(found, truth.counts(), None) == "no clear difference in false entries"
    found["false_entries_80"] = Difference(9, 5, -4, -6, -2)
    assert verdict(found, truth.counts(), None) == "fewer false entries, with perhaps lower onset recall"


@pytest.mark.parametrize("folds", [100, 3])
def test_a_conversation_s_thresholds_are_those_that_the_others_choose(truth, monkeypatch, folds):
    monkeypatch.setattr("heads.scores.held_out_thresholds.MAX_FOLDS", folds)
    q = honest(truth) + truth.conversation / 50
    chosen = held_out_thresholds(truth, q, None)
    for number in range(5):
        others, rows = truth.part(other for other in range(5) if other % folds != number % folds)
        assert {key: values[number] for key, values in chosen.items()} == thresholds_on(others, q[rows])


@pytest.fixture(scope="module")
def six_talks(tmp_path_factory):
    splits = ("train", "dev", "dev", "dev", "test", "test", "test")
    recordings = {f"talk{number}": (split, *talking(number, 900)) for number, split in enumerate(splits)}
    return write_cache(tmp_path_factory.mktemp("talks") / "cache", recordings)


@pytest.mark.parametrize("options", [{}, {"eval": "dev", "calibrate": True}, {"folds": 2}], ids=str)
def test_no_stored_or_compared_figure_uses_a_threshold_of_its_own_recordings(six_talks, narrow, options):
    fitted = fit(six_talks, "run", "audio", seeds=[0], epochs=2, lr=2e-3, **options)
    (loaded,) = load_runs([fitted])
    events, compared = fitted.metrics["events"], heads.compare(fitted, fitted, resamples=100).measures
    scores = {"head": loaded.scores[0], **{name: control_scores(name, loaded.truth) for name in CONTROLS}}
    count, totals = len(loaded.truth.timelines), dict.fromkeys(scores, 0)
    for number, timeline in enumerate(loaded.truth.timelines):
        alone, rows = loaded.truth.part([number])
        others, other_rows = loaded.truth.part(other for other in range(count) if other != number)
        for name, q in scores.items():
            expected = plain(at_thresholds, alone, q[rows], thresholds_on(others, q[other_rows]))
            totals[name] += expected["false_entry_count_80"]
            if name == "head":
                stored = fitted.metrics["conversations"][timeline.group]["mean"]
                assert np.array([stored[key] for key in expected], float) == pytest.approx(
                    np.array(list(expected.values())), nan_ok=True
                )
    assert events["mean"]["false_entry_count_80"] == compared["false_entry_count_80"].a == totals["head"]
    assert events["controls"]["random"]["false_entry_count_80"] == totals["random"]
    assert "on the other scored conversations" in " ".join(run("heads", "eval", "run").out.split())


def test_scoring_the_recordings_of_the_calibration_sets_its_thresholds_aside(six_talks, narrow):
    fitted = fit(six_talks, "run", "audio", seeds=[0], epochs=1, calibrate=True)
    scored = [fitted, *(heads.evaluate(fitted, six_talks, split, split=split) for split in ("test", "dev", "all"))]
    sources = [each.metrics["events"]["thresholds_from"] for each in scored]
    assert sources == ["dev", "dev", "other conversations", "other conversations"]


def test_a_lone_conversation_gets_no_threshold(truth):
    alone = Truth([replace(timeline, group="one") for timeline in truth.timelines], "half")
    assert np.isnan(list(held_out_thresholds(alone, honest(alone), None).values())).all()


def test_two_groups_of_one_file_are_one_conversation():
    recordings = {name: ("test", *talking(len(name), 300)) for name in ("a", "bb", "ccc")}
    cache = write_cache(Path("cache"), recordings, copies={"bb": "a"})
    fitted = fit(
        write_cache(Path("first"), {name: (name, *talking(9, 9)) for name in ("train", "test")}), None, "prior"
    )
    scored = heads.evaluate(fitted, cache)
    assert list(scored.metrics["conversations"]) == ["a", "ccc"]
    assert heads.compare(scored, scored).clusters == 2


def test_a_run_that_is_not_held_out_gets_no_verdict(six_talks):
    scored = heads.evaluate(fit(six_talks, fusion="prior"), six_talks, split="all")
    assert "None, because a run was scored on recordings that are not held out" in heads.run_info(scored)["verdict"]
    assert heads.compare(scored, scored).measures["mean_map"].low is None


def test_outside_predictions_need_seeds_or_to_be_fixed(six_talks):
    pairs = heads.pairs(six_talks)
    for seed in range(3):
        scores = np.random.default_rng(seed).random(len(pairs))
        pq.write_table(pairs.drop(["p_wearer"]).append_column("p_wearer", [scores]), f"{seed}.parquet")

    def score(name, *arguments):
        return run("heads", "score", *arguments, "--features", six_talks, "--out", name)

    assert "one seed, and was scored without --fixed" in score("one", "0.parquet").out
    assert score("fixed", "0.parquet", "--fixed").status == score("two", "1.parquet", "2.parquet").status == 0
    assert heads.compare("one", "two").measures["onset_ap"].low is None
    found = heads.compare("fixed", "two").measures["onset_ap"]
    assert found.low < 0 < found.high
    assert heads.open_run("two").predictions(1)["p_wearer"][-1].as_py() == pytest.approx(scores[-1])
    assert "0.parquet: has the same scores as an earlier table" in score("twice", "0.parquet", "0.parquet").err


def test_a_head_that_always_yields_shows_its_cost_wherever_it_shows_its_gain(six_talks, standard_fonts):
    pairs = heads.pairs(six_talks).to_pydict()
    noise = np.random.default_rng(0).uniform(0.1, 1, len(pairs["time"]))
    on_dev = np.isin(pairs["recording"], ["talk1", "talk2", "talk3"])
    for name, scores in (("noise", noise), ("yields", noise * on_dev)):
        heads.score(pairs | {"p_wearer": scores}, six_talks, name, fixed=True)
    printed = run("heads", "compare", "noise", "yields").out
    assert re.search(r"Yield recall +[\d.]+ +100.00.*\nFalse yields +[\d.]+ +100.00", printed)
    heads.write_report(["noise", "yields"], resamples=100)
    assert re.search(r"\| yields .* 100.0 \| 100.0 \|", Path("report-files/main.md").read_text())
    assert all("more false yields" in text for text in (printed, Path("report-files/findings.md").read_text()))

"""The pause measure: its rules, its arithmetic, and where it is shown."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import heads
from egocache import EgocacheError, Speech
from heads.labels.targets import activity
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.reporting.terminal import describe_briefly, describe_run, describe_runs
from heads.runs.metrics_file import check_metrics
from heads.scores.bootstrap import Resamples
from heads.scores.forecast import Forecast
from heads.scores.measure import Kind, Place
from heads.scores.measures import compute, headings, of_kind
from heads.scores.metrics import score_run
from heads.scores.next_speaker import auc, pause_scores
from tests.support.ami_labels import ami_timelines
from tests.support.commands import run
from tests.support.paths import RELEASED
from tests.support.planted import noise, write_cache

PAUSE_MEASURES = headings(Place.PAUSES)
AFTER_OTHERS, AFTER_WEARER = PAUSE_MEASURES


def truth_from(*turns, cutoffs=100):
    """Each turn is (person, start, stop) in ms, and the wearer is 0."""
    return Truth([Timeline("r", "r", cutoffs, 0, [Speech(who, 1000 * a, 1000 * b) for who, a, b in turns])], "half")


def judged(truth):
    return [(200 * (row + 1), after_wearer, wearer_next) for row, after_wearer, wearer_next in truth.pauses.tolist()]


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([(1, 500, 2000), (0, 2201, 20_000)], (2200, False, True)),
        ([(1, 500, 2000), (0, 2200, 20_000)], "pause_short"),
        ([(1, 500, 2001), (0, 2400, 20_000)], "pause_short"),
        ([(1, 500, 2001), (2, 2401, 20_000)], (2400, False, False)),
        ([(0, 500, 2000), (-1, 9000, 20_000), (0, 9001, 9100)], (2200, True, False)),
        ([(0, 500, 2000), (1, 0, 1000), (0, 3000, 20_000)], (2200, True, True)),
        ([(0, 500, 2000), (1, 0, 1001), (0, 3000, 20_000)], "pause_overlap"),
        ([(1, 500, 2000), (2, 0, 2000), (0, 3000, 20_000)], (2200, False, True)),
        ([(1, 500, 2000), (0, 3000, 20_000), (1, 3000, 4000)], "pause_tie"),
        ([(1, 500, 2000)], "pause_end"),
        ([(1, 500, 17_800), (0, 19_000, 20_000)], (18_000, False, True)),
        ([(1, 500, 17_801), (0, 19_000, 20_000)], "pause_end"),
    ],
)
def test_what_makes_a_judged_pause(turns, expected):
    truth = truth_from(*turns)
    left_out = [rule for rule, count in truth.excluded().items() if rule.startswith("pause") for _ in range(count)]
    assert judged(truth) + left_out == [expected]


def test_scores_and_auc_worked_by_hand():
    truth = truth_from(*((who, 2000 * n, 2000 * n + 1500) for n, who in enumerate([1, 0, 0, 1, 1, 1, 0])))
    assert [each[1:] for each in judged(truth)] == [(0, 1), (1, 1), (1, 0), (0, 0), (0, 0), (0, 1)]
    forecasts = np.tile([1.0, 0, 0], (100, 10, 1))
    forecasts[truth.pauses["row"][0], :3] = [0.5, 0.1, 0.4], [0, 1, 0], [0, 0, 1]  # 0.1 + 0.5 of 0.5 + 0.5
    assert pause_scores(truth, forecasts) == pytest.approx([0.6, *[0.5] * 5])
    # After others, the wearer's 0.9 beats both rivals, and their 0.4 beats none and ties with one: 2.5 of 4 pairs.
    q = np.zeros(100)
    q[truth.pauses["row"]] = [0.9, 0.2, 0.3, 0.4, 0.6, 0.4]
    found = compute(of_kind(Kind.PAUSES), Forecast(truth, q, Resamples.plain(100)))
    assert (found[AFTER_OTHERS][0], found[AFTER_WEARER][0]) == (62.5, 0)
    one_score = np.full(forecasts.shape, np.nan)
    one_score[:, 0, 1] = q
    means = score_run(truth, [0], one_score[None], None, False)["pauses"]["mean"]
    assert (means[AFTER_OTHERS], means[AFTER_WEARER]) == (62.5, 0)
    one_score[:, 0, 2] = 0.1
    assert pause_scores(truth, one_score) == pytest.approx([0.9, 2 / 3, 0.75, 0.8, 6 / 7, 0.8])


@pytest.mark.parametrize("seed", range(4))
def test_auc_in_each_resample_equals_scikit_learn_s_with_weights(seed):
    random = np.random.default_rng(seed)
    scores, positive, rows = random.random(200).round(seed), random.random(200) < 0.3, random.permutation(300)[:200]
    resamples = Resamples.draw(random.integers(0, 6, 300), 15, seed)
    expected = [roc_auc_score(positive, scores, sample_weight=own[resamples.cluster[rows]]) for own in resamples.counts]
    assert auc(scores, positive, rows, resamples) / 100 == pytest.approx(expected)


def dyad(seed, cutoffs):
    """Two people. A coin decides who speaks next, so the past says nothing about it."""
    random, now, turns = np.random.default_rng(seed), 0, []
    while now < 200 * cutoffs:
        turns.append((int(random.integers(2)), now, stop := now + int(random.integers(300, 2500))))
        now = stop + int(random.integers(-200, 1500))
    return turns


def test_nothing_after_the_cutoff_decides_that_a_pause_is_judged():
    turns = dyad(0, 600)
    pauses = judged(truth_from(*turns, cutoffs=600))
    assert len(pauses) > 20
    for time, after_wearer, _ in pauses:
        assert not any(start <= time and stop > time - 200 for _, start, stop in turns)
        for who, wait in ((0, 1), (1, 1), (0, 1500)):
            changed = truth_from(*(t for t in turns if t[1] < time), (who, time + wait, time + wait + 9), cutoffs=600)
            assert (time, after_wearer, who == 0) in judged(changed)


def test_in_real_meetings_an_oracle_wins_and_the_controls_do_not(data):
    truth = Truth(ami_timelines(data / "ami/diarization-setup.tar.gz", "dev")[::5], "half")
    last_bin = np.concatenate([activity(t.speech, t.wearer, t.cutoffs, "half") for t in truth.timelines])
    forecasts = truth.targets, last_bin[:, None].repeat(10, 1)
    oracle, held = (score_run(truth, [0], own[None].astype("f4"), None, False)["pauses"] for own in forecasts)
    assert held["mean"] == dict.fromkeys(PAUSE_MEASURES, 50)
    for measure in PAUSE_MEASURES:
        assert oracle["mean"][measure] > 95
        assert all(own["interval"][measure][1] < oracle["interval"][measure][0] for own in oracle["controls"].values())
        low, high = oracle["controls"]["random"]["interval"][measure]
        assert low < 50 < high
    # Among four people, one who spoke lately is likelier to answer. That says nothing after their own speech.
    recency = oracle["controls"]["recency"]["interval"]
    assert recency[AFTER_OTHERS][0] > 60 > recency[AFTER_WEARER][1]


@pytest.fixture(scope="module")
def dyad_runs(tmp_path_factory):
    """Predictions for ten conversations of two: a constant, noise with a hint, and the hint for 0.2 s alone."""
    folder, random = tmp_path_factory.mktemp("dyads"), np.random.default_rng(0)
    talks = [tuple(Speech(who, 1000 * a, 1000 * b) for who, a, b in dyad(n, 150)) for n in range(10)]
    cache = write_cache(folder / "cache", {f"t{n}": ("test", noise(random, 150), own) for n, own in enumerate(talks)})
    truth = Truth([Timeline(str(n), "", 150, 0, own) for n, own in enumerate(talks)], "half")
    pairs, labels, runs = heads.pairs(cache).to_pydict(), truth.targets[truth.targets.any(2)], []
    for name, hint in (("flat", 0), ("hint", 0.33), ("near", 0.33)):
        scores = 0.1 + hint * (labels + random.uniform(-0.3, 0.3, labels.shape))
        if name == "near":
            scores[np.array(pairs["horizon"]) > 0.2] = np.nan
        columns = dict(zip(("p_background", "p_wearer", "p_others"), scores.T, strict=True))
        runs.append(heads.score(pairs | columns, cache, folder / name, fixed=True))
    return runs


def test_a_dyad_s_headline_is_the_pause_measure(dyad_runs):
    plain, hint, _ = dyad_runs
    pauses = hint.metrics["pauses"]
    low, high = pauses["interval"][AFTER_OTHERS]
    assert 50 < low < pauses["mean"][AFTER_OTHERS] < high <= 100
    gain = heads.compare(plain, hint).measures[AFTER_OTHERS]
    assert (gain.a, 50 + gain.low, 50 + gain.high) == pytest.approx((50, low, high))
    shown = f"{pauses['mean'][AFTER_OTHERS]:.1f} [{low:.1f}, {high:.1f}]"
    assert all(shown in text for text in (describe_briefly(hint), describe_run(hint), describe_runs({"a": hint})))
    assert "a higher pause AUC after others" in heads.run_info(hint)["verdict"]
    printed = run("heads", "compare", plain.path, hint.path, "--resamples", 100).out
    assert re.search(
        r"who speaks next\? A higher pause AUC after others, and a higher pause AUC after the wearer", printed
    )
    assert "False entries a minute" not in describe_briefly(hint)


def test_a_dyad_s_report_holds_the_pause_measure(dyad_runs, standard_fonts):
    heads.write_report(dyad_runs, resamples=100)
    main, pauses, findings = (
        list(csv.DictReader(Path(f"report-files/{name}.csv").read_text("utf-8-sig").splitlines()))
        for name in ("main", "pauses", "findings")
    )
    name, (plain, hint, near) = PAUSE_MEASURES[AFTER_WEARER], (each.metrics["pauses"] for each in dyad_runs)
    assert float(main[1][name]) == float(pauses[1][name]) == hint["mean"][AFTER_WEARER]
    assert float(pauses[3][f"{name} low"]) == hint["controls"]["random"]["interval"][AFTER_WEARER][0]
    assert float(findings[0][name]) == pytest.approx(hint["mean"][AFTER_WEARER] - plain["mean"][AFTER_WEARER])
    assert float(pauses[2][name]) == near["mean"][AFTER_WEARER] > 60
    assert "False entries a minute" not in main[0]


@pytest.mark.parametrize("name", ["format-2/run", "format-3/run", "format-3/predictions"])
def test_a_released_run_s_report_has_the_table_of_pauses(name, standard_fonts):
    page = heads.write_report([RELEASED / name], resamples=100)
    assert 'id="pauses"' in page.read_text()


@pytest.mark.parametrize("interval", [{}, dict.fromkeys(PAUSE_MEASURES, (1.0,))])
def test_a_damaged_table_of_pauses_is_refused(dyad_runs, interval):
    metrics = json.loads(json.dumps(dyad_runs[0].metrics))
    metrics["pauses"]["controls"]["random"]["interval"] = interval
    with pytest.raises(EgocacheError, match=r"metrics\.json: is not as .*pauses"):
        check_metrics(Path("metrics.json"), metrics, dyad_runs[0].record)

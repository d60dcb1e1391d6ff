"""Intervals hold the truth as often as they claim, over conversations and over seeds."""

import numpy as np
import pytest
from scipy import signal, stats

from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.scores.average_precision import average_precision
from heads.scores.bootstrap import Resamples
from heads.scores.forecast import Forecast
from heads.scores.intervals import Bootstrap
from heads.scores.measures import compute, measure_named
from tests.support.planted import conversation


def silent(*lengths):
    return Truth([Timeline(str(n), f"{n:03}", cutoffs, 0, []) for n, cutoffs in enumerate(lengths)], "half")


def mean_of(bootstrap, by_seed, trained=True, name="mean_map"):
    """A measure that is the mean of one value for each conversation, weighted by its length."""
    weights = bootstrap.resamples.counts * np.bincount(bootstrap.truth.conversation)
    return bootstrap.estimates([{name: weights @ values / weights.sum(1)} for values in np.array(by_seed)], trained)


def ends(bootstrap, a, b, **options):
    found = bootstrap.differences(mean_of(bootstrap, a), mean_of(bootstrap, b), **options)["mean_map"]
    return found.low, found.high


def test_where_only_seeds_differ_it_is_welch_s_interval():
    a, b = np.array([60.0, 60.4, 60.1]), np.array([61.0, 60.7, 61.9, 61.2])
    expected = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert ends(Bootstrap(silent(9, 9, 9), 100, 0), a[:, None].repeat(3, 1), b[:, None].repeat(3, 1)) == pytest.approx(
        expected
    )


def test_where_only_conversations_differ_it_is_student_s_paired_interval():
    a, b = np.array([50.0, 70, 60, 65]), np.array([51.0, 73, 60.5, 67])
    expected = stats.ttest_rel(b, a).confidence_interval()
    assert ends(Bootstrap(silent(9, 9, 9, 9), 100_000, 0), [a, a], [b, b]) == pytest.approx(expected, abs=0.02)


def test_the_luck_of_the_same_heads_cancels():
    a = np.array([[55.0], [60], [65]]).repeat(6, 1)
    bootstrap = Bootstrap(silent(*[9] * 6), 100, 0)
    assert ends(bootstrap, a, a + 0.3, paired=True) == pytest.approx((0.3, 0.3))
    assert ends(bootstrap, a, a + 0.3)[0] < -5


def test_one_seed_or_one_conversation_gives_a_difference_and_no_interval():
    three, one = Bootstrap(silent(9, 9, 9), 100, 0), Bootstrap(silent(9000), 100, 0)
    assert ends(three, [[1, 2, 3]], [[5, 6, 8]] * 3) == ends(one, [[1], [2]], [[8], [9]]) == (None, None)
    lone, rule = (mean_of(three, [[5, 6, 8]], trained) for trained in (True, False))
    assert three.differences(rule, lone)["mean_map"].difference == 0
    assert three.interval(lone, "mean_map") is None
    assert three.interval(rule, "mean_map")[0] > 0


def test_a_few_conversations_that_agree_exactly_are_no_proof():
    def between(a, b, count):
        return ends(Bootstrap(silent(*[9] * count), 100, 0), [[a] * count] * 3, [[b] * count] * 3)

    assert between(0.0, 100.0, 2) == between(20.0, 30.0, 5) == (None, None)
    assert between(20.0, 30.0, 6) == pytest.approx((10, 10))
    assert between(20.0, 20.0, 2) == pytest.approx((0, 0))


def test_an_interval_ends_where_its_measure_does():
    truth = Truth([Timeline(name, name, 600, 3, conversation(np.random.default_rng(0), 600)) for name in "ab"], "half")
    bootstrap = Bootstrap(truth, 100, 0)
    ranges = {"onset_recall_80": (0, 100), "yield_latency": (-1, 0), "false_entries_80": (0, 300)}
    for name, (low, high) in ranges.items():
        width = high - low
        a, b = (mean_of(bootstrap, [values], False, name) for values in ([low, low], [low + 0.8 * width, high]))
        assert bootstrap.differences(a, b)[name].high == -bootstrap.differences(b, a)[name].low == width
        assert bootstrap.interval(b, name) == (low, high)


@pytest.mark.parametrize("lengths", [(9, 9, 9), (9, 9, 15, 21), (41, 21, *[3] * 8), (9,) * 30], ids=len)
@pytest.mark.parametrize("spreads", [(0, 1, 0.3), (1, 0.2, 0.1), (1, 1, 1)], ids=["seeds", "conversations", "both"])
def test_no_more_than_8_in_100_leave_out_the_truth(lengths, spreads):
    random, bootstrap = np.random.default_rng(0), Bootstrap(silent(*lengths), 200, 0)
    of_conversations, of_seeds, of_both = spreads
    missed = []
    for _ in range(1000):
        a, b = random.normal(0, of_seeds, (2, 3, 1)) + random.normal(0, of_both, (2, 3, len(lengths)))
        low, high = ends(bootstrap, a, b + random.normal(0, of_conversations, len(lengths)))
        missed.append(not low <= 0 <= high)
    assert np.mean(missed) <= 0.08


def test_a_gain_of_three_tenths_is_found_with_three_seeds_and_three_conversations():
    """The spread between seeds is that of the three-seed rows of Wang et al., about 0.06."""
    random, bootstrap = np.random.default_rng(0), Bootstrap(silent(9, 9, 9), 200, 0)
    found = []
    for _ in range(200):
        a, b = random.normal(65, 0.05, (2, 3, 1)) + random.normal(0, 0.05, (2, 3, 3))
        found.append(ends(bootstrap, a, b + random.normal(0.3, 0.05, 3))[0] > 0)
    assert np.mean(found) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(("conversations", "frozen"), [(3, None), (3, {"entry_80": 1.2}), (10, None)])
def test_identical_scorers_differ_no_more_often_on_real_measures(conversations, frozen):
    """Skill varies with the seed and the conversation, and B's scores sit at another level in each conversation."""
    random = np.random.default_rng(conversations)
    talks = [Timeline(str(n), f"{n:03}", 1500, 3, conversation(random, 1500)) for n in range(60)]
    population, differed = Truth(talks, "half"), []
    for trial in range(100):
        truth, _ = population.part(random.choice(60, conversations, replace=False))
        bootstrap, soon = Bootstrap(truth, 100, trial), truth.targets[:, :3, 1].any(1)
        runs = []
        for _ in "AB":
            by_seed, (skills, levels) = [], random.normal([[1], [0]], 0.15, (2, conversations))[:, truth.conversation]
            for luck in random.normal(0, 0.1, 3):
                noise = signal.lfilter([0.6], [1, -0.8], random.standard_normal(len(soon)))
                q = noise + levels + (skills + luck) * 2 * soon
                ap = average_precision(q, soon, np.flatnonzero(truth.has_next_bin), bootstrap.resamples)
                at_threshold = map(measure_named, ["false_entries_80", "onset_recall_80"])
                forecast = Forecast(truth, q, bootstrap.resamples, frozen)
                by_seed.append({"mean_map": ap} | compute(at_threshold, forecast))
            runs.append(bootstrap.estimates(by_seed, trained=True))
        found = bootstrap.differences(*runs, ["mean_map", "false_entries_80", "onset_recall_80"]).values()
        differed += [bool(difference.direction) for difference in found if difference.low is not None]
    assert len(differed) > 280 and np.mean(differed) <= 0.08


def test_each_distinct_resample_is_scored_once_and_counted_as_often_as_it_was_drawn():
    bootstrap = Bootstrap(truth := silent(3, 5, 7), 500, 4)
    drawn = Resamples.draw(truth.conversation, 500, 4).counts[1:] * [3, 5, 7]
    estimate = mean_of(bootstrap, [[1, 10, 100]]).by_name["mean_map"]
    assert len(bootstrap.resamples) == 10
    assert estimate.drawn[0] == pytest.approx(drawn @ [1, 10, 100] / drawn.sum(1))
    assert estimate.by_seed == pytest.approx([753 / 15])

import csv
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from egocache import Speech
from heads.labels.controls import CONTROLS, control_scores
from heads.labels.events import find_events
from heads.labels.targets import activity
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.scores.average_precision import raw_boundary_measures
from heads.scores.bootstrap import Resamples
from heads.scores.metrics import thresholds_on
from heads.scores.thresholds import at_entry_threshold, at_yield_threshold
from tests.support.planted import conversation
from tests.support.scoring import at_thresholds

WEARER = [(500, 1200), (3000, 3500), (3700, 5000), (15_000, 15_300), (16_400, 18_000), (28_000, 29_500)]
OTHERS = {1: [(4800, 7000), (13_500, 14_600), (19_000, 23_000)], 2: [(9000, 10_500), (20_000, 22_000)]}
OTHERS[-1] = [(23_500, 25_000)]


def timeline(by_person, cutoffs=150):
    speech = [Speech(person, 1000 * start, 1000 * end) for person, own in by_person.items() for start, end in own]
    return Timeline("r", "r", cutoffs, 0, speech)


def scores(by_millisecond):
    q = np.zeros(150)
    q[[time // 200 - 1 for time in by_millisecond]] = list(by_millisecond.values())
    return q


def plainly(operate, truth, q, threshold):
    found = operate(truth, q, threshold, Resamples.plain(len(q)))
    return {name: values[0] for name, values in found._asdict().items()}


def measures(truth, q):
    found = at_thresholds(truth, q, thresholds_on(truth, q), Resamples.plain(len(q)))
    return {name: values[0] for name, values in found.items()}


def oracle(truth):
    """The share of the next bin that bridged wearer speech covers."""
    shares = []
    for each, events in zip(truth.timelines, truth.events, strict=True):
        speaking = np.zeros(200 * (each.cutoffs + 1))
        for start, stop in events.segments[each.wearer]:
            speaking[start:stop] = 1
        shares.append(speaking.reshape(-1, 200).mean(1)[1:])
    return np.concatenate(shares)


@pytest.fixture(scope="module")
def by_hand():
    return Truth([timeline({0: WEARER} | OTHERS)], "half")


def test_events_worked_by_hand(by_hand):
    (events,) = by_hand.events
    assert [(each.time, 200 * each.window.rows[0] + 200) for each in events.onsets] == [
        (3000, 2200),
        (16_400, 15_800),  # 0.4 s after the backchannel
        (28_000, 27_200),
    ]
    assert [each.time for each in events.yields] == [5000]
    assert events.exchanges == [(5400, 10_500)]
    assert [len(rows) for rows in (by_hand.exchange_rows, by_hand.silence_rows, by_hand.hold_rows)] == [26, 88, 5]
    assert events.excluded == {
        "onset_short": 1,
        "onset_soon": 1,
        "yield_short": 2,
        "yield_resumed": 1,
        "yield_unanswered": 1,
        "chain_no_exchange": 2,
    }


def test_entries_worked_by_hand(by_hand):
    onsets = {2400: 0.9, 15_600: 0.95, 16_400: 0.6, 27_200: 0.3, 28_200: 1}
    q = scores(onsets | {5400: 0.7, 6200: 0.7, 6400: 0.7, 10_400: 0.6, 10_600: 0.9, 20_000: 0.8})
    assert plainly(at_entry_threshold, by_hand, q, 0.6) == pytest.approx(
        {
            "onset_recall": 200 / 3,
            "onset_latency": -0.3,
            "false_entry_count": 3,
            "false_entries": 3 / (26 / 300),
            "false_entries_in_silence": 4 / (88 / 300),
        }
    )
    assert thresholds_on(by_hand, q)["entry_70"] == 0.3


def test_yields_worked_by_hand(by_hand):
    q = scores({3400: 0.5, 3600: 0.5, 3800: 0.5, 16_800: 0.4, 28_400: 0.45, 4200: 0.5, 4400: 0.5, 4600: 0.4})
    assert thresholds_on(by_hand, q)["yield"] == 0.4
    expected = {"yield_recall": 100, "yield_latency": -0.2, "false_yields": 0}
    assert plainly(at_yield_threshold, by_hand, q, 0.4) == pytest.approx(expected)
    assert plainly(at_yield_threshold, by_hand, q, 0.5)["false_yields"] == 40


def test_hearing_the_wearer_reaches_no_recall(by_hand):
    assert np.isnan(thresholds_on(by_hand, by_hand.was_speaking.astype(float))["entry_70"])


@pytest.mark.parametrize(
    ("second", "counts"),
    [
        ({2: [(6000, 7000)]}, True),
        ({2: [(6001, 7001)]}, False),  # over 2 s later
        ({2: [(5000, 5999)]}, False),  # too short
        ({2: [(2000, 4500)]}, False),  # starts no later
        ({2: [(2500, 4000)]}, False),  # ends no later
        ({2: [(2001, 4001)]}, True),
        ({-1: [(5000, 7000)]}, False),
        ({1: [(2000, 4000), (5000, 7000)]}, False),
        ({2: [(7000, 9000)], -1: [(5000, 5100)]}, True),  # anyone's sound holds a chain together
        ({2: [(5000, 7000)], 0: [(6900, 7000)]}, False),  # clipped to 0.9 s
    ],
)
def test_what_makes_an_exchange(second, counts):
    assert len(find_events(timeline({1: [(2000, 4000)]} | second)).exchanges) == counts


@pytest.fixture(scope="module")
def meetings(data):
    """Each row of event-counts.csv, with its meeting as that wearer has it."""
    folder, found = data / "ami/meetings", []
    for row in csv.DictReader((folder / "event-counts.csv").read_text().splitlines()):
        lines = [line.split() for line in (folder / f"{row['meeting']}.rttm").read_text().splitlines()]
        people = sorted({line[7] for line in lines})
        starts, lengths = ([int(Decimal(line[column]) * 10**6) for line in lines] for column in (3, 4))
        speech = [Speech(people.index(line[7]), s, s + n) for line, s, n in zip(lines, starts, lengths, strict=True)]
        cutoffs = int(5 * Decimal((folder / f"{row['meeting']}.uem").read_text().split()[3]))
        found.append((row, Timeline(row["wearer"], row["meeting"], cutoffs, people.index(row["wearer"]), speech)))
    return found


def test_counts_in_real_meetings_equal_a_separate_implementation_s(meetings):
    assert len(meetings) == 23
    for row, each in meetings:
        truth = Truth([each], "half")
        counts = truth.counts() | {"exchange_cutoffs": len(truth.exchange_rows)}
        names = "onsets", "yields", "exchanges", "exchange_cutoffs"
        assert [counts[name] for name in names] == [int(row[name]) for name in names], row


def test_the_oracle_and_controls_in_real_meetings_equal_a_separate_implementation_s(meetings):
    truth = Truth([each for _, each in meetings], "half")
    # Random scores fall under the yield threshold at one cutoff in twenty, and a yield gives them up to five tries.
    by_luck = 100 * np.mean([1 - 0.95 ** len(set(rows)) for rows in truth.yields.rows])
    for q, entries, yields in (
        (oracle(truth), 0, 100),
        (control_scores("random", truth), 40, by_luck),
        (control_scores("recency", truth), 22, 0),
    ):
        found = measures(truth, q)
        assert found["false_entries_80"] == pytest.approx(entries, rel=0.05)
        assert found["yield_recall"] == pytest.approx(yields, rel=0.1)


@pytest.fixture(params=range(4))
def invented(request):
    random = np.random.default_rng(request.param)
    # Off the cutoffs' grid, as real labels are.
    talks = [[replace(s, end_us=s.end_us + 1000) for s in conversation(random, 1500)] for _ in range(2)]
    return Truth([Timeline(name, name, 1500, 3, speech) for name, speech in zip("ab", talks, strict=True)], "half")


def test_the_oracle_is_perfect(invented):
    found = measures(invented, oracle(invented))
    assert (found["false_entries_in_silence_90"], found["yield_recall"]) == (0, 100)
    assert plainly(at_entry_threshold, invented, oracle(invented), 1e-9)["onset_recall"] == 100


def test_recall_and_false_entries_fall_as_the_threshold_rises(invented):
    q = oracle(invented) / 4 + control_scores("random", invented)
    curve = [plainly(at_entry_threshold, invented, q, threshold) for threshold in np.linspace(0, 1.3, 40)]
    for name in ("onset_recall", "false_entries", "false_entries_in_silence"):
        values = [point[name] for point in curve]
        assert values == sorted(values, reverse=True)
        assert values[0] > values[-1] == 0


def test_each_threshold_is_the_highest_that_does_its_job(invented):
    q = control_scores("random", invented).round(2)
    chosen = thresholds_on(invented, q)
    for aim in (70, 80, 90):
        at, above = (plainly(at_entry_threshold, invented, q, chosen[f"entry_{aim}"] + more) for more in (0, 1e-9))
        assert at["onset_recall"] >= aim > above["onset_recall"]
    at, above = (plainly(at_yield_threshold, invented, q, chosen["yield"] + more) for more in (0, 1e-9))
    assert at["false_yields"] <= 5 < above["false_yields"]


def test_renaming_people_or_reordering_labels_changes_nothing(invented):
    names = [7, 3, 0, 1]
    renamed = [
        replace(each, wearer=names[3], speech=[replace(s, person=names[s.person]) for s in reversed(each.speech)])
        for each in invented.timelines
    ]
    q = control_scores("random", invented)
    assert measures(Truth(renamed, "half"), q) == measures(invented, q)


def test_onset_and_offset_ap_equal_scikit_learn_s(invented):
    q, before, after = control_scores("random", invented) + oracle(invented) / 2, [], []
    for each in invented.timelines:
        speaking = np.zeros(200 * 1501, bool)
        for said in (said for said in each.speech if said.person == 3):
            speaking[said.start_us // 1000 : said.end_us // 1000] = True
        before.append(speaking.reshape(-1, 200).mean(1)[:-1])
        after.append(oracle(Truth([each], "half")))
    before, after = np.concatenate(before), np.concatenate(after)
    silent, speaking = (invented.has_next_bin & (before == share) for share in (0, 1))
    found = measures(invented, q)
    assert found["onset_ap"] == pytest.approx(100 * average_precision_score(after[silent] > 0, q[silent]))
    assert found["offset_ap"] == pytest.approx(100 * average_precision_score(after[speaking] < 1, -q[speaking]))


def test_the_raw_columns_equal_scikit_learn_s(invented):
    q = control_scores("random", invented) + oracle(invented) / 2
    active = np.concatenate([activity(each.speech, 3, 1501, "half")[:, 1] for each in invented.timelines])
    previous, following = (active.reshape(2, -1)[:, bins].ravel() for bins in (slice(0, 1499), slice(1, 1500)))
    found, scored = raw_boundary_measures(invented, q, Resamples.plain(len(q))), q[invented.has_next_bin]
    onset = average_precision_score(following[~previous], scored[~previous])
    offset = average_precision_score(~following[previous], -scored[previous])
    assert [*found["raw_onset_ap"], *found["raw_offset_ap"]] == pytest.approx([100 * onset, 100 * offset])


@pytest.mark.parametrize("name", CONTROLS)
def test_a_control_reads_no_later_speech(invented, name):
    whole = invented.timelines[0]
    for cutoff in range(3, 400, 7):
        end = 200_000 * cutoff
        past = [replace(s, end_us=min(s.end_us, end)) for s in whole.speech if s.start_us < end]
        assert np.array_equal(CONTROLS[name](replace(whole, speech=past))[:cutoff], CONTROLS[name](whole)[:cutoff])

"""Counts how often the intervals between two identical models leave out zero, and how often they find a real gain.

    egocache extract --dataset ami --labels-only
    python -m tests.benchmarks.intervals caches/ami-labels --pairs 100 --gains 20 --workers 16

Every run has three seeds of its own. The heads are trained and judged as `heads fit` and `heads compare` would, but
no run is written, and each gets only a few of the meetings of train and dev.
"""

import argparse
import functools
import json
import multiprocessing
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import torch

import heads
from heads.batches.corpus import open_corpus
from heads.batches.feed import Feed
from heads.batches.paths import CachePaths
from heads.reporting import verdicts
from heads.runs.writer import joined, truth_of
from heads.scores.intervals import Bootstrap
from heads.scores.measure import Place
from heads.scores.measures import headings
from heads.scores.metrics import calibrate, estimate_run
from heads.settings import RESAMPLES
from heads.training.inference import forecast
from heads.training.loop import train

SHOWN = list(headings(Place.COMPARISON))
TIMING = {"fusion": "timing", "wearer": "each", "calibrate": True, "epochs": 2, "lr": 0.008, "batch_size": 2400}
HISTORY, LONGER_HISTORY = 3, 3.6  # seconds. The longer one is the real gain.
ONE_TRAINING_MEETING_IN, ONE_DEV_MEETING_IN = 17, 6


def thinned(castings, one_in):
    meetings = sorted({casting.main.id for casting in castings})[::one_in]
    return [casting for casting in castings if casting.main.id in meetings]


@functools.cache
def load(cache):
    """The corpus, and a bootstrap for each way of judging: on all of test, and on its three shortest conversations."""
    torch.set_num_threads(1)
    settings = heads.Settings(**TIMING)
    corpus = open_corpus(CachePaths(cache), settings, settings.splits)
    corpus = replace(
        corpus,
        training=thinned(corpus.training, ONE_TRAINING_MEETING_IN),
        calibration=thinned(corpus.calibration, ONE_DEV_MEETING_IN),
    )
    whole = truth_of(corpus.scored, settings)
    shortest = [whole.conversations[number] for number in np.bincount(whole.conversation).argsort()[:3]]
    three = truth_of([casting for casting in corpus.scored if casting.main.group in shortest], settings)
    return (
        corpus,
        truth_of(corpus.calibration, settings),
        Bootstrap(whole, RESAMPLES, 0),
        Bootstrap(three, RESAMPLES, 0),
    )


def fit_and_estimate(cache, first_seed, history):
    corpus, dev, whole, three = load(cache)
    settings = heads.Settings(**TIMING, history=history, seeds=range(first_seed, first_seed + 3))

    def feed(castings):
        return Feed(castings, corpus.shapes, settings, torch.device("cpu"), 8)

    trained = train(feed(corpus.training), False, lambda *_: 0)
    forecasts = forecast(trained, feed([*corpus.calibration, *corpus.scored]))
    frozen = calibrate(dev, settings.seeds, joined(forecasts, dev))["thresholds"]
    return [
        estimate_run(bootstrap, settings.seeds, joined(forecasts, bootstrap.truth), thresholds, trained=True)
        for bootstrap, thresholds in ((whole, None), (three, frozen))
    ]


def judge_pair(cache, gains, number):
    """For each case, its differences and its verdict."""
    baseline = fit_and_estimate(cache, 9 * number, HISTORY)
    rivals = {"identical": fit_and_estimate(cache, 9 * number + 3, HISTORY)}
    if number < gains:
        rivals["gain"] = fit_and_estimate(cache, 9 * number + 6, LONGER_HISTORY)
    ways = ("all of test, thresholds from the others", "three conversations, thresholds from dev")
    cases = {}
    for rival, estimates in rivals.items():
        for way, bootstrap, a, b in zip(ways, load(cache)[2:], baseline, estimates, strict=True):
            found = bootstrap.differences(a, b, SHOWN)
            cases[f"{rival}: {way}"] = found, verdicts.verdict(found, bootstrap.truth.counts(), None)
    return cases


def summarise(judged):
    differences = [found for found, _ in judged]
    intervals = [value for found in differences for value in found.values() if value.low is not None]
    return {
        "pairs": len(judged),
        "intervals": len(intervals),
        "leave out zero": sum(bool(value.direction) for value in intervals),
        "by measure": {name: sum(bool(found[name].direction) for found in differences) for name in SHOWN},
        "mean mAP": np.mean([found["mean_map"].difference for found in differences]),
        "its half-width": np.mean([found["mean_map"].high - found["mean_map"].difference for found in differences]),
        "verdicts": Counter(verdict for _, verdict in judged),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--gains", type=int, default=20, help="The number of pairs that also get a better third run.")
    parser.add_argument("--workers", type=int, default=1)
    given = parser.parse_args()
    by_case = defaultdict(list)
    with multiprocessing.get_context("spawn").Pool(given.workers) as pool:
        for cases in pool.imap(functools.partial(judge_pair, given.cache, given.gains), range(given.pairs)):
            for case, result in cases.items():
                by_case[case].append(result)
    print(json.dumps({case: summarise(judged) for case, judged in by_case.items()}, indent=1))

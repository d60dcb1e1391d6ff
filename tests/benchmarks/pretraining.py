"""Measures what pre-training on AMI adds to a timing head that has only four hours of another corpus.

    egocache extract --dataset ami --labels-only
    python -m tests.benchmarks.pretraining caches/ami-labels LABELS out

LABELS is as in `corpora.py`. Each arm's learning rate and epochs are chosen on dev, and only the winner is scored on
test. Run it again to resume.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path

import heads
from tests.benchmarks.corpora import CORPORA, labels_cache

HEAD = heads.Settings(fusion="timing", history=8, calibrate=True)
PRETRAINING = replace(HEAD, wearer="each", eval="dev", epochs=2, lr=8e-3, batch_size=2048)
FOUR_HOURS = replace(HEAD, hours=4, batch_size=512)
RATES = (1e-3, 1e-2)
EPOCHS = (2, 10)
QUIET = heads.Execution(progress=False)


def fitted(cache, settings, out, **sources):
    if out.exists():
        return heads.open_run(out)
    return heads.fit(cache, settings, out, execution=QUIET, **sources)


def best_on_dev(cache, folder, **sources):
    """The settings with the best mean mAP on dev. One seed is enough to choose by."""
    scores = {}
    for lr, epochs in itertools.product(RATES, EPOCHS):
        settings = replace(FOUR_HOURS, lr=lr, epochs=epochs)
        on_dev = replace(settings, eval="dev", calibrate=False, seeds=[0])
        scores[settings] = fitted(cache, on_dev, folder / f"{lr}-{epochs}", **sources).metrics["mean_map"]
    return max(scores, key=scores.get)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ami")
    parser.add_argument("labels")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    ami = fitted(arguments.ami, PRETRAINING, arguments.out / "ami")
    for corpus in CORPORA:
        cache = labels_cache(corpus, arguments.labels, arguments.out)
        runs = []
        for arm, sources in {"scratch": {}, "init": {"init": ami}}.items():
            settings = best_on_dev(cache, arguments.out / f"{corpus}-{arm}-candidates", **sources)
            runs.append(fitted(cache, settings, arguments.out / f"{corpus}-{arm}", **sources))
            score = runs[-1].metrics["mean_map"]
            print(f"{corpus}, {arm}: lr {settings.lr}, {settings.epochs} epochs, mean mAP {score:.2f}", flush=True)
        gain = heads.compare(*runs).measures["mean_map"]
        print(f"{corpus}: {gain}", flush=True)


if __name__ == "__main__":
    main()

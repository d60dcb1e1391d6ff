"""Writes stand-in runs for timing `heads compare` and `heads report`, and times the scoring that ends a fit.

    python -m tests.benchmarks.scoring diarization-setup.tar.gz OUT --meetings 16 --seeds 1,1,1,3,3,3

The labels are AMI's. The scores are those labels plus noise, so they say nothing about accuracy.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import signal, special

from heads.labels.castings import MARK
from heads.labels.truth import Truth
from heads.runs.folder import FORMAT_VERSION, record_hashes
from heads.runs.writer import write_results
from heads.scores.metrics import calibrate
from heads.training.inference import RecordingForecast
from tests.support.ami_labels import ami_timelines
from tests.support.paths import RELEASED

TEMPLATE = RELEASED / "format-3/predictions/run.json"


def noisy_scores(truth, skill, random):
    """Nearly every score is distinct, which is the slowest case for AP."""
    logits = signal.lfilter([0.6], [1, -0.8], random.standard_normal(truth.targets.shape, np.float32), axis=0)
    logits += skill * (truth.targets + 0.5 * truth.targets[:, 2:3])
    return special.softmax(logits.astype(np.float32), -1)


def write_stand_in(folder, dev, test, seeds, skill):
    random = np.random.default_rng(round(1000 * skill))
    on_dev, on_test = (np.stack([noisy_scores(truth, skill, random) for _ in seeds]) for truth in (dev, test))
    record = json.loads(TEMPLATE.read_text())
    record["settings"] |= {"seeds": seeds, "calibrate": True}
    record |= {"synthetic": True, "trained_on": [], "calibrated_on": [], "scored_on": [t.id for t in test.timelines]}
    record |= {"format_version": FORMAT_VERSION, "predictions": {"sha256": "", "fixed": True}}
    record["recordings"] = {
        t.id: {"media": t.id, "labels": "", "split": "test", "group": t.group} for t in test.timelines
    }
    forecasts = {t.id: RecordingForecast(on_test[:, test.rows_of(n)], None, ()) for n, t in enumerate(test.timelines)}
    folder.mkdir(parents=True)
    start = time.perf_counter()
    write_results(folder, record | {"calibration": calibrate(dev, seeds, on_dev)}, test, forecasts)
    record_hashes(folder)
    print(f"{folder}: {len(seeds)} x {len(test.targets):,} rows in {time.perf_counter() - start:.1f} s", flush=True)


def first_meetings(archive, split, count, cutoffs):
    timelines = [
        replace(each, id=f"{each.group}{MARK}{each.wearer}", cutoffs=min(cutoffs, each.cutoffs))
        for each in ami_timelines(archive, split)
    ]
    groups = sorted({each.group for each in timelines})[:count]
    return Truth([each for each in timelines if each.group in groups], "half")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive")
    parser.add_argument("out", type=Path)
    parser.add_argument("--meetings", type=int, default=16)
    parser.add_argument("--cutoffs", type=int, default=10**6, help="The most that are kept of each timeline.")
    parser.add_argument("--seeds", default="1,1,1,3,3,3", help="The number of seeds in each run.")
    given = parser.parse_args()
    truths = [first_meetings(given.archive, split, given.meetings, given.cutoffs) for split in ("dev", "test")]
    for number, count in enumerate(map(int, given.seeds.split(","))):
        write_stand_in(given.out / f"run-{number}", *truths, list(range(count)), 1 + number / 20)

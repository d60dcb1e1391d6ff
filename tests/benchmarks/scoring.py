"""Writes stand-in runs for timing `heads compare` and `heads report`, and times the scoring that ends a fit.

    python -m tests.benchmarks.scoring diarization-setup.tar.gz OUT --meetings 16 --seeds 1,1,1,3,3,3

The labels are AMI's. The scores are those labels plus noise, so they say nothing about accuracy.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs
from scipy import signal, special

from heads.labels.castings import MARK
from heads.labels.truth import Truth
from heads.runs.folder import record_hashes
from heads.runs.record import Calibration, OutsidePredictions
from heads.runs.run import open_run
from heads.runs.writer import write_results
from heads.scores.metrics import calibrate
from heads.training.inference import RecordingForecast
from tests.support.ami_labels import ami_timelines
from tests.support.paths import RELEASED

TEMPLATE = RELEASED / "format-3/predictions"


def noisy_scores(truth, skill, random):
    """Nearly every score is distinct, which is the slowest case for AP."""
    logits = signal.lfilter([0.6], [1, -0.8], random.standard_normal(truth.targets.shape, np.float32), axis=0)
    logits += skill * (truth.targets + 0.5 * truth.targets[:, 2:3])
    return special.softmax(logits.astype(np.float32), -1)


def write_stand_in(folder, dev, test, seeds, skill):
    random = np.random.default_rng(round(1000 * skill))
    on_dev, on_test = (np.stack([noisy_scores(truth, skill, random) for _ in seeds]) for truth in (dev, test))
    template = open_run(TEMPLATE).record
    record = structs.replace(
        template,
        settings=template.settings | {"seeds": seeds, "calibrate": True},
        synthetic=True,
        trained_on=[],
        calibrated_on=[],
        scored_on=[timeline.id for timeline in test.timelines],
        predictions=OutsidePredictions(sha256="", fixed=True),
        recordings={
            timeline.id: {"media": timeline.id, "labels": "", "split": "test", "group": timeline.group}
            for timeline in test.timelines
        },
    )
    forecasts = {
        timeline.id: RecordingForecast(on_test[:, test.rows_of(number)], None, ())
        for number, timeline in enumerate(test.timelines)
    }
    folder.mkdir(parents=True)
    start = time.perf_counter()
    calibration = Calibration(**calibrate(dev, seeds, on_dev))
    write_results(folder, structs.replace(record, calibration=calibration), test, forecasts)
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

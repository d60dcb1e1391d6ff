"""Measure the errors and the speed of `voices`. Not a test: run `python -m tests.benchmarks.voices DATA`.

DATA is the folder of real test files. The detector's constants were chosen on simulated conversations with the seeds 0
to 9, so others are used here. It fails if a step of two channels takes too long.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

from egocache.constants import HORIZONS
from egocache.terminal.tables import padded
from egocache.voices.detector import Detector
from egocache.voices.silero import Silero
from heads.labels.targets import bins_ahead
from heads.scores.average_precision import mean_map
from tests.support import conversations
from tests.support.conversations import CHANGES, KINDS, RATE, STEP, Conversation, edges_of

TARGET_MS = 3
STEP_MS = 1000 * STEP / RATE
FIRST_SEED = 100
SHORT_STEPS = 3  # an utterance of up to so many bins is short
NEAR_STEPS = 2  # the bins to either side of an onset or an end in which its lag is counted
HEADINGS = (
    *("sound", "missed %", "leaked %", "false %", "onset lag ms", "end lag ms"),
    *("gaps a minute", "gap ms", "short ones missed", "held mAP"),
)


def held_map(rows, shares):
    """The mean mAP of each row held for two seconds, with each channel as the wearer in turn."""
    forecasts = []
    targets = []
    for order in ([0, 1], [1, 0]):
        for row, share in zip(rows, shares, strict=True):
            forecasts.append(np.column_stack([1 - row.max(1), row[:, order]])[:, None].repeat(HORIZONS, 1))
            active = share[:, order] >= 0.5
            targets.append(bins_ahead(np.column_stack([~active.any(1), active])))
    return mean_map(np.concatenate(forecasts), np.concatenate(targets))


def timing_errors(rows, shares):
    """The median lags of onsets and ends, the gaps inside speech, and the short utterances that are missed."""
    onsets = []
    ends = []
    gaps = []
    short = []
    for row, share in zip(rows, shares, strict=True):
        for found, true in zip(row.T, share.T, strict=True):
            for start, stop in edges_of(true > 0):
                if stop - start <= SHORT_STEPS:
                    short.append(found[start : stop + 1].max() < 0.5)
                    continue
                if start >= NEAR_STEPS:
                    onsets.append((true - found)[start - NEAR_STEPS : start + NEAR_STEPS].sum())
                if stop <= len(true) - NEAR_STEPS:
                    ends.append((found - true)[stop - NEAR_STEPS : stop + NEAR_STEPS].sum())
                gaps += np.diff(edges_of(found[start + 1 : stop - 1] < 0.5)).ravel().tolist()
    minutes = sum(share.sum() for share in shares) * STEP / RATE / 60
    lags = [STEP_MS * np.median(steps or np.nan) for steps in (onsets, ends)]
    numbers = *lags, len(gaps) / minutes, STEP_MS * np.mean(gaps or np.nan)
    return [*(f"{number:.0f}" for number in numbers), f"{sum(short)} of {len(short)}"]


def describe(name, rows, shares):
    found = np.concatenate(rows)
    true = np.concatenate(shares)
    silent = ~true.any(1)
    errors = *conversations.missed_and_leaked(found, true), found[silent].mean() if silent.any() else np.nan
    held = f"{held_map(rows, shares):.1f}" if found.shape[1] == 2 else ""
    return name, *(f"{100 * error:.1f}" for error in errors), *timing_errors(rows, shares), held


def conditions(data, count):
    for kind in KINDS:
        yield f"simulated: {kind}", [conversations.simulate(data, kind, FIRST_SEED + seed) for seed in range(count)]
    clips = conversations.headsets(data)
    for name, change in CHANGES.items():
        yield f"headsets {name}", [clip._replace(sound=change(clip.sound)) for clip in clips]
    for name in ("mute-switch", "delayed-echo"):
        yield name, [conversations.read_folder(data, name)]
    mixed = map(conversations.read_conversation, sorted((data / "ami/clips").glob("*.flac")))
    yield "one mixed channel", [Conversation(sound, speaking.any(1, keepdims=True)) for sound, speaking in mixed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=10, help="simulated conversations of each kind, of 12 s each")
    arguments = parser.parse_args()
    silero = Silero("this benchmark")
    table = [HEADINGS]
    for name, talks in conditions(arguments.data, arguments.count):
        rows = [Detector(silero)(talk.sound) for talk in talks]
        table.append(describe(name, rows, [talk.shares for talk in talks]))
    print("\n".join(padded(table, left=(0,))))

    sound = np.concatenate([clip.sound for clip in conversations.headsets(arguments.data)])
    started = time.process_time()
    steps = len(Detector(silero)(sound))
    step_ms = 1000 * (time.process_time() - started) / steps
    print(f"a step of two channels takes {step_ms:.1f} ms of CPU")
    if step_ms > TARGET_MS:
        sys.exit(f"The target is {TARGET_MS} ms.")


if __name__ == "__main__":
    main()

"""Time `heads predict timing` and `heads.Live`. Not a test: run `python -m tests.benchmarks.first_forecast --help`.

It repeats a clip of two channels to the length asked for. It fails if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import torch
from scipy.signal import resample_poly

import heads
from tests.support.conversations import RATE, read_sound

TARGET_SECONDS_AN_HOUR = 120
TARGET_STEP_MS = 10
LIVE_STEPS = 1500


def write_repeated(path, clip, rate, seconds):
    with wave.open(str(path), "wb") as file:
        file.setparams((clip.shape[1], 2, rate, 0, "NONE", ""))
        for start in range(0, round(seconds * rate), len(clip)):
            file.writeframes(clip[: round(seconds * rate) - start].tobytes())
    return path


def time_command(sound):
    """The whole command's wall and CPU seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "heads", "predict", "timing", sound, "--channel", "1,2", "--device", "cpu"]
    started = time.monotonic()
    process = subprocess.Popen([*command, "--out", sound.with_suffix(".csv")], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The forecast of {sound.name} failed.")
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def time_live(clip, rate):
    """The wall and CPU milliseconds of each decision on one thread."""
    torch.set_num_threads(1)
    live = heads.Live("timing", rate=rate, channels=2, channel=(1, 2), device="cpu")
    steps = np.resize(clip, (LIVE_STEPS, rate // 5, 2))
    took = []
    for step in steps:
        wall = time.perf_counter()
        cpu = time.process_time()
        (_,) = live.add_sound(step)
        took.append((time.perf_counter() - wall, time.process_time() - cpu))
    return 1000 * np.array(took)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path, help="a conversation with a channel for each of two people")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--rate", type=int, default=RATE)
    arguments = parser.parse_args()
    clip = (32767 * resample_poly(read_sound(arguments.clip), arguments.rate, RATE).clip(-1, 1)).astype(np.int16)
    with tempfile.TemporaryDirectory() as scratch:
        for name, seconds in (("short", 10), ("long", 60 * arguments.minutes)):
            sound = write_repeated(Path(scratch) / f"{name}.wav", clip, arguments.rate, seconds)
            wall, cpu, memory = time_command(sound)
            print(f"heads predict on {seconds:g} s: {wall:.1f} s ({cpu:.1f} of CPU), {memory:.0f} MB")

    took = time_live(clip, arguments.rate)
    (median, median_cpu), (slow, slow_cpu) = np.percentile(took, (50, 99), axis=0)
    print(f"a decision: median {median:.1f} ms ({median_cpu:.1f} of CPU), P99 {slow:.1f} ms ({slow_cpu:.1f} of CPU)")
    if wall * 3600 / seconds > TARGET_SECONDS_AN_HOUR or slow > TARGET_STEP_MS:
        sys.exit(f"The targets are {TARGET_SECONDS_AN_HOUR} s for an hour, and {TARGET_STEP_MS} ms a decision.")


if __name__ == "__main__":
    main()

"""Time Mimi's whole `egocache extract` and its live steps. Not a test: run `python -m tests.benchmarks.mimi --help`.

It needs no network, since it writes noise and random weights of the real sizes. It fails if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import egocache
from egocache.constants import SAMPLE_RATE
from tests.support.media_files import noise_wav, write_text
from tests.support.mimi import write_mimi

TARGET_SPEED = 4  # times real time
STEP_MS = 200
LIVE_STEPS = 150  # the first third only fills the window that it attends to


def time_extraction(folder, name, manifest, options):
    """The whole command's wall and CPU seconds."""
    command = [sys.executable, "-m", "egocache", "extract", "--manifest", manifest, "--out", folder / name, *options]
    environment = os.environ | {"EGOCACHE_HOME": str(folder / "remembered"), "HF_HUB_OFFLINE": "1"}
    started = time.monotonic()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The {name} extraction failed.")
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime


def time_live(cache, weights, device):
    """The wall and CPU milliseconds of each step on one thread, and the rows' worst distance from the stored ones."""
    torch.set_num_threads(1)
    execution = egocache.Execution(devices=[device])
    live = egocache.LiveFeatures(cache.streams, weights=weights, execution=execution)
    sound = np.random.default_rng(0).integers(-3000, 3000, LIVE_STEPS * STEP_MS * SAMPLE_RATE // 1000, np.int16)
    took = []
    rows = []
    for piece in np.split(sound, LIVE_STEPS):
        wall = time.perf_counter()
        cpu = time.process_time()
        (cutoff,) = live.add_sound(piece)
        took.append((time.perf_counter() - wall, time.process_time() - cpu))
        rows.append(cutoff.rows["audio"])
    stored = cache.recordings["0"].read("audio")[:LIVE_STEPS].astype(float)
    errors = np.linalg.norm(rows - stored, axis=1) / np.linalg.norm(stored, axis=1)
    return 1000 * np.array(took[LIVE_STEPS // 3 :]), errors.max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minutes", type=float, default=5, help="of each recording; at least 0.5")
    parser.add_argument("--recordings", type=int, default=1)
    parser.add_argument("--weights", type=Path, help="a checkpoint to time in place of the random one")
    arguments = parser.parse_args()
    seconds = 60 * arguments.minutes * arguments.recordings
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        weights = arguments.weights or write_mimi(folder / "weights")
        options = "--audio-encoder", "mimi", "--weights", weights, "--device", arguments.device
        files = [noise_wav(folder / f"{n}.wav", 60 * arguments.minutes, seed=n) for n in range(arguments.recordings)]

        short = write_text(folder / "short.csv", "audio", noise_wav(folder / "short.wav", 2))
        wall, cpu = time_extraction(folder, "first", short, options)
        print(f"a first command on 2 s, which hashes and audits the weights: {wall:.1f} s ({cpu:.1f} of CPU)")
        wall, cpu = time_extraction(folder, "second", write_text(folder / "m.csv", "audio", *files), options)
        speed = seconds / wall
        print(f"a second on {seconds:g} s: {wall:.1f} s ({cpu:.1f} of CPU), {speed:.1f} times real time")

        took, error = time_live(egocache.open_cache(folder / "second"), weights, arguments.device)
    (median, median_cpu), (slow, slow_cpu) = np.percentile(took, (50, 95), axis=0)
    print(f"a live step: median {median:.1f} ms ({median_cpu:.1f} of CPU), P95 {slow:.1f} ms ({slow_cpu:.1f} of CPU)")
    print(f"live rows are within {error:.1e} of the stored ones")
    if speed < TARGET_SPEED or slow > STEP_MS:
        sys.exit(f"The targets are {TARGET_SPEED} times real time, and {STEP_MS} ms a live step.")


if __name__ == "__main__":
    main()

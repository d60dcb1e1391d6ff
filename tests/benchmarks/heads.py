"""Time whole `heads fit` commands and watch their memory. Not a test: run `python -m tests.benchmarks.heads --help`."""

import argparse
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = [f"{fusion} --seeds {seeds}" for fusion in ("global+audio", "sva", "tsva") for seeds in ("0", "0,1,2")]


def write_stand_in(root, clips):
    import numpy as np

    from tests.support.planted import conversation, noise, write_cache

    random = np.random.default_rng(0)
    people = {"person": random.standard_normal((600, 3, 2048), np.float32), "person_valid": np.ones((600, 3), bool)}
    clip = "train", noise(random, 1500, 2048, (9, 16)) | people, conversation(random, 1500)
    links = [(f"clip-{n}", "test" if n % 4 == 3 else "train", "clip-0") for n in range(1, clips)]
    write_cache(root, {"clip-0": clip}, links)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=Path, help="default: random 5-minute clips that share one set of files")
    parser.add_argument("--clips", type=int, default=64, help="64 are EasyCom's size, 400 Ego4D's")
    parser.add_argument("commands", nargs="*", default=COMMANDS, help="each a fusion and its flags")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        features = arguments.features or Path(scratch, "cache")
        if not arguments.features:
            # Apart, since a child's peak memory starts from its parent's.
            writer = multiprocessing.get_context("spawn").Process(
                target=write_stand_in, args=(features, arguments.clips)
            )
            writer.start()
            writer.join()
        for number, command in enumerate(arguments.commands):
            flags = ["--features", features, "--out", Path(scratch, str(number)), "--fusion", *shlex.split(command)]
            with tempfile.TemporaryFile("w+") as log:
                started = time.perf_counter()
                process = subprocess.Popen([sys.executable, "-m", "heads", "fit", *flags], stdout=log, stderr=log)
                _, status, usage = os.wait4(process.pid, 0)
                elapsed = time.perf_counter() - started
                log.seek(0)
                printed = log.read()
            if status:
                sys.exit(printed)
            note = ", streamed" * ("they stream" in printed)
            print(f"{command}: {elapsed:.1f} s, {usage.ru_maxrss * 1024e-9:.1f} GB of host memory{note}", flush=True)


if __name__ == "__main__":
    main()

"""Puts a run of the recipe `shipped-timing` into the package, as the run `timing`.

    heads study shipped-timing --dataset ami --root AMI-diarization-setup --out study
    python -m tests.benchmarks.pack_timing study/runs/timing

To fit in 3 MB, it leaves out the predictions and the speech times, and rounds the weights to half precision.
Edit `about.txt` in the package first, since its hash is recorded here. `timing.py` measures its figures.
"""

import argparse
import shutil
from pathlib import Path

from safetensors.torch import load_file

import heads
from heads.models.state import save_state
from heads.runs import folder


def pack(run, packed):
    for old in packed.glob("seed-*"):
        shutil.rmtree(old)
    for seed in run.settings.seeds:
        weights = load_file(folder.seed_folder(run.path, seed) / folder.HEAD_FILE)
        folder.seed_folder(packed, seed).mkdir(parents=True)
        halved = {name: tensor.half() for name, tensor in weights.items()}
        save_state(halved, folder.seed_folder(packed, seed) / folder.HEAD_FILE)
    for name in (folder.RUN_FILE, folder.METRICS_FILE):
        shutil.copyfile(run.path / name, packed / name)
    folder.record_hashes(packed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    pack(heads.open_run(parser.parse_args().run), folder.SHIPPED["timing"])

"""Time a whole first `heads study paper`. Not a test: run `python -m tests.benchmarks.study --help`.

`prepare` writes the sample at 720p and random weights, which take 27 GB. `run` times the command on them, and passes
on any option that it doesn't know.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

HEIGHT = 720
BACKBONES = ("qwen7b", "qwen3b")
ENCODERS = ("wav2vec2", "resnet50")
# Each phase but the last, and how the line that ends it begins.
PHASES = {"checks and extraction": "arm 1 of ", "fitting": "writing the report"}


def sample_in(folder, minutes):
    return folder / f"sample-{minutes:g}"


def write_backbone(name, folder, tiny):
    import torch

    from egocache.backbones.checkpoint import write_random_weights

    torch.set_num_threads(1)  # it writes with threads of its own
    write_random_weights("tiny" if tiny else name, folder)


def write_encoder(name, folder, tiny):
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if name == "wav2vec2":
        sizes = {"conv_dim": [8] * 7, "hidden_size": 48, "num_hidden_layers": 1} if tiny else {}
        model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes))
        processor = transformers.Wav2Vec2FeatureExtractor()
    else:
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4} if tiny else {}
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
        with torch.no_grad():  # gives the batch norms statistics, without which the values grow with every layer
            for _ in range(20):
                model(torch.randn(2, 3, 64, 64))
        processor = transformers.ConvNextImageProcessor()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def prepare(folder, minutes, tiny):
    """A part gets its name only when it is whole, so one that was interrupted is written again."""
    from egocache.sample import begin_sample

    started = time.monotonic()
    unfinished = folder / "unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    writers = {}
    for name in (*BACKBONES, *ENCODERS):
        if not (folder / name).exists():
            write = write_backbone if name in BACKBONES else write_encoder
            writers[name] = [partial(write, name, unfinished / name, tiny)]
    sample = sample_in(folder, minutes)
    if not sample.exists():
        writers[sample.name] = begin_sample(unfinished / sample.name, minutes, HEIGHT)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        running = {name: [pool.submit(write) for write in writers[name]] for name in writers}
        for name, futures in running.items():
            for future in futures:
                future.result()
            (unfinished / name).rename(folder / name)
            print(f"{name}: written within {time.monotonic() - started:.0f} s", flush=True)
    unfinished.rmdir()


def run(folder, minutes, tree, log, options):
    if not (tree / "heads").is_dir():
        sys.exit(f"{tree}: is not a checkout of egocache")
    command = [sys.executable, "-m", "heads", "study", "paper", "--root", sample_in(folder, minutes), *options]
    for name in (*BACKBONES, *ENCODERS):
        command += ["--weights", f"{name}={folder / name}"]
    # The command runs in here, so its caches and its output are new, and the tree is the only one that it can import.
    with tempfile.TemporaryDirectory(dir=folder) as scratch, log.open("w", buffering=1) as lines:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "EGOCACHE_HOME": f"{scratch}/remembered",
            "TRITON_CACHE_DIR": f"{scratch}/kernels",
            "HF_HUB_OFFLINE": "1",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        phases = dict(PHASES)
        phase_began = 0.0
        started = time.monotonic()
        with subprocess.Popen(command, cwd=scratch, env=environment, **pipes) as process:
            for line in process.stdout:
                seconds = time.monotonic() - started
                lines.write(f"{seconds:7.1f}  {line}")
                for phase in [phase for phase, ending in phases.items() if ending in line]:
                    print(f"{phase}: {seconds - phase_began:.1f} s", flush=True)
                    phase_began = seconds
                    del phases[phase]
        whole = time.monotonic() - started
    if process.returncode or phases:
        sys.exit(f"{log.read_text()[-6000:]}\nThe study ended with status {process.returncode} after {whole:.1f} s.")
    print(f"the report: {whole - phase_began:.1f} s")
    print(f"the whole study of {minutes:g} minutes, by {tree}: {whole:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("job", choices=["prepare", "run"])
    parser.add_argument("folder", type=Path, help="for the sample and the weights")
    parser.add_argument("--minutes", type=float, default=10, help="the sample's length")
    parser.add_argument("--tiny", action="store_true", help="prepare tiny models, to try this script on a CPU")
    parser.add_argument("--tree", type=Path, default=Path(__file__).parents[2], help="the checkout to run")
    parser.add_argument("--log", type=Path, help="for the command's lines and their times; default: FOLDER/study.log")
    arguments, options = parser.parse_known_args()
    folder = arguments.folder.resolve()
    if arguments.job == "run":
        run(folder, arguments.minutes, arguments.tree.resolve(), arguments.log or folder / "study.log", options)
    elif options:
        parser.error(f"unrecognized arguments: {' '.join(options)}")
    else:
        prepare(folder, arguments.minutes, arguments.tiny)


if __name__ == "__main__":
    main()

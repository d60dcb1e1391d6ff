"""How fast the live controller decides and an adapter trains, with full-size random weights and the SVA head."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import egocache
from egocache import EgocacheError, Inputs, choose_device
from egocache.constants import BLOCK_STEPS, STEPS_PER_SECOND
from heads.batches.paths import CachePaths
from heads.devices import device_name, within_memory
from heads.fitting import fit
from heads.live.session import Live
from heads.notices import log
from heads.runs.run import Run
from heads.settings import Execution, Settings, Tuning, for_the_backbone
from heads.training.checkpoint import TuningCheckpoint
from heads.tuning import PlannedTuning

Timings = dict[str, Any]
RATE = 48_000
PICTURE = (1080, 1920)
FRAMES_PER_STEP = 4
EASYCOM_TRAINING_ROWS = 72_405
MAX_MINUTES = 60


def run_benchmark(backbone: str, minutes: float, device: str | None, scratch: Path | None) -> Timings:
    if not 0.2 <= minutes <= MAX_MINUTES:
        raise EgocacheError(f"--minutes {minutes:g}: give a length from 0.2 to {MAX_MINUTES}")
    chosen = choose_device(device)
    execution = Execution(device=str(chosen), progress=False, audit=False)
    with tempfile.TemporaryDirectory(prefix="heads-bench-", dir=scratch) as name, within_memory():
        folder = Path(name)
        log.info("making weights, a cache and a head ...")
        weights = folder / "weights"
        egocache.write_random_weights(backbone, weights)
        egocache.write_sample(folder / "sample", minutes)
        inputs = Inputs(dataset="easycom", root=folder / "sample")
        settings = egocache.Settings(backbone=backbone, weights=weights)
        cache = egocache.extract(inputs, settings, folder / "cache", execution=for_the_backbone(execution)).cache
        fusion = "sva" if "visual" in settings.streams else "global+audio"
        run = fit(cache, Settings(fusion=fusion, epochs=1), folder / "run", execution=execution)
        log.info("timing live decisions and tuning ...")
        live_steps = round(minutes * 60 * STEPS_PER_SECOND / 3)
        return {
            "backbone": backbone,
            "fusion": fusion,
            "random_weights": True,
            "device": device_name(chosen),
            "live": measure_live(run, weights, chosen, live_steps),
            "tuning": measure_tuning(run, cache, inputs, weights, execution),
        }


def _peak_memory(device: torch.device) -> float | None:
    """The most GPU memory in use since the last call, in GB."""
    if device.type != "cuda":
        return None
    peak = torch.cuda.max_memory_reserved(device) / 1e9
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def measure_live(run: Run, weights: Path | None, device: torch.device, steps: int) -> Timings:
    """Time each step, from handing over 200 ms of 48-kHz sound and 1080p frames until the decision is back."""
    _peak_memory(device)
    started = time.perf_counter()
    live = Live(run, rate=RATE, picture=PICTURE, weights=weights, device=str(device))
    start_up = time.perf_counter() - started
    random = np.random.default_rng(0)
    frame = random.integers(0, 256, (*PICTURE, 3), np.uint8)
    seconds = []
    first_frame = time.perf_counter()
    for step in range(steps):
        sound = random.integers(-999, 999, RATE // STEPS_PER_SECOND, np.int16)
        # The frames come one by one, well before the sound that ends their step.
        for number in range(step * FRAMES_PER_STEP, (step + 1) * FRAMES_PER_STEP):
            live.add_frame(frame, number / FRAMES_PER_STEP / STEPS_PER_SECOND)
        started = time.perf_counter()
        live.add_sound(sound)
        seconds.append(time.perf_counter() - started)
    return {
        "decisions": steps,
        "p50_ms": 1000 * float(np.percentile(seconds, 50)),
        "p95_ms": 1000 * float(np.percentile(seconds, 95)),
        "worst_ms": 1000 * max(seconds),
        "decisions_a_second": steps / (time.perf_counter() - first_frame),  # with the work on the frames
        "start_up_s": start_up,
        "gpu_memory_gb": _peak_memory(device),
    }


def measure_tuning(run: Run, cache: Path, inputs: Inputs, weights: Path | None, execution: Execution) -> Timings:
    """Time one epoch, including its decoding, towers and checkpoints."""
    device = choose_device(execution.device)
    _peak_memory(device)
    trainer = PlannedTuning(run, CachePaths(cache), inputs, Tuning(), weights).prepare(execution)
    started = time.perf_counter()
    trainer.run(TuningCheckpoint(cache.with_name("checkpoint"), {}), progress=False)
    per_row = (time.perf_counter() - started) / trainer.seen
    return {
        "blocks": trainer.seen / BLOCK_STEPS,
        "block_ms": 1000 * per_row * BLOCK_STEPS,
        "easycom_epoch_minutes": per_row * EASYCOM_TRAINING_ROWS / 60,
        "gpu_memory_gb": _peak_memory(device),
    }


def tabulate(timings: Timings) -> str:
    def peak(part: Timings) -> str:
        return "" if part["gpu_memory_gb"] is None else f", {part['gpu_memory_gb']:.1f} GB of GPU memory"

    live = timings["live"]
    tuning = timings["tuning"]
    return (
        f"{timings['backbone']} with RANDOM WEIGHTS and {timings['fusion']}, on {timings['device']}\n"
        f"live    P50 {live['p50_ms']:.1f} ms, P95 {live['p95_ms']:.1f} ms, worst {live['worst_ms']:.0f} ms over "
        f"{live['decisions']} decisions; {live['decisions_a_second']:.1f} a second{peak(live)}\n"
        f"tuning  {tuning['block_ms']:.0f} ms a block, or {tuning['easycom_epoch_minutes']:.1f} minutes an EasyCom "
        f"epoch{peak(tuning)}"
    )

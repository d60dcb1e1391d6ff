"""How fast the live controller decides and an adapter trains, with full-size random weights and the SVA head."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import egocache
from egocache import EgocacheError, Inputs, choose_device
from heads.batches.corpus import Features
from heads.batches.vectors import BLOCK_ROWS
from heads.fitting import fit
from heads.labels.targets import BINS_PER_SECOND
from heads.live.session import Live
from heads.runs.folder import Run
from heads.settings import Execution, Settings, Tuning
from heads.training.inference import within_memory
from heads.tuning import Tune

Figures = dict[str, Any]
RATE, FRAMES_A_STEP = 48_000, 4
EASYCOM_TRAINING_ROWS, MAX_MINUTES = 72_405, 60


def run_benchmark(backbone: str, minutes: float, device: str | None, scratch: Path | None) -> Figures:
    if not 0.2 <= minutes <= MAX_MINUTES:
        raise EgocacheError(f"--minutes {minutes:g}: give a length from 0.2 to {MAX_MINUTES}")
    execution = Execution(device=str(chosen := choose_device(device)), progress=False)
    with tempfile.TemporaryDirectory(prefix="heads-bench-", dir=scratch) as name, within_memory():
        folder = Path(name)
        print("making weights, a cache and a head ...", file=sys.stderr)
        egocache.write_random_weights(backbone, weights := folder / "weights")
        egocache.write_sample(folder / "sample", minutes)
        inputs, settings = (
            Inputs(dataset="easycom", root=folder / "sample"),
            egocache.Settings(backbone=backbone, weights=weights),
        )
        extracting = egocache.Execution(devices=[str(chosen)], audit=False, progress=False)
        cache = egocache.extract(inputs, settings, folder / "cache", execution=extracting).cache
        fusion = "sva" if "visual" in settings.streams else "global+audio"
        run = fit(cache, Settings(fusion=fusion, epochs=1), folder / "run", execution=execution)
        print("deciding and tuning ...", file=sys.stderr)
        return {
            "backbone": backbone,
            "fusion": fusion,
            "random_weights": True,
            "device": torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else chosen.type,
            "live": measure_live(run, weights, chosen, round(minutes * 60 * BINS_PER_SECOND / 3)),
            "tuning": measure_tuning(run, cache, inputs, weights, Tuning(), execution),
        }


def _peak_memory(device: torch.device) -> float | None:
    """Since the last call, in GB."""
    if device.type != "cuda":
        return None
    peak = torch.cuda.max_memory_reserved(device) / 1e9
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def measure_live(run: Run, weights: Path | None, device: torch.device, steps: int) -> Figures:
    """From handing over 200 ms of 48-kHz sound and of 1080p frames, to the decision in host memory."""
    _peak_memory(device)
    random, started = np.random.default_rng(0), time.perf_counter()
    live = Live(run, rate=RATE, picture=(1080, 1920), weights=weights, device=str(device))
    ready, frame, seconds = time.perf_counter() - started, random.integers(0, 256, (1080, 1920, 3), np.uint8), []
    for step in range(steps):
        sound = random.integers(-999, 999, RATE // BINS_PER_SECOND, np.int16)
        # The frames come one by one, well before the sound that ends their step.
        for number in range(step * FRAMES_A_STEP, (step + 1) * FRAMES_A_STEP):
            live.add_frame(frame, number / FRAMES_A_STEP / BINS_PER_SECOND)
        started = time.perf_counter()
        live.add_sound(sound)
        seconds.append(time.perf_counter() - started)
    return {
        "decisions": steps,
        **{f"p{percent}_ms": 1000 * float(np.percentile(seconds, percent)) for percent in (50, 95)},
        "worst_ms": 1000 * max(seconds),
        "decisions_a_second": steps / sum(seconds),
        "start_up_s": ready,
        "gpu_memory_gb": _peak_memory(device),
    }


def measure_tuning(
    run: Run, cache: Path, inputs: Inputs, weights: Path | None, tuning: Tuning, execution: Execution
) -> Figures:
    """One epoch, with its decoding, towers and checkpoints."""
    _peak_memory(device := choose_device(execution.device))
    _, descent = Tune(run, Features(cache), inputs, tuning, weights).prepare(execution)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
        descent.run(Path(scratch, "checkpoint"), {}, progress=False)
    a_row = (time.perf_counter() - started) / descent.seen
    return {
        "blocks": descent.seen / BLOCK_ROWS,
        "block_ms": 1000 * a_row * BLOCK_ROWS,
        "easycom_epoch_minutes": a_row * EASYCOM_TRAINING_ROWS / 60,
        "gpu_memory_gb": _peak_memory(device),
    }


def tabulate(figures: Figures) -> str:
    live, tuning = (
        figures[name]
        | {"peak": "" if (gb := figures[name]["gpu_memory_gb"]) is None else f", {gb:.1f} GB of GPU memory"}
        for name in ("live", "tuning")
    )
    lines = (
        "{backbone} with RANDOM WEIGHTS and {fusion}, on {device}".format(**figures),
        "live    P50 {p50_ms:.1f} ms, P95 {p95_ms:.1f} ms, worst {worst_ms:.0f} ms over {decisions} decisions; "
        "{decisions_a_second:.1f} a second{peak}".format(**live),
        "tuning  {block_ms:.0f} ms a block, or {easycom_epoch_minutes:.1f} minutes an EasyCom epoch{peak}".format(
            **tuning
        ),
    )
    return "\n".join(lines)

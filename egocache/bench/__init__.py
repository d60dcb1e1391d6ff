"""The benchmark: speed and memory on this machine, with full-size random weights."""

import csv
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from egocache.backbones.checkpoint import write_random_weights
from egocache.backbones.choice import release_of
from egocache.bench import stages
from egocache.bench.files import H264_444, write_easycom_like
from egocache.bench.stages import Figures
from egocache.datasets import Inputs
from egocache.devices import default_dtype, device_names
from egocache.errors import EgocacheError, log
from egocache.media.probe import require_video
from egocache.sample.picture import FULL_HEIGHT
from egocache.settings import Execution, Settings
from egocache.terminal.tables import padded

MAX_MINUTES = 323  # all of EasyCom's files
# These stages are the slowest, so they get at most this much. Up to 16 one-minute files are decoded ahead while the
# model loads, so the timed second half must start after those.
CPU_VIDEO_MINUTES = 40
CPU_VIDEO_FIGURES = ("minutes", "decode_ms", "files_to_cache_ms", "six_contexts_ms")
TITLE = (
    "{backbone} with RANDOM WEIGHTS in {dtype} on {device}, {cores} cores, {kernels} kernels, batches of {batch}\n"
    "{minutes:.1f} minutes of {video[width]} x {video[height]} video at {video[mbit_per_s]:.1f} Mbit/s, "
    "decoded on the {decoder}"
)
# Each row's name, its figure, and how that is written.
ROWS = (
    ("stock loop", "stock_ms", "{:,.0f} ms a 2-s block"),
    ("model alone", "model_ms", "{:.1f} ms a block"),
    ("decoding alone", "decode_ms", "{:.1f} ms a block"),
    ("files to cache", "files_to_cache_ms", "{:.1f} ms a block, over the second half"),
    ("  against stock", "times_stock", "{:.1f} times as fast"),
    ("six contexts", "six_contexts_ms", "{:.1f} ms a block, from files to six caches in one pass"),
    ("matrix ceiling", "matrix_tflop_per_s", "{:.3g} TFLOP/s"),
    ("  model's share", "share_of_ceiling", "{:.0%}"),
    ("live use", "live_times_work", "{:.2f} times an extraction's matrix work"),
    ("start-up", "start_up_s", "{:.0f} s to the first stored minute, compilation included"),
    ("whole extraction", "total_s", "{:.0f} s"),
    ("peak host memory", "host_memory_gb", "{:.1f} GB"),
    ("peak GPU memory", "gpu_memory_gb", "{:.1f} GB"),
)
T = TypeVar("T")


def run_benchmark(
    settings: Settings,
    execution: Execution,
    minutes: float,
    video: Path | None,
    stock: bool,
    scratch: Path | None,
    cpu_video: bool = True,
) -> Figures:
    """Times are in milliseconds a 2-s block. What was not measured is None."""
    if not 0.1 <= minutes <= MAX_MINUTES:
        raise EgocacheError(f"--minutes {minutes:g}: give a length from 0.1 to {MAX_MINUTES}")
    if video is not None:
        require_video(video)
    devices = device_names(execution.devices)
    if devices[0] == "cpu" and release_of(settings).repository:
        log.warning("on a CPU this takes days and 40 GB of memory; try --backbone tiny --minutes 2")
    with tempfile.TemporaryDirectory(prefix="egocache-bench-", dir=scratch) as name:
        folder = Path(name)
        settings = replace(settings, weights=folder / "weights", dtype=settings.dtype or default_dtype(devices))
        if video is None:
            inputs = Inputs(dataset="easycom", root=folder / "files")
            _in_own_process(write_easycom_like, inputs.root, minutes)
        else:
            inputs = Inputs(manifest=folder / "manifest.csv")
            with (folder / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([["id", "video"], ["video", video.resolve()]])
        _in_own_process(write_random_weights, settings.backbone, settings.weights)
        figures = measure(inputs, settings, execution, folder / "caches" / "default", stock)
        shutil.rmtree(folder / "caches")
        slower: Figures = {}
        if cpu_video and video is None:
            slower = _measure_cpu_video(settings, execution, min(minutes, CPU_VIDEO_MINUTES), folder / "cpu-video")
        return figures | {f"cpu_video_{name}": slower.get(name) for name in CPU_VIDEO_FIGURES}


def measure(inputs: Inputs, settings: Settings, execution: Execution, cache: Path, stock: bool) -> Figures:
    """Every stage, on recordings and weights that are on disk."""
    figures: Figures = {"backbone": settings.backbone, "dtype": settings.dtype, "random_weights": True}
    figures |= _in_own_process(stages.decoding, inputs, settings, execution)
    figures |= _in_own_process(stages.model_alone, inputs, settings, execution)
    figures |= _in_own_process(stages.files_to_cache, inputs, settings, execution, cache, time.time())
    figures |= _in_own_process(stages.six_contexts, inputs, settings, execution, cache)
    figures |= {"stock_ms": None, "times_stock": None}
    if stock and release_of(settings).architecture.stock_class is not None:
        figures |= _in_own_process(stages.stock_loop, inputs, settings, execution)
        if figures["files_to_cache_ms"]:
            figures["times_stock"] = figures["stock_ms"] / figures["files_to_cache_ms"]
    return figures | {"versions": {name: version(name) for name in ("egocache", "torch", "transformers", "av")}}


def _measure_cpu_video(settings: Settings, execution: Execution, minutes: float, folder: Path) -> Figures:
    """The stages that decode, on video that the cores must decode. Some of EasyCom's real files may be of that kind."""
    log.info("measuring again on H.264 4:4:4 video, which the CPU must decode")
    inputs = Inputs(dataset="easycom", root=folder / "files")
    _in_own_process(write_easycom_like, inputs.root, minutes, FULL_HEIGHT, H264_444)
    figures = _in_own_process(stages.decoding, inputs, settings, execution)
    for stage in (stages.default_settings, stages.six_contexts):
        figures |= _in_own_process(stage, inputs, settings, execution, folder / "cache")
    return figures


def _in_own_process(stage: Callable[..., T], *arguments: Any) -> T:
    log.info(f"running the stage `{stage.__name__.replace('_', ' ')}`")
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(stage, *arguments).result()
    except (BrokenProcessPool, torch.OutOfMemoryError):
        raise EgocacheError(f"the benchmark's {stage.__name__} stage ran out of memory, or was killed") from None


def tabulate(figures: Figures) -> str:
    lines = [TITLE.format(**figures), *_table(figures, ROWS)]
    minutes = figures.get("cpu_video_minutes")
    if minutes:
        again = [(name, f"cpu_video_{key}", form) for name, key, form in ROWS if key in CPU_VIDEO_FIGURES]
        lines += ["", f"{minutes:.1f} minutes of the same video as H.264 4:4:4, which the CPU must decode"]
        lines += _table(figures, again)
    return "\n".join(lines)


def _table(figures: Figures, rows: Sequence[tuple[str, str, str]]) -> list[str]:
    cells = [[name, "-" if figures[key] is None else form.format(figures[key])] for name, key, form in rows]
    return padded(cells, left=(0, 1))

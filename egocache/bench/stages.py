"""The measurements. Each runs in a process of its own, so that none inherits another's memory or warm-up."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from egocache import plan
from egocache.auditing.loading import load_model
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Model, open_weights, quiet_transformers
from egocache.datasets import Inputs, read_dataset
from egocache.devices import choose_devices, decoding_gpu, device_name, running_on
from egocache.errors import EgocacheError
from egocache.extraction.batching import Batcher, Featurizers
from egocache.extraction.job import extract
from egocache.extraction.summary import Summary
from egocache.features.featurizer import Featurizer
from egocache.features.placement import place
from egocache.live.resuming import Resuming
from egocache.media.blocks import Block, read_blocks
from egocache.media.decoders import Decoders
from egocache.recordings import Recording
from egocache.settings import Execution, Settings, frame_size_of
from egocache.store import format
from egocache.store.reader import open_cache
from egocache.terminal.cores import usable_cores

Figures = dict[str, Any]
TIMED_SECONDS = 3


def _recordings(inputs: Inputs) -> list[Recording]:
    dataset = read_dataset(inputs)
    if dataset.faults:
        raise EgocacheError("; ".join(dataset.faults.values()))
    return dataset.recordings


def _decode(recording: Recording, settings: Settings, blocks: int, decoders: Decoders | None = None) -> Iterator[Block]:
    size = frame_size_of(settings, recording.picture)
    return read_blocks(recording, range(blocks), size, decoders or Decoders(usable_cores()))


def _finish(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def decoding(inputs: Inputs, settings: Settings, execution: Execution) -> Figures:
    torch.set_num_threads(1)
    (device,) = choose_devices(execution.devices)
    decoders = Decoders(usable_cores(), decoding_gpu(device, execution.plain))
    torch.zeros(1, device=device)
    longest = max(_recordings(inputs), key=lambda recording: recording.cutoffs)
    started = time.perf_counter()
    blocks = sum(1 for _ in _decode(longest, settings, plan.count_blocks(longest.cutoffs), decoders))
    elapsed = time.perf_counter() - started
    video = longest.video[0]
    return {
        "decode_ms": 1000 * elapsed / blocks,
        "video": {
            "width": video.width,
            "height": video.height,
            "mbit_per_s": 8e-6 * video.path.stat().st_size / float(video.end - video.start),
        },
        "decoder": "GPU" if decoders.frames_from_gpu else "CPU",
        "cores": usable_cores(),
    }


def model_alone(inputs: Inputs, settings: Settings, execution: Execution) -> Figures:
    """Decoded blocks in host memory to rows in host memory, with the context full."""
    (device,) = choose_devices(execution.devices)
    dtype = getattr(torch, str(settings.dtype))
    recording = _recordings(inputs)[0]
    decoded = list(_decode(recording, settings, 4))
    batch = place(settings, str(device), execution).batch
    with running_on(device, execution.gpu_memory):
        model, _ = load_model(open_weights(settings), settings, device, [recording.picture], execution.plain, False)
        featurizer = Featurizer(model, settings, settings.streams)
        batcher = Batcher(settings, batch)
        featurize = Featurizers({0: featurizer}, {0: frame_size_of(settings, recording.picture)})
        done = 0

        def run(count: int) -> None:
            nonlocal done
            span = range(done, done + count)
            done += count
            blocks = (replace(decoded[i % len(decoded)], index=i, stop=(i + 1) * plan.BLOCK_STEPS) for i in span)
            list(batcher.run(featurize, blocks, span))

        run(max(batcher.size, plan.count_blocks(settings.context * plan.STEPS_PER_SECOND)))
        counted = batcher.size
        flops = _count_products(model, lambda: run(counted)) / counted
        started = _finish(device)
        first = done
        while time.perf_counter() < started + TIMED_SECONDS:
            run(batcher.size)
        seconds = (_finish(device) - started) / (done - first)
        ceiling = _matrix_rate(device, dtype)
        live_flops = _count_live_products(model, settings, decoded[0])
    return {
        "device": device_name(device),
        "kernels": model.ops.name,
        "batch": batcher.size,
        "model_ms": 1000 * seconds,
        "tflop_a_block": flops / 1e12,
        "live_times_work": live_flops / flops,
        "matrix_tflop_per_s": ceiling / 1e12,
        "share_of_ceiling": flops / seconds / ceiling,
    }


def _count_live_products(model: Model, settings: Settings, block: Block) -> float:
    """The matrix work of one block that comes a step at a time, with the context full."""
    if "global" in settings.streams:
        model.think = Resuming(model.think, model.language, settings)
    featurize = Featurizer(model, settings, settings.streams)

    def run(index: int) -> None:
        for done in range(index * plan.BLOCK_STEPS, (index + 1) * plan.BLOCK_STEPS):
            featurize([replace(block, index=index, stop=done + 1)], done=done)

    filling = plan.count_blocks(settings.context * plan.STEPS_PER_SECOND)
    for index in range(filling):
        run(index)
    return _count_products(model, lambda: run(filling))


def _count_products(model: Model, run: Callable[[], None]) -> float:
    """The floating-point operations of the linear layers."""
    joined = model.ops.joins_gate
    model.ops.joins_gate = False  # the counter can't see into our own kernel
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm: _count_added_product}) as counter:
        run()
    model.ops.joins_gate = joined
    products = counter.get_flop_counts()["Global"]
    return products.get(torch.ops.aten.mm, 0) + products.get(torch.ops.aten.addmm, 0)


def _count_added_product(_added: object, left: torch.Size, right: torch.Size, *_: object, **__: object) -> int:
    """PyTorch's own formula can't take a product that names its output's dtype."""
    return 2 * left.numel() * right[1]


def _matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of large products of random numbers, held for long enough that the power limit bites."""
    side = 8192 if device.type == "cuda" else 1024
    repeats = 20 if device.type == "cuda" else 1
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    torch.mm(left, right.T)
    started = _finish(device)
    products = 0
    while (now := _finish(device)) < started + TIMED_SECONDS:
        for _ in range(repeats):
            torch.mm(left, right.T)
        products += repeats
    return 2 * side**3 * products / (now - started)


def stock_loop(inputs: Inputs, settings: Settings, execution: Execution) -> Figures:
    """A pass a cutoff over decoded media, for `global` alone. The first block warms up, and two are timed."""
    (device,) = choose_devices(execution.devices)
    dtype = getattr(torch, str(settings.dtype))
    stock_class = release_of(settings).architecture.stock_class
    with quiet_transformers():
        stock = resolve_name(str(stock_class)).load(settings.weights, str(device), dtype)
    full = plan.count_blocks(settings.context * plan.STEPS_PER_SECOND)
    decoded = list(_decode(_recordings(inputs)[0], settings, full + 2))
    samples = np.concatenate([block.samples for block in decoded])
    frames = np.concatenate([block.frames for block in decoded if block.frames is not None])
    marks = []
    for block in range(full - 1, full + 2):
        for step in range(block * plan.BLOCK_STEPS, (block + 1) * plan.BLOCK_STEPS):
            stock.at_cutoff(samples, frames, step + 1, settings.context, settings.refresh, settings.layers)
        marks.append(_finish(device))
    return {"stock_ms": 1000 * (marks[-1] - marks[0]) / (len(marks) - 1)}


def files_to_cache(inputs: Inputs, settings: Settings, execution: Execution, out: Path, launched: float) -> Figures:
    """The real extraction, with nothing compiled or remembered. The times come from the files that it writes."""
    os.environ["EGOCACHE_HOME"] = str(out.with_name("remembered"))
    os.environ["TRITON_CACHE_DIR"] = str(out.with_name("kernels"))
    summary, first_stored, steady = _extract_timed(inputs, [settings], [out], execution)
    (device,) = choose_devices(execution.devices)
    return {
        "minutes": summary.hours * 60,
        "total_s": time.time() - launched,
        "start_up_s": first_stored - launched,
        "files_to_cache_ms": steady,
        "host_memory_gb": _peak_host_memory(),
        "gpu_memory_gb": torch.cuda.max_memory_reserved(device) / 1e9 if device.type == "cuda" else None,
    }


def default_settings(inputs: Inputs, settings: Settings, execution: Execution, out: Path) -> Figures:
    """The extraction of `files_to_cache` on other files, where the start-up is of no interest."""
    summary, _, steady = _extract_timed(inputs, [settings], [out], execution)
    return {"minutes": summary.hours * 60, "files_to_cache_ms": steady}


def six_contexts(inputs: Inputs, settings: Settings, execution: Execution, out: Path) -> Figures:
    """The extraction of `heads study matched`: `global` at six contexts, and `audio` once, in one pass."""
    variants = [replace(settings, context=seconds, streams=["global"]) for seconds in (2, 4, 6, 10, 12)]
    variants.append(replace(settings, streams=["global", "audio"]))
    folders = [out.with_name(f"context-{variant.context}") for variant in variants]
    return {"six_contexts_ms": _extract_timed(inputs, variants, folders, execution)[2]}


def _extract_timed(
    inputs: Inputs, settings: list[Settings], folders: list[Path], execution: Execution
) -> tuple[Summary, float, float | None]:
    """Gives the last cache's summary, the time at which its first minute was stored, and the steady ms a block."""
    *_, summary = extract(inputs, settings, folders, execution=execution)
    if summary.faults:
        raise EgocacheError("; ".join(summary.faults.values()))
    shards = _stored_shards(summary.cache)
    # Decoding gets ahead while the model loads, which would flatter the first half.
    halfway, *later = shards[(len(shards) - 1) // 2 :]
    steady = None
    if later:
        seconds = later[-1].written_at - halfway.written_at
        steady = 1000 * seconds / sum(shard.blocks for shard in later)
    return summary, shards[0].written_at, steady


class _StoredShard(NamedTuple):
    written_at: float
    blocks: float


def _stored_shards(cache: Path) -> list[_StoredShard]:
    """The shards of `global`, in the order in which they were written."""
    shards = []
    for name, recording in open_cache(cache).recordings.items():
        folder = cache / "recordings" / format.folder_name(name)
        for shard in range(format.count_shards(recording.cutoffs)):
            file = folder / format.shard_file("global", shard, 3)
            blocks = len(format.shard_cutoffs(shard, recording.cutoffs)) / plan.BLOCK_STEPS
            shards.append(_StoredShard(file.stat().st_mtime, blocks))
    return sorted(shards)


def _peak_host_memory() -> float | None:
    """The peak resident memory of this process, in GB."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9

"""Runs the passes of an extraction: fix the streams' ids, and then share each pass out among the devices."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import torch

from egocache.backbones.choice import model_of
from egocache.backbones.interface import open_weights
from egocache.devices import device_names
from egocache.errors import log
from egocache.extraction.ahead import Ahead
from egocache.extraction.parallel import run_workers, share_out
from egocache.extraction.passes import ModelWork, Pass, require_sendable
from egocache.extraction.signals import signal_streams, write_signals
from egocache.extraction.worker import Assignment, pictures_of
from egocache.features.identity import identify_streams
from egocache.features.placement import place
from egocache.recordings import Dataset, Recording
from egocache.settings import Execution, Settings
from egocache.store.destination import update_index
from egocache.store.format import SIGNALS, Stream
from egocache.terminal.cores import usable_cores
from egocache.terminal.progress import progress_bar

SECONDS_A_LINE = 60  # a redirected log has no progress bar, and gets a line this often


def choose_devices_for(caches: Mapping[Path, Settings], execution: Execution) -> list[str]:
    devices = device_names(execution.devices)
    if len(devices) > 1:
        for settings in caches.values():
            require_sendable(settings)
    return devices


def describe_setups(passes: Sequence[Pass], devices: Sequence[str], execution: Execution) -> dict[Path, list[str]]:
    """For each cache, a sentence on each of its models on each device. A model that can't fit is refused here."""
    models = [model for models in passes for model in models]
    backbones_first = sorted(models, key=lambda model: not model.settings.backbone)
    setups: dict[Path, list[str]] = defaultdict(list)
    for model in backbones_first:
        sentences = [str(place(model.settings, device, execution)) for device in devices]
        for output in model.outputs:
            setups[output.root] += sentences
    return setups


def announce(setups: Mapping[Path, Sequence[str]]) -> None:
    for sentence in dict.fromkeys(sentence for sentences in setups.values() for sentence in sentences):
        log.info(sentence)


def fill_caches(
    dataset: Dataset, passes: Sequence[Pass], devices: Sequence[str], execution: Execution
) -> tuple[Counter[Path], dict[str, str]]:
    """Returns how many cutoffs went through the model for each cache, and why each failed recording did."""
    share, shares = execution.shard  # this job's share of the recordings, and not a shard of a cache
    recordings = share_out(dataset.recordings, shares)[share]
    extracted = Counter[Path]()
    faults = dict(dataset.faults)
    with closing(Ahead(passes, devices, execution)) as ahead:
        opened = begin_caches(dataset, passes)
        ahead.begin_audits(pictures_of(recordings))
        for models, following in zip_longest(opened, [models[0] for models in opened[1:]]):
            leading = models[0].settings
            title = "extracting" if leading.backbone else f"extracting {model_of(leading)}"
            assignments = _assign(recordings, models, devices, execution)
            if len(devices) == 1:
                assignments = [replace(assignment, ahead=ahead, following=following) for assignment in assignments]
            done, failed = _run_with_progress(assignments, title, execution.progress)
            extracted |= done  # the larger count, since two passes over a cutoff extract one cutoff
            faults |= failed
            recordings = [recording for recording in recordings if recording.id not in faults]
    return extracted, faults


def fill_signals(
    dataset: Dataset, caches: Mapping[Path, Settings], execution: Execution, done: Counter[Path], faults: dict[str, str]
) -> tuple[Counter[Path], dict[str, str]]:
    """Store the signals of this job's share. `done` and `faults` are what `fill_caches` gave, and come back updated."""
    share, shares = execution.shard
    recordings = [recording for recording in share_out(dataset.recordings, shares)[share] if recording.id not in faults]
    for root, settings in caches.items():
        if SIGNALS in settings.streams:
            written, failed = write_signals(dataset, recordings, root, settings.streams, execution.progress)
            done = done | Counter({root: written})
            faults = faults | failed
    return done, faults


def begin_caches(dataset: Dataset, passes: Sequence[Pass]) -> list[list[ModelWork]]:
    """Fetch and hash each model's weights, and enter the streams and recordings in each cache.json."""
    for name, cause in dataset.faults.items():
        log.warning(f"{name} is left out: {cause}")
    pictures = [recording.picture for recording in dataset.recordings]
    opened = [
        [ModelWork(model.settings, model.outputs, open_weights(model.settings, pictures)) for model in models]
        for models in passes
    ]
    all_models = [model for models in opened for model in models]
    streams: dict[Path, dict[str, Stream]] = defaultdict(dict)
    for model in all_models:
        for output in model.outputs:
            streams[output.root] |= identify_streams(output.settings, dataset, model.checkpoint)
            streams[output.root] |= signal_streams(dataset, output.all_streams)
    if any(model.checkpoint.random for model in all_models):
        log.warning("the weights are random: the cache will show that the pipeline works, and nothing about accuracy")
    for root in streams:
        update_index(root, dataset, streams[root])
    return opened


def _assign(
    recordings: Sequence[Recording], models: Sequence[ModelWork], devices: Sequence[str], execution: Execution
) -> list[Assignment]:
    """Share one pass's recordings out among the devices, and choose each device's batch size."""
    leading = models[0]
    cores = max(1, usable_cores() // len(devices))
    assignments = []
    for device, share in zip(devices, share_out(recordings, len(devices)), strict=True):
        if share:
            batch = execution.batch or leading.batch(place(leading.settings, device, execution).batch)
            assignments.append(Assignment(share, models, execution, torch.device(device), batch, cores))
    return assignments


def _run_with_progress(
    assignments: Sequence[Assignment], title: str, shown: bool
) -> tuple[Counter[Path], dict[str, str]]:
    left = sum(recording.cutoffs for assignment in assignments for recording in assignment.recordings)
    extracted = 0
    by_cache = Counter[Path]()
    last_line = time.monotonic()
    with progress_bar(title, "cutoffs", total=left, shown=shown) as bar:

        def report(done: int, skipped: int, roots: Sequence[Path]) -> None:
            nonlocal extracted, left, last_line
            extracted += done
            left -= done + skipped
            by_cache.update(dict.fromkeys(roots, done))
            bar.total = extracted + left
            bar.update(done)
            if shown and bar.disable and time.monotonic() - last_line > SECONDS_A_LINE:
                last_line = time.monotonic()
                log.info(f"{title}: {extracted:,} cutoffs are done, and {left:,} are left")

        faults = run_workers(assignments, report)
    return by_cache, faults

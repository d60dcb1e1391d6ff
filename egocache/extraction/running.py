"""The part of an extraction that needs torch: fix the streams' ids, then run the workers."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from egocache.backbones.interface import open_weights
from egocache.errors import log
from egocache.extraction.parallel import run_workers, share_out
from egocache.extraction.passes import ModelWork, covering, group_by_model, outputs_of, plan_passes
from egocache.extraction.worker import Assignment
from egocache.features.identity import identify_streams
from egocache.features.placement import place
from egocache.media.decoders import usable_cores
from egocache.recordings import Dataset
from egocache.settings import Execution, Settings, model_of
from egocache.store.destination import update_index
from egocache.store.format import Stream
from egocache.terminal.progress import progress_bar

SECONDS_A_LINE = 60  # a redirected log has no progress bar, and gets a line this often


def fill_caches(
    dataset: Dataset, caches: Mapping[Path, Settings], devices: Sequence[str], execution: Execution
) -> tuple[Counter[Path], dict[str, str]]:
    """Returns how many cutoffs went through the model for each cache, and why each failed recording did."""
    index, count = execution.shard
    mine, faults = share_out(dataset.recordings, count)[index], dict(dataset.faults)
    extracted, cores = Counter[Path](), max(1, usable_cores() // len(devices))
    for models in plan_passes(begin_caches(dataset, caches)):
        leading = models[0].settings
        batches = {own: execution.batch or models[0].batch(place(leading, own, execution).batch) for own in devices}
        assignments = [
            Assignment(share, models, execution, torch.device(device), batches[device], cores)
            for device, share in zip(devices, share_out(mine, len(devices)), strict=True)
            if share
        ]
        title = "extracting" if leading.backbone else f"extracting {model_of(leading)}"
        done, failed = _run_with_progress(assignments, title, execution.progress)
        extracted, faults = extracted | done, faults | failed
        mine = [recording for recording in mine if recording.id not in faults]
    return extracted, faults


def begin_caches(dataset: Dataset, caches: Mapping[Path, Settings]) -> list[ModelWork]:
    """Fetch and hash each model's weights, and enter the streams and recordings in each cache.json."""
    for name, cause in dataset.faults.items():
        log.warning(f"{name} is left out: {cause}")
    pictures, models = [recording.picture for recording in dataset.recordings], []
    streams: dict[Path, dict[str, Stream]] = {root: {} for root in caches}
    for outputs in group_by_model(outputs_of(caches)):
        models.append(ModelWork(settings := covering(outputs), open_weights(settings, pictures), outputs))
        for each in outputs:
            streams[each.root] |= identify_streams(each.settings, dataset, models[-1].checkpoint)
    if any(model.checkpoint.random for model in models):
        log.warning("the weights are random: the cache will show that the pipeline works, and nothing about accuracy")
    for root, own in streams.items():
        update_index(root, dataset, own)
    return models


def _run_with_progress(
    assignments: Sequence[Assignment], title: str, shown: bool
) -> tuple[Counter[Path], dict[str, str]]:
    left = sum(recording.cutoffs for each in assignments for recording in each.recordings)
    extracted, last_line, by_cache = 0, time.monotonic(), Counter[Path]()
    with progress_bar(title, "cutoffs", total=left, shown=shown) as bar:

        def report(done: int, skipped: int, roots: Sequence[Path]) -> None:
            nonlocal extracted, left, last_line
            extracted, left = extracted + done, left - done - skipped
            by_cache.update(dict.fromkeys(roots, done))
            bar.total = extracted + left
            bar.update(done)
            if shown and bar.disable and time.monotonic() - last_line > SECONDS_A_LINE:
                last_line = time.monotonic()
                log.info(f"{title}: {extracted:,} cutoffs are done, and {left:,} are left")

        faults = run_workers(assignments, report)
    return by_cache, faults

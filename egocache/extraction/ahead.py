"""Gets backbones ready early on a card with room to spare: all are audited at once, and one loads while another runs.

This is only a short cut. The worker still asks for every audit's verdict, and loads whatever it isn't given.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from egocache.auditing.loading import has_passed, ops_for
from egocache.backbones.checkpoint import Checkpoint
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Model, Weights
from egocache.backbones.rows import Picture
from egocache.backbones.transformer.layers import Layer
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.ops import Ops
from egocache.extraction.audit_process import AuditProcess
from egocache.extraction.passes import ModelWork, Pass, PlannedModel
from egocache.features.placement import place
from egocache.settings import Execution, Settings
from egocache.store.format import CACHE_FILE
from egocache.terminal.cores import usable_cores

AUDIT_BYTES = 5e9  # of the card, for a process's own CUDA and a few of the 7B's layers in float32
AUDIT_CORES = 4  # a machine gets a process for each so many, which leaves cores and host memory for decoding
MARGIN = 1.1  # on what the models are estimated to need
Pictures = Sequence[Picture | None]


def free_memory(devices: Sequence[str], execution: Execution) -> float:
    """The bytes that we may take. A user who gives `--gpu-memory` wants the rest of the card left alone."""
    if len(devices) > 1 or not devices[0].startswith("cuda") or execution.gpu_memory is not None:
        return 0
    return torch.cuda.mem_get_info(torch.device(devices[0]))[0]


class Ahead:
    """Make it before the caches are begun. It works only for new ones, where a backbone is sure to be needed."""

    def __init__(self, passes: Sequence[Pass], devices: Sequence[str], execution: Execution) -> None:
        self._device = torch.device(devices[0])
        self._plain = execution.plain
        self._audits: list[AuditProcess] = []
        self._to_load: list[Settings] = []
        self._loads: dict[Weights, Future[Model]] = {}
        self._loading = ThreadPoolExecutor(1)
        self._closed = threading.Event()

        # Nothing says how much memory a function or an `hf:` model takes.
        if any(release_of(model.settings).architecture.is_measured for models in passes for model in models):
            return
        backbones = [models[0] for models in passes if models[0].settings.backbone and _has_new_cache(models[0])]
        audits = [replace(model.settings, refresh=refresh) for model in backbones for refresh in model.refreshes]
        if len(audits) < 2:  # a lone one has nothing to overlap
            return
        free = free_memory(devices, execution)
        needs = [MARGIN * sum(place(model.settings, devices[0], execution).memory for model in each) for each in passes]
        if execution.audit:
            room = max(0, int((free - max(needs)) / AUDIT_BYTES))
            # The worker has time for the first ones itself.
            for settings in audits[::-1][: min(room, usable_cores() // AUDIT_CORES)]:
                with suppress(OSError):  # the system allows no more processes
                    self._audits.append(AuditProcess(settings, devices[0], execution.plain))
        if sum(needs) + len(self._audits) * AUDIT_BYTES <= free:
            self._to_load = [model.settings for model in backbones]

    def begin_audits(self, pictures: Pictures) -> None:
        for audit in self._audits:
            audit.begin(pictures)

    def is_auditing(self, work: ModelWork) -> bool:
        return bool(self._audits_of(work))

    def wait_for_audits(self, work: ModelWork, ops: Ops, pictures: Pictures) -> None:
        for audit in self._audits_of(work):
            if not has_passed(work.checkpoint, ops, audit.settings, pictures):
                audit.wait()
            audit.close()

    def begin_loading(self, work: ModelWork, video: bool) -> None:
        if work.settings in self._to_load:
            self._to_load.remove(work.settings)
            self._loads[work.checkpoint] = self._loading.submit(self._load, work, video)

    def take(self, work: ModelWork) -> Model | None:
        """The model, not yet audited, if it was loaded ahead."""
        load = self._loads.pop(work.checkpoint, None)
        with suppress(torch.OutOfMemoryError):  # another program has taken the room
            return load.result() if load else None
        return None

    def close(self) -> None:
        self._closed.set()
        for audit in self._audits:
            audit.close()
        self._loading.shutdown(cancel_futures=True)
        self._loads.clear()

    def _audits_of(self, work: ModelWork) -> list[AuditProcess]:
        wanted = [replace(work.settings, refresh=refresh) for refresh in work.refreshes]
        return [audit for audit in self._audits if audit.settings in wanted]

    def _load(self, work: ModelWork, video: bool) -> Model:
        """Our own layers need no transformers, and set nothing that the running model could notice."""
        settings = work.settings
        checkpoint = cast(Checkpoint, work.checkpoint)
        # On the running model's stream, each copy would wait for a whole batch.
        stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        with torch.cuda.device(self._device if stream is not None else -1), torch.cuda.stream(stream):
            ops = ops_for(checkpoint, settings, self._device, self._plain)
            model = checkpoint.load(ops, settings.streams, video, settings.query, partial(_Stoppable, self._closed))
        if stream is not None:
            stream.synchronize()
        return model


class _Stoppable(Loader):
    """An error or an interrupt waits for one layer, and not for the whole model."""

    def __init__(self, stop: threading.Event, checkpoint: Checkpoint, ops: Ops, part: str) -> None:
        super().__init__(checkpoint, ops, part)
        self._stop = stop

    def layer(self, *arguments: Any, **options: Any) -> Layer:
        if self._stop.is_set():
            raise CancelledError
        return super().layer(*arguments, **options)


def _has_new_cache(model: PlannedModel) -> bool:
    return any(not (output.root / CACHE_FILE).exists() for output in model.outputs)

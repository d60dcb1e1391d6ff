"""One device's share of an extraction. Decoding runs ahead of the model, and writing behind it."""

import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import av
import numpy as np
import torch

from egocache import plan
from egocache.backbones.custom import OutputError
from egocache.backbones.interface import Model, Weights
from egocache.devices import device_name, running_on
from egocache.errors import EgocacheError, log
from egocache.extraction.batching import Batcher, PendingRows
from egocache.extraction.resume import Claim, Missing, shard_blocks
from egocache.features.featurizer import Featurizer
from egocache.features.loading import load_model
from egocache.media.decoders import Decoders
from egocache.media.prefetch import started_ahead
from egocache.recordings import MediaError, Recording
from egocache.settings import Execution, Settings
from egocache.store import format
from egocache.store.files import lock
from egocache.store.pooling import pool_people
from egocache.wording import counted

CLAIMS_AT_ONCE = 3  # the later ones keep the cores busy as a recording ends

# Told how many cutoffs were just extracted, and how many turned out to need nothing or to have failed.
Report = Callable[[int, int], None]


@dataclass(frozen=True)
class Assignment:
    root: Path
    recordings: Sequence[Recording]
    settings: Settings  # of one model
    execution: Execution
    checkpoint: Weights
    device: torch.device
    batch: int
    cores: int
    all_streams: Sequence[str]  # that the command makes, in this model's pass or another's


class Worker:
    def __init__(self, assignment: Assignment, report: Report) -> None:
        self._job, self._report = assignment, report
        self._batcher = Batcher(assignment.settings, assignment.batch)
        self._writing = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None
        self._faults: dict[str, str] = {}

    def run(self) -> dict[str, str]:
        """Returns the cause for each recording that failed."""
        job = self._job
        locks = {recording.id: lock(job.root, format.folder_name(recording.id)) for recording in job.recordings}
        decoders = Decoders(job.cores, None if job.execution.plain else job.device.index)

        def claim(recording: Recording) -> Claim:
            own, grid = locks[recording.id], recording.picture and job.checkpoint.grid(recording.picture)
            return Claim(job.root, recording, own, job.settings, job.all_streams, self._batcher.lead_in, decoders, grid)

        def extract_all(recordings: Sequence[Recording]) -> list[Recording]:
            with closing(started_ahead(claim, recordings, CLAIMS_AT_ONCE)) as claims:
                return [claimed.recording for claimed in claims if not self._extract(claimed)]

        try:
            with running_on(job.device, job.execution.gpu_memory), self._writing:
                if held := extract_all(job.recordings):
                    log.warning(f"waiting for {counted(len(held), 'recording')} that another process is writing")
                while held:
                    time.sleep(1)
                    held = extract_all(held)
                self._finish_write()
        finally:
            if job.device.type == "cuda":
                gc.unfreeze()
            for taken in locks.values():
                taken.release()
        return self._faults

    @cached_property
    def _model(self) -> Model:
        job = self._job
        pictures = list(dict.fromkeys(recording.picture for recording in job.recordings))
        plain, audit = job.execution.plain, job.execution.audit
        model, self._audit = load_model(job.checkpoint, job.settings, job.device, pictures, plain, audit)
        if job.device.type == "cuda":
            # A full collection over all that is imported stops every thread for longer than the GPU has work queued.
            gc.collect()
            gc.freeze()
        return model

    def _extract(self, claim: Claim) -> bool:
        """Extract what one recording lacks. Returns False if another process holds it."""
        left = claim.recording.cutoffs
        try:
            if (todo := claim.todo.result()) is None:
                return False
            for stretch in todo.stretches:
                featurize = Featurizer(self._model, self._job.settings, todo.streams)
                batches = [rows for _, rows in self._batcher.run(featurize, claim.blocks, stretch.lead_in, True)]
                for shard in stretch.shards:
                    before, batches = batches[-1] if batches else None, []
                    blocks = shard_blocks(shard, claim.recording)
                    for cutoffs, rows in self._batcher.run(featurize, claim.blocks, blocks):
                        batches.append(rows)
                        self._report(cutoffs, 0)
                        left -= cutoffs
                    todo.writer.check_sources()
                    self._write(self._store, todo, shard, before, batches)
            for shard in todo.pool_again:
                self._write(self._pool_again, todo, shard)
        except OutputError as error:
            raise EgocacheError(f"{claim.recording.id}: {error}") from None
        except MediaError as error:
            log.warning(f"{claim.recording.id} failed: {error}")
            self._faults[claim.recording.id] = str(error)
        self._writing.submit(claim.lock.release)
        self._report(0, left)
        return True

    def _write(self, task: Callable[..., None], *arguments: object) -> None:
        """One write at a time, which bounds both memory and what a kill can lose."""
        self._finish_write()
        self._last_write = self._writing.submit(task, *arguments)

    def _finish_write(self) -> None:
        if self._last_write is not None:
            self._last_write.result()

    def _store(self, todo: Missing, shard: int, before: PendingRows | None, batches: list[PendingRows]) -> None:
        parts = [batch.wait() for batch in batches]
        earlier = before.wait() if before else parts[0]
        # Pooling needs the row before the shard. Joining it on here spares a second copy of all the tokens.
        recent = {
            name: np.concatenate([earlier.get(name, first)[-1:], *(part[name] for part in parts)])
            for name, first in parts[0].items()
        }
        rows = {name: each[1:] for name, each in recent.items()}
        if "people" in todo.streams:
            rows |= self._pool(todo, shard, recent)
        provenance = {
            "device": device_name(self._job.device),
            "kernels": self._model.ops.name,
            "batch": self._batcher.size,
            "audit": self._audit,
            **{"egocache": version("egocache"), "torch": str(torch.__version__), "av": av.__version__},
        }
        todo.writer.write_shard(shard, rows, todo.streams, provenance)

    def _pool_again(self, todo: Missing, shard: int) -> None:
        stored = todo.writer.stored()
        cutoffs = format.shard_cutoffs(shard, stored.cutoffs)
        slots = np.arange(plan.recent_slots(cutoffs[0])[0], plan.count_slots(cutoffs[-1])).clip(0)
        names = {"visual", "frame_valid"} & set(stored.arrays)
        recent = {name: stored.read(name, slots[0], slots[-1] + 1)[slots - slots[0]] for name in names}
        todo.writer.write_shard(shard, self._pool(todo, shard, recent), ["people"], None)

    def _pool(self, todo: Missing, shard: int, recent: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """`recent` starts one slot before the shard. Before the first shard, any filler will do there."""
        recording, valid = todo.writer.recording, recent["frame_valid"]
        valid[0] &= shard > 0
        cutoffs = format.shard_cutoffs(shard, recording.cutoffs)
        return pool_people(recording, cutoffs, recent.get("visual"), valid, self._job.checkpoint.width)

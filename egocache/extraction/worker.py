"""One device's share of an extraction. Decoding runs ahead of the model, and writing behind it."""

import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import av
import numpy as np
import torch

from egocache import plan
from egocache.backbones.custom import OutputError
from egocache.backbones.interface import Model
from egocache.devices import device_name, running_on
from egocache.errors import EgocacheError, log
from egocache.extraction.batching import Batcher, Featurizers, PendingRows
from egocache.extraction.passes import ModelWork
from egocache.extraction.resume import Claim, Gap, Missing, shard_blocks
from egocache.features.featurizer import Featurizer
from egocache.features.loading import load_model
from egocache.files.locks import lock
from egocache.media.decoders import Decoders
from egocache.media.prefetch import started_ahead
from egocache.recordings import MediaError, Recording
from egocache.settings import Execution
from egocache.store import format
from egocache.store.format import Audit
from egocache.store.pooling import pool_people
from egocache.terminal.wording import counted

CLAIMS_AT_ONCE = 3  # the later ones keep the cores busy as a recording ends

# Told how many cutoffs were just extracted, how many turned out to need nothing or to have failed, and which caches
# the former were for.
Report = Callable[[int, int, Sequence[Path]], None]


@dataclass(frozen=True)
class Assignment:
    recordings: Sequence[Recording]
    models: Sequence[ModelWork]  # of one pass. The first has the longest context, and sets the batch.
    execution: Execution
    device: torch.device
    batch: int
    cores: int


class Worker:
    def __init__(self, assignment: Assignment, report: Report) -> None:
        self._job, self._report = assignment, report
        self._batcher = Batcher(assignment.models[0].settings, assignment.batch)
        self._writing = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None
        self._loaded: dict[int, tuple[Model, Audit]] = {}
        self._faults: dict[str, str] = {}

    def run(self) -> dict[str, str]:
        """Returns the cause for each recording that failed."""
        job = self._job
        roots = dict.fromkeys(each.root for model in job.models for each in model.outputs)
        locks = {own.id: {root: lock(root, format.folder_name(own.id)) for root in roots} for own in job.recordings}
        decoders = Decoders(job.cores, None if job.execution.plain else job.device.index)

        def claim(recording: Recording) -> Claim:
            return Claim(recording, locks[recording.id], job.models, self._batcher.lead_in, decoders)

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
            for taken in (each for own in locks.values() for each in own.values()):
                taken.release()
        return self._faults

    def _model(self, number: int) -> Model:
        job, work = self._job, self._job.models[number]
        if number not in self._loaded:
            pictures = list(dict.fromkeys(recording.picture for recording in job.recordings))
            refreshes = {each.settings.refresh for each in work.outputs if "global" in each.settings.streams}
            plain, audit = job.execution.plain, job.execution.audit
            self._loaded[number] = load_model(
                work.checkpoint, work.settings, job.device, pictures, plain, audit, refreshes
            )
            if job.device.type == "cuda":
                # A full collection over every import stops all threads for longer than the GPU has work queued.
                gc.collect()
                gc.freeze()
        return self._loaded[number][0]

    def _featurizers(self, todo: Missing) -> Featurizers:
        """A model's arrays are named "MODEL/audio" and so on, and the `global` of each gap "MODEL/GAP"."""
        parts = {}
        for number, size in todo.sizes.items():
            own = {str(place): gap for place, gap in enumerate(todo.gaps) if gap.model == number}
            variants = {name: gap.output.settings for name, gap in own.items() if "global" in gap.streams}
            streams = {name for gap in own.values() for name in gap.streams}
            work = self._job.models[number]
            parts[f"{number}/"] = Featurizer(self._model(number), work.settings, streams, variants, work.split), size
        return Featurizers(parts)

    def _extract(self, claim: Claim) -> bool:
        """Extract what one recording lacks. Returns False if another process holds it."""
        left = claim.recording.cutoffs
        try:
            if (todo := claim.todo.result()) is None:
                return False
            for stretch in todo.stretches:
                featurize = self._featurizers(todo)
                batches = [rows for _, rows in self._batcher.run(featurize, claim.blocks, stretch.lead_in, True)]
                for shard in stretch.shards:
                    before, batches = batches[-1] if batches else None, []
                    blocks, gaps = shard_blocks(shard, claim.recording), [g for g in todo.gaps if shard in g.shards]
                    for cutoffs, rows in self._batcher.run(featurize, claim.blocks, blocks):
                        batches.append(rows)
                        self._report(cutoffs, 0, list(dict.fromkeys(gap.output.root for gap in gaps)))
                        left -= cutoffs
                    for gap in gaps:
                        gap.writer.check_sources()
                    for number in todo.sizes:
                        self._job.models[number].checkpoint.require_unchanged()
                    self._write(self._store, todo, shard, before, batches)
            for gap in todo.gaps:
                for shard in gap.pool_again:
                    self._write(self._pool_again, gap, shard)
        except OutputError as error:
            raise EgocacheError(f"{claim.recording.id}: {error}") from None
        except MediaError as error:
            log.warning(f"{claim.recording.id} failed: {error}")
            self._faults[claim.recording.id] = str(error)
        self._writing.submit(claim.release)
        self._report(0, left, ())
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
        for place, gap in enumerate(todo.gaps):
            if shard not in gap.shards:
                continue
            prefix, (model, audit) = f"{gap.model}/", self._loaded[gap.model]
            own = {name.removeprefix(prefix): each for name, each in recent.items() if name.startswith(prefix)}
            rows = {"global" if name == str(place) else name: each[1:] for name, each in own.items()}
            if "people" in gap.streams:
                rows |= self._pool(gap, shard, own)
            provenance = {
                "device": device_name(self._job.device),
                "kernels": model.ops.name,
                "batch": self._batcher.size,
                "audit": audit,
                **{"egocache": version("egocache"), "torch": str(torch.__version__), "av": av.__version__},
            }
            gap.writer.write_shard(shard, rows, gap.streams, provenance)

    def _pool_again(self, gap: Gap, shard: int) -> None:
        stored = gap.writer.stored()
        cutoffs = format.shard_cutoffs(shard, stored.cutoffs)
        slots = np.arange(plan.recent_slots(cutoffs[0])[0], plan.count_slots(cutoffs[-1])).clip(0)
        names = {"visual", "frame_valid"} & set(stored.arrays)
        recent = {name: stored.read(name, slots[0], slots[-1] + 1)[slots - slots[0]] for name in names}
        gap.writer.write_shard(shard, self._pool(gap, shard, recent), ["people"], None)

    def _pool(self, gap: Gap, shard: int, recent: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """`recent` starts one slot before the shard. Before the first shard, any filler will do there."""
        recording, valid = gap.writer.recording, recent["frame_valid"]
        valid[0] &= shard > 0
        cutoffs = format.shard_cutoffs(shard, recording.cutoffs)
        return pool_people(
            recording, cutoffs, recent.get("visual"), valid, self._job.models[gap.model].checkpoint.width
        )

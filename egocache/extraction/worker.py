"""One device's share of an extraction. Decoding runs ahead of the model, and writing behind it."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import av
import numpy as np
import torch

from egocache import plan
from egocache.auditing.loading import audit_model, load_model
from egocache.backbones.custom import OutputError
from egocache.backbones.interface import Model
from egocache.devices import decoding_gpu, device_name, running_on
from egocache.errors import EgocacheError, log
from egocache.extraction.ahead import Ahead, Pictures
from egocache.extraction.batching import Batcher, Featurizers, PendingRows
from egocache.extraction.passes import ModelWork
from egocache.extraction.resume import Claim, Gap, Missing, Stretch, shard_blocks
from egocache.features.featurizer import Featurizer
from egocache.files import locks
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
    """What one device is to do in one pass."""

    recordings: Sequence[Recording]
    models: Sequence[ModelWork]  # of one pass. The first has the longest context, and sets the batch.
    execution: Execution
    device: torch.device
    batch: int  # in blocks
    cores: int
    ahead: Ahead | None = None  # only where there is one device
    following: ModelWork | None = None  # the first model of the next pass


def pictures_of(recordings: Sequence[Recording]) -> Pictures:
    return list(dict.fromkeys(recording.picture for recording in recordings))


class Worker:
    """Takes its recordings in turn, and fills one shard, which is a minute of rows, at a time."""

    def __init__(self, assignment: Assignment, report: Report) -> None:
        self._job = assignment
        self._report = report
        self._batcher = Batcher(assignment.models[0].settings, assignment.batch)
        self._decoders = Decoders(assignment.cores, decoding_gpu(assignment.device, assignment.execution.plain))
        self._writing = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None
        self._loaded: dict[int, tuple[Model, Audit]] = {}  # by the model's place in the pass
        self._faults: dict[str, str] = {}
        roots = dict.fromkeys(output.root for model in assignment.models for output in model.outputs)
        self._locks = {
            recording.id: {root: locks.lock(root, format.folder_name(recording.id)) for root in roots}
            for recording in assignment.recordings
        }

    def run(self) -> dict[str, str]:
        """Returns the cause for each recording that failed."""
        job = self._job
        try:
            with running_on(job.device, job.execution.gpu_memory), self._writing:
                held = self._extract_all(job.recordings)
                if held:
                    self._wait_for(held)
                self._finish_write()
        finally:
            if job.device.type == "cuda":
                gc.unfreeze()
            for by_cache in self._locks.values():
                for lock in by_cache.values():
                    lock.release()
        return self._faults

    def _extract_all(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Returns those that another process holds."""

        def claim(recording: Recording) -> Claim:
            return Claim(recording, self._locks[recording.id], self._job.models, self._batcher.lead_in, self._decoders)

        with closing(started_ahead(claim, recordings, CLAIMS_AT_ONCE)) as claims:
            return [claimed.recording for claimed in claims if not self._extract(claimed)]

    def _wait_for(self, held: Sequence[Recording]) -> None:
        """Take each recording as the other process lets go of it, in case it has left some of the work undone."""
        log.warning(f"waiting for {counted(len(held), 'recording')} that another process is writing")
        seconds_in_vain = 0
        while held:
            if seconds_in_vain > locks.PATIENCE:
                self._finish_write()
                for lock in self._locks[held[0].id].values():
                    lock.require_free()
            time.sleep(1)
            still_held = self._extract_all(held)
            seconds_in_vain = seconds_in_vain + 1 if len(still_held) == len(held) else 0
            held = still_held

    def _extract(self, claim: Claim) -> bool:
        """Extract what one recording lacks. Returns False if another process holds it."""
        recording = claim.recording
        left = recording.cutoffs
        try:
            todo = claim.todo.result()
            if todo is None:
                return False
            for stretch in todo.stretches:
                for cutoffs, roots in self._run_stretch(claim, todo, stretch):
                    self._report(cutoffs, 0, roots)
                    left -= cutoffs
            for gap in todo.gaps:
                for shard in gap.pool_again:
                    self._write(self._pool_again, gap, shard)
        except OutputError as error:
            raise EgocacheError(f"{recording.id}: {error}") from None
        except MediaError as error:
            log.warning(f"{recording.id} failed: {error}")
            self._faults[recording.id] = str(error)
        self._writing.submit(claim.release)
        self._report(0, left, ())
        return True

    def _run_stretch(self, claim: Claim, todo: Missing, stretch: Stretch) -> Iterator[tuple[int, list[Path]]]:
        """Run the models and store each shard. Yields each batch's count of cutoffs, and the caches that it is for."""
        featurize = self._featurizers(todo, claim.recording.id)
        # The blocks before the stretch give its first windows their context. Their rows are not stored.
        lead_in = self._batcher.run(featurize, claim.blocks, stretch.lead_in, context_only=True)
        batches = [rows for _, rows in deque(lead_in, maxlen=1)]
        for shard in stretch.shards:
            before = batches[-1] if batches else None
            batches = []
            gaps = [gap for gap in todo.gaps if shard in gap.shards]
            roots = list(dict.fromkeys(gap.output.root for gap in gaps))
            for cutoffs, rows in self._batcher.run(featurize, claim.blocks, shard_blocks(shard, claim.recording)):
                batches.append(rows)
                yield cutoffs, roots
            for gap in gaps:
                gap.writer.check_sources()
            for number in todo.models:
                self._job.models[number].checkpoint.require_unchanged()
            self._write(self._store, gaps, shard, before, batches)

    def _featurizers(self, todo: Missing, recording_id: str) -> Featurizers:
        """A fresh featurizer for each model that has to run, for the streams that the caches lack."""
        self._load(todo.models)
        featurizers = {}
        for number in todo.models:
            work = self._job.models[number]
            gaps = [gap for gap in todo.gaps if gap.model == number]
            streams = {name for gap in gaps for name in gap.streams}
            variants = {gap.global_name: gap.output.settings for gap in gaps if "global" in gap.streams}
            model, _ = self._loaded[number]
            featurizers[number] = Featurizer(model, work.settings, streams, variants, work.split, recording_id)
        return Featurizers(featurizers, todo.sizes)

    def _load(self, numbers: Sequence[int]) -> None:
        """A model is loaded only once a recording needs it."""
        job = self._job
        works = {number: job.models[number] for number in numbers if number not in self._loaded}
        if not works:
            return
        pictures = pictures_of(job.recordings)
        # Other processes may be auditing meanwhile, so all the loading comes before any waiting for them.
        loaded = {number: self._load_one(work, pictures) for number, work in works.items()}
        for number, work in works.items():
            model, audit = loaded[number]
            if job.ahead and job.execution.audit and audit == "skipped":
                job.ahead.wait_for_audits(work, model.ops, pictures)
                audit = audit_model(work.checkpoint, model.ops, work.settings, pictures, work.refreshes)
            self._loaded[number] = model, audit
        if job.device.type == "cuda":
            # A full collection over every import stops all threads for longer than the GPU has work queued.
            gc.collect()
            gc.freeze()
        if job.ahead and job.following:
            job.ahead.begin_loading(job.following, any(pictures))

    def _load_one(self, work: ModelWork, pictures: Pictures) -> tuple[Model, Audit]:
        """Its audit is "skipped" for now if the model was loaded ahead, or if another process is auditing it."""
        job = self._job
        audit = job.execution.audit
        if job.ahead:
            model = job.ahead.take(work)
            if model:
                return model, "skipped"
            audit = audit and not job.ahead.is_auditing(work)
        plain = job.execution.plain
        return load_model(work.checkpoint, work.settings, job.device, pictures, plain, audit, work.refreshes)

    def _write(self, task: Callable[..., None], *arguments: object) -> None:
        """One write at a time, which bounds both memory and what a kill can lose."""
        self._finish_write()
        self._last_write = self._writing.submit(task, *arguments)

    def _finish_write(self) -> None:
        if self._last_write is not None:
            self._last_write.result()

    def _store(self, gaps: Sequence[Gap], shard: int, before: PendingRows | None, batches: list[PendingRows]) -> None:
        """Write a shard to each cache that lacks it. `before` is the batch before the shard, if there is one."""
        joined = {model: _join(model, before, batches) for model in {gap.model for gap in gaps}}
        for gap in gaps:
            with_row_before = joined[gap.model]
            rows = {name: array[1:] for name, array in with_row_before.items()}
            if "global" in gap.streams:
                rows["global"] = rows[gap.global_name]
            if "people" in gap.streams:
                rows |= self._pool(gap, shard, with_row_before)
            gap.writer.write_shard(shard, rows, gap.streams, self._provenance(gap.model))

    def _provenance(self, number: int) -> dict[str, object]:
        model, audit = self._loaded[number]
        return {
            "device": device_name(self._job.device),
            "kernels": model.ops.name,
            "batch": self._batcher.size,
            "audit": audit,
            "egocache": version("egocache"),
            "torch": str(torch.__version__),
            "av": av.__version__,
        }

    def _pool_again(self, gap: Gap, shard: int) -> None:
        """Make one shard of `people` from the stored visual tokens, with no model."""
        stored = gap.writer.stored()
        cutoffs = format.shard_cutoffs(shard, stored.cutoffs)
        first_slot = plan.recent_slots(cutoffs[0])[0]
        slots = np.arange(first_slot, plan.count_slots(cutoffs[-1])).clip(0)
        recent = {}
        for name in {"visual", "frame_valid"} & set(stored.arrays):
            rows = stored.read(name, slots[0], slots[-1] + 1)
            recent[name] = rows[slots - slots[0]]
        gap.writer.write_shard(shard, self._pool(gap, shard, recent), ["people"], None)

    def _pool(self, gap: Gap, shard: int, recent: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """`recent` starts one slot before the shard. Before the first shard, any filler will do there."""
        recording = gap.writer.recording
        valid = recent["frame_valid"]
        if shard == 0:
            valid[0] = False
        cutoffs = format.shard_cutoffs(shard, recording.cutoffs)
        width = self._job.models[gap.model].checkpoint.width
        return pool_people(recording, cutoffs, recent.get("visual"), valid, width)


def _join(model: int, before: PendingRows | None, batches: Sequence[PendingRows]) -> dict[str, np.ndarray]:
    """One model's arrays over a shard, each led by the row before the shard, or by a filler where there is none.

    Pooling needs that row, and joining it on here spares a second copy of all the tokens.
    """
    parts = [batch.wait(model) for batch in batches]
    earlier = before.wait(model) if before else {}
    joined = {}
    for name, first in parts[0].items():
        row_before = earlier.get(name, first)[-1:]
        joined[name] = np.concatenate([row_before, *(part[name] for part in parts)])
    return joined

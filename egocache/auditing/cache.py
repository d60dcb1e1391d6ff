"""The long audit: a cache's rows against stock transformers, and the fast path against a changed future."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from egocache import plan
from egocache.auditing.checks import Check, relative_error, worst_of_each
from egocache.auditing.model import check_model
from egocache.backbones.interface import Model, Reference, Weights, open_weights
from egocache.datasets import Inputs, read_dataset
from egocache.devices import choose_devices, running_on
from egocache.errors import EgocacheError
from egocache.features import Featurizer
from egocache.media.blocks import Block, read_blocks
from egocache.media.decoders import Decoders, usable_cores
from egocache.origin import as_extracted, require_same_media
from egocache.people import pool_people
from egocache.recordings import MAX_TRACKS, Dataset, Recording, log
from egocache.settings import Execution, Settings, frame_size_of
from egocache.store.reader import Cache, CachedRecording, open_cache
from egocache.streams import require_same, settings_for

# float32's allows for float16 storage. bfloat16's is wide, and so the layers are also checked in float32.
ROW_LIMITS = {"float32": 2e-3, "bfloat16": 0.15}
MAX_SAMPLES = 1000


def audit(
    cache: str | Path,
    inputs: Inputs,
    *,
    weights: str | Path | None = None,
    adapter: str | Path | None = None,
    samples: int = 6,
    execution: Execution | None = None,
) -> list[Check]:
    """Prove a cache on the media and weights that made it. The settings are the cache's own. Nothing is written."""
    execution = execution or Execution()
    if not 1 <= samples <= MAX_SAMPLES:
        raise EgocacheError(f"--samples {samples}: give a number from 1 to {MAX_SAMPLES}")
    device, opened = choose_devices(execution.devices)[0], open_cache(cache)
    if unfinished := opened.unfinished():
        raise EgocacheError(f"{opened.path}: is unfinished in {unfinished[0]}; run the same `egocache extract` again")
    dataset = read_dataset(as_extracted(inputs, opened))
    recordings = _choose_recordings(opened, dataset, samples)
    checks = []
    for settings in settings_for(opened.streams, weights=weights, adapter=adapter):
        require_same(opened.streams, settings, checkpoint := open_weights(settings), opened.path)
        moments = _choose_moments(opened, recordings, settings, samples)
        try:
            with running_on(device, execution.gpu_memory):
                checks += _check_moments(moments, checkpoint, device, execution)
        except torch.OutOfMemoryError:
            raise EgocacheError(f"{device}: out of GPU memory; free the card, or give --device cpu") from None
    return worst_of_each(checks)


def _check_moments(
    moments: list["Moment"], checkpoint: Weights, device: torch.device, execution: Execution
) -> list[Check]:
    settings = moments[0].settings
    query = checkpoint.tokenize(settings.query)
    ops = checkpoint.choose_ops(device, getattr(torch, str(settings.dtype)), execution.plain)
    checks = check_model(checkpoint, ops, settings, [moment.recording for moment in moments])
    with checkpoint.reference(device) as stock:
        for moment in tqdm(moments, "against stock", disable=not execution.progress):
            checks += _check_rows(moment, stock, query)
    model = checkpoint.load(ops, settings.streams, True, settings.query)
    for moment in tqdm(moments, "changing the future", disable=not execution.progress):
        checks += _check_future(moment, model, checkpoint.width)
    return checks


@dataclass(frozen=True)
class Moment:
    recording: Recording
    stored: CachedRecording
    cutoff: int
    settings: Settings

    def __str__(self) -> str:
        return f"{self.recording.id} at {self.cutoff / plan.STEPS_PER_SECOND} s"

    def cut_off(self) -> Recording:
        return self.recording.until(Fraction(self.cutoff, plan.STEPS_PER_SECOND))

    def decode(self, recording: Recording) -> list[Block]:
        """From a block before the cutoff's window to the block of the next cutoff."""
        first = max(0, plan.first_step(self.cutoff, self.settings.context) // plan.BLOCK_STEPS - 1)
        stop = plan.count_blocks(min(self.cutoff + 1, recording.cutoffs))
        size = frame_size_of(self.settings, recording.picture)
        return list(read_blocks(recording, range(first, stop), size, Decoders(usable_cores())))


def _choose_recordings(cache: Cache, dataset: Dataset, count: int) -> list[Recording]:
    known = [recording for recording in dataset.recordings if recording.id in cache.recordings]
    if not known:
        raise EgocacheError(f"{cache.path}: none of its recordings is among the given inputs")
    if len(known) < len(cache.recordings):
        log.warning(f"only {len(known)} of the cache's {len(cache.recordings)} recordings have their media here")
    known = [known[index] for index in np.random.default_rng(0).permutation(len(known))[:count]]
    for recording in known:
        require_same_media(cache, recording)
    return known


def _choose_moments(cache: Cache, known: list[Recording], settings: Settings, count: int) -> list[Moment]:
    """One in warm-up, and the others spread over the recordings and the phases of a block."""
    random, moments = np.random.default_rng(0), []
    for number in range(count):
        recording = known[number % len(known)]
        block = int(random.integers(plan.count_blocks(recording.cutoffs))) if number else 0
        cutoff = min(block * plan.BLOCK_STEPS + (7 * number + 2) % plan.BLOCK_STEPS + 1, max(1, recording.cutoffs - 1))
        moments.append(Moment(recording, cache.recordings[recording.id], cutoff, settings))
    return moments


def _pooled(
    recording: Recording, cutoff: int, tokens: np.ndarray | None, valid: np.ndarray, width: int
) -> dict[str, np.ndarray]:
    """From the tokens of the cutoff's two slots."""
    valid = valid & (np.array(plan.recent_slots(cutoff)) >= 0)
    rows = pool_people(recording, range(cutoff, cutoff + 1), tokens, valid, width)
    return {name: rows[name][0] for name in ("pooled", "person")}


def _check_rows(moment: Moment, stock: Reference, query: Sequence[int]) -> Iterator[Check]:
    settings, stored, past = moment.settings, moment.stored, moment.cut_off()
    blocks = moment.decode(past)
    cutoff = moment.cutoff - blocks[0].index * plan.BLOCK_STEPS
    samples = np.concatenate([block.samples for block in blocks])[: cutoff * plan.STEP_SAMPLES]
    frames = np.concatenate([block.frames for block in blocks if block.frames is not None]) if past.video else None
    slots = np.array(plan.recent_slots(cutoff))
    valid = np.concatenate([block.frame_valid for block in blocks])[slots]

    expected: dict[str, Any] = {}
    if "global" in settings.streams:
        window = settings.context, settings.refresh, settings.layers
        expected["global"] = stock.at_cutoff(samples, frames, cutoff, *window, query)
    if "audio" in settings.streams:
        heard = np.concatenate([block.real_audio for block in blocks])[:cutoff][-plan.STEPS_PER_SECOND :].any()
        expected["audio"] = stock.audio(samples[-plan.SAMPLE_RATE :]) * bool(heard)
    if frames is not None and {"visual", "people"} & set(settings.streams):
        tokens = np.stack([stock.visual(frames[slot]) for slot in slots])
        if "visual" in settings.streams:
            expected["visual"] = tokens[1] * valid[1]
        if "people" in settings.streams:
            expected |= _pooled(past, moment.cutoff, tokens, valid, tokens.shape[-1])
    for array in (array for array in expected if array in stored.arrays):
        row = plan.count_slots(moment.cutoff) - 1 if array in ("visual", "person") else moment.cutoff - 1
        error = relative_error(torch.from_numpy(stored.read(array, row, row + 1)[0]), torch.as_tensor(expected[array]))
        yield Check(f"stored {array} against stock", error, ROW_LIMITS[str(settings.dtype)], str(moment))


def _check_future(moment: Moment, model: Model, width: int) -> Iterator[Check]:
    """Extract twice, the second time with the files cut off at the cutoff and noise after it."""
    past = moment.cut_off()
    real = moment.decode(moment.recording)
    changed = [_with_noise_after(block, moment.cutoff) for block in moment.decode(past)]
    cutoff = moment.cutoff - real[0].index * plan.BLOCK_STEPS
    slots = np.array(plan.recent_slots(cutoff))

    def extract(recording: Recording, blocks: list[Block]) -> dict[str, np.ndarray]:
        featurize = Featurizer(model, moment.settings, moment.settings.streams)
        parts = [featurize([block], block.stop < moment.cutoff) for block in blocks]
        rows = {name: torch.cat([p[name] for p in parts if name in p]).float().cpu().numpy() for name in parts[-1]}
        # A faint leak in the decoders could be rounded away before it reached a feature.
        rows["sound"] = np.concatenate([block.samples for block in blocks]).reshape(-1, plan.STEP_SAMPLES)
        if "global" in rows:
            skipped = sum(block.stop < moment.cutoff for block in blocks) * plan.BLOCK_STEPS
            rows["global"] = np.pad(rows["global"], ((skipped, 0), (0, 0), (0, 0)))
        if "visual" in rows:
            rows |= _pooled(recording, moment.cutoff, rows["visual"][slots], rows["frame_valid"][slots] > 0, width)
        return rows

    before, after = extract(moment.recording, real), extract(past, changed)
    known = {
        "sound": cutoff,
        "global": cutoff,
        "audio": cutoff,
        "visual": plan.count_slots(cutoff),
        "pooled": width,
        "person": MAX_TRACKS,
    }
    moved = [
        name for name, rows in known.items() if name in before and (before[name][:rows] != after[name][:rows]).any()
    ]
    yield Check("streams that the future changes", len(moved), 0, f"{', '.join(moved)} in {moment}" if moved else "")
    # Without this, a change that never reached the model would pass the check above.
    later = [name for name in ("global", "audio", "visual") if name in before and len(before[name]) > known[name]]
    deaf = [name for name in later if (before[name][known[name]] == after[name][known[name]]).all()]
    yield Check("next rows that it leaves unchanged", len(deaf), 0, f"{', '.join(deaf)} in {moment}" if deaf else "")


def _with_noise_after(block: Block, cutoff: int) -> Block:
    random = np.random.default_rng(block.index)
    steps = block.index * plan.BLOCK_STEPS + np.arange(plan.BLOCK_STEPS) >= cutoff
    # By its own arithmetic, and not by `plan`, which is on trial here.
    slots = (
        block.index * plan.BLOCK_SLOTS + np.arange(plan.BLOCK_SLOTS)
    ) * plan.STEPS_PER_SECOND >= cutoff * plan.SLOTS_PER_SECOND
    noise = random.uniform(-0.9, 0.9, plan.BLOCK_SAMPLES).astype(np.float32)
    samples = np.where(steps.repeat(plan.STEP_SAMPLES), noise, block.samples)
    block = replace(block, samples=samples, real_audio=block.real_audio | steps)
    if block.frames is None:
        return block
    frames = np.where(slots[:, None, None, None], random.integers(0, 256, block.frames.shape, np.uint8), block.frames)
    return replace(block, frames=frames, frame_valid=block.frame_valid | slots)

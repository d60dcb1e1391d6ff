"""The cutoffs that the long audit looks at, and the fast path's rows round each, with and without their future."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from egocache import plan
from egocache.auditing.checks import Check
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Model
from egocache.features.featurizer import Featurizer
from egocache.media.blocks import Block, read_blocks
from egocache.media.decoders import Decoders
from egocache.recordings import Recording
from egocache.settings import Settings, earshot_of, frame_size_of
from egocache.store.pooling import pool_people
from egocache.store.reader import Cache, CachedRecording
from egocache.terminal.cores import usable_cores

BY_SLOT = ("visual", "person")  # the other arrays have a row a cutoff
# Stock runs a model with state from a recording's start in one pass, so only so many blocks are audited.
STOCK_STATE_BLOCKS = 40


class RowRange(NamedTuple):
    """Consecutive rows of one array."""

    first: int
    values: np.ndarray

    def until(self, row: int) -> np.ndarray:
        """The rows up to and including this one."""
        return self.values[: row + 1 - self.first]


@dataclass(frozen=True)
class AuditedCutoff:
    recording: Recording
    stored: CachedRecording
    cutoff: int
    settings: Settings

    def __str__(self) -> str:
        return f"{self.recording.id} at {self.cutoff / plan.STEPS_PER_SECOND} s"

    def row(self, array: str) -> int:
        """The last row of the array that the cutoff may see."""
        return (plan.count_slots(self.cutoff) if array in BY_SLOT else self.cutoff) - 1

    def cut_off(self) -> Recording:
        return self.recording.until(Fraction(self.cutoff, plan.STEPS_PER_SECOND))

    def decode(self, recording: Recording) -> list[Block]:
        """Decode from one block before the cutoff's window, or with state from the start, to the next cutoff's."""
        first = max(0, plan.first_step(self.cutoff, self.settings.context) // plan.BLOCK_STEPS - 1)
        if release_of(self.settings).architecture.has_state:
            first = 0
        blocks = range(first, plan.count_blocks(min(self.cutoff + 1, recording.cutoffs)))
        size = frame_size_of(self.settings, recording.picture)
        earshot = earshot_of(self.settings)
        return list(read_blocks(recording, blocks, size, Decoders(usable_cores()), earshot=earshot))

    def extract(self, model: Model, recording: Recording, blocks: list[Block]) -> dict[str, RowRange]:
        """The rows from the start of the cutoff's block on, in float32. `visual` is there if people need it."""
        featurize = Featurizer(model, self.settings, self.settings.streams)
        parts = [featurize([block], block.stop < self.cutoff) for block in blocks]
        joined = {}
        for name in parts[-1]:
            pieces = [part[name] for part in parts if name in part]
            joined[name] = torch.cat(pieces).float().cpu().numpy()
        start = plan.count_blocks(self.cutoff) - 1
        cutoffs = range(start * plan.BLOCK_STEPS + 1, blocks[-1].stop + 1)
        slots = plan.count_slots(cutoffs[-1]) - start * plan.BLOCK_SLOTS
        rows = {name: joined[name][-len(cutoffs) :] for name in joined.keys() & {"global", "audio"}}
        tokens = joined.get("visual")
        if tokens is not None:
            rows["visual"] = tokens[-slots:]
            # Pooling needs the slot before these too. Before the first there is none.
            recent = np.arange(len(tokens) - slots - 1, len(tokens))
            valid = (joined["frame_valid"][recent] > 0) & (recent >= 0)
            pooled = pool_people(recording, cutoffs, tokens[recent], valid, tokens.shape[-1])
            rows |= {name: pooled[name] for name in ("pooled", "person")}
        first_slot = start * plan.BLOCK_SLOTS
        first_row = cutoffs.start - 1
        return {name: RowRange(first_slot if name in BY_SLOT else first_row, rows[name]) for name in sorted(rows)}


def choose_moments(cache: Cache, known: list[Recording], settings: Settings, count: int) -> list[AuditedCutoff]:
    """Pick one cutoff in a first block, and spread the others over the recordings and the steps of a block."""
    random = np.random.default_rng(0)
    architecture = release_of(settings).architecture
    moments = []
    for number in range(count):
        recording = known[number % len(known)]
        blocks = plan.count_blocks(recording.cutoffs)
        if architecture.has_state and architecture.has_stock:
            blocks = min(blocks, STOCK_STATE_BLOCKS)
        block = int(random.integers(blocks)) if number else 0
        step = (7 * number + 2) % plan.BLOCK_STEPS
        latest = max(1, recording.cutoffs - 1)
        cutoff = min(block * plan.BLOCK_STEPS + step + 1, latest)
        moments.append(AuditedCutoff(recording, cache.recordings[recording.id], cutoff, settings))
    return moments


def check_future(moment: AuditedCutoff, model: Model) -> Iterator[Check]:
    """Extract twice, the second time with the files cut off and noise after the cutoff."""

    def extract(recording: Recording, blocks: list[Block]) -> dict[str, RowRange]:
        # A faint leak in the decoders could be rounded away before it reached a feature.
        sound = np.concatenate([block.samples for block in blocks]).reshape(len(blocks) * plan.BLOCK_STEPS, -1)
        return {"sound": RowRange(blocks[0].index * plan.BLOCK_STEPS, sound)} | moment.extract(model, recording, blocks)

    past = moment.cut_off()
    before = extract(moment.recording, moment.decode(moment.recording))
    after = extract(past, [_with_noise_after(block, moment.cutoff) for block in moment.decode(past)])

    def same_until(name: str, row: int) -> bool:
        return np.array_equal(before[name].until(row), after[name].until(row))

    moved = [name for name in before if not same_until(name, moment.row(name))]
    yield Check("streams that the future changes", len(moved), 0, f"{', '.join(moved)} in {moment}" if moved else "")
    # Without this, a change that never reached the model would pass the check above.
    # A function may rightly give the same row for noise, so for one it is enough that the decoded sound changes.
    has_weights = release_of(moment.settings).architecture.has_weights
    watched = ("global", "audio", "visual") if has_weights else ("sound",)
    changed = [name for name in watched if name in before]
    later = [name for name in changed if len(before[name].until(moment.row(name))) < len(before[name].values)]
    deaf = [name for name in later if same_until(name, moment.row(name) + 1)]
    yield Check("next rows that it leaves unchanged", len(deaf), 0, f"{', '.join(deaf)} in {moment}" if deaf else "")


def _with_noise_after(block: Block, cutoff: int) -> Block:
    random = np.random.default_rng(block.index)
    steps = block.index * plan.BLOCK_STEPS + np.arange(plan.BLOCK_STEPS) >= cutoff
    # By its own arithmetic, and not by `plan`, which is on trial here.
    times = (block.index * plan.BLOCK_SLOTS + np.arange(plan.BLOCK_SLOTS)) * plan.STEPS_PER_SECOND
    slots = times >= cutoff * plan.SLOTS_PER_SECOND
    noise = random.uniform(-0.9, 0.9, block.samples.shape).astype(np.float32)
    samples = np.where(steps.repeat(plan.STEP_SAMPLES), noise.T, block.samples.T).T
    block = replace(block, samples=samples, real_audio=block.real_audio | steps)
    if block.frames is None:
        return block
    frames = np.where(slots[:, None, None, None], random.integers(0, 256, block.frames.shape, np.uint8), block.frames)
    return replace(block, frames=frames, frame_valid=block.frame_valid | slots)

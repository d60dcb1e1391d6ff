"""The change-the-future test: extract twice, the second time with the files cut off and noise after the cutoff."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from egocache import plan
from egocache.auditing.checks import Check
from egocache.auditing.moments import AuditedCutoff, RowRange
from egocache.backbones.interface import Model
from egocache.media.blocks import Block
from egocache.recordings import Recording


def check_future(moment: AuditedCutoff, model: Model) -> Iterator[Check]:
    def extract(recording: Recording, blocks: list[Block]) -> dict[str, RowRange]:
        # A faint leak in the decoders could be rounded away before it reached a feature.
        sound = np.concatenate([block.samples for block in blocks]).reshape(-1, plan.STEP_SAMPLES)
        return {"sound": RowRange(blocks[0].index * plan.BLOCK_STEPS, sound)} | moment.extract(model, recording, blocks)

    past = moment.cut_off()
    before = extract(moment.recording, moment.decode(moment.recording))
    after = extract(past, [_with_noise_after(block, moment.cutoff) for block in moment.decode(past)])

    def same_until(name: str, row: int) -> bool:
        return np.array_equal(before[name].until(row), after[name].until(row))

    moved = [name for name in before if not same_until(name, moment.row(name))]
    yield Check("streams that the future changes", len(moved), 0, f"{', '.join(moved)} in {moment}" if moved else "")
    # Without this, a change that never reached the model would pass the check above.
    changed = [name for name in ("global", "audio", "visual") if name in before]
    later = [name for name in changed if len(before[name].until(moment.row(name))) < len(before[name].values)]
    deaf = [name for name in later if same_until(name, moment.row(name) + 1)]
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

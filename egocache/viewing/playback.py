"""A stretch of a recording, decoded by the extraction's own reader and handed out one cutoff at a time."""

import numpy as np
from PIL import Image

from egocache import plan
from egocache.media.blocks import Block, read_blocks
from egocache.media.decoders import Decoders
from egocache.terminal.cores import usable_cores
from egocache.viewing.scene import Scene

LARGEST = 1024  # pixels on a side


class Playback:
    """`steps` are those whose sound may be asked for. Slots and steps count from the start of the recording."""

    def __init__(self, scene: Scene, steps: range) -> None:
        media = scene.media
        self._size = scene.frame_size
        stop = plan.count_blocks(min(steps.stop, scene.stored.cutoffs))
        blocks = range(max(0, steps.start - 1) // plan.BLOCK_STEPS, stop)
        # At the picture's own size the reader resizes nothing, and so needs no PyTorch.
        decoders = Decoders(min(4, usable_cores()))
        self._blocks = read_blocks(media, blocks, media.picture, decoders) if media else None
        self._reached = 0
        self.sound: dict[int, np.ndarray] = {}  # [samples, channels] of each step that holds real audio
        self.frames: dict[int, Image.Image] = {}  # by slot, for the valid slots

    def advance(self, cutoff: int, keep_from: int) -> None:
        """Decode all that the cutoff sees and the step of sound after it, and forget what is before a step."""
        while self._blocks and self._reached <= cutoff:
            block = next(self._blocks, None)
            if block is None:
                break
            self._keep(block)
        self.sound = {step: samples for step, samples in self.sound.items() if step >= keep_from}
        oldest, _ = plan.recent_slots(keep_from)
        self.frames = {slot: frame for slot, frame in self.frames.items() if slot >= oldest}

    def _keep(self, block: Block) -> None:
        first_step = block.index * plan.BLOCK_STEPS
        samples = block.samples.reshape(plan.BLOCK_STEPS, plan.STEP_SAMPLES, -1)
        for step in np.flatnonzero(block.real_audio).tolist():
            self.sound[first_step + step] = samples[step]
        if block.frames is not None and self._size:
            first_slot = block.index * plan.BLOCK_SLOTS
            for slot in np.flatnonzero(block.frame_valid).tolist():
                self.frames[first_slot + slot] = _resize(block.frames[slot], self._size)
        self._reached = first_step + plan.BLOCK_STEPS

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()


def _resize(picture: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """The antialiased bicubic filter of the extraction, which has it from PyTorch. They differ only in rounding."""
    image = Image.fromarray(picture).resize(size[::-1], Image.Resampling.BICUBIC)
    image.thumbnail((LARGEST, LARGEST))  # a page of 4K frames would fill the memory, and none is drawn so large
    return image

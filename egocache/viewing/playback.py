"""A stretch of a recording, decoded by the extraction's own reader and handed out one cutoff at a time."""

import numpy as np
from PIL import Image

from egocache import plan
from egocache.media.blocks import read_blocks
from egocache.media.decoders import Decoders
from egocache.terminal.cores import usable_cores
from egocache.viewing.scene import Scene

LARGEST = 1024  # pixels on a side


class Playback:
    """`steps` are those whose sound may be asked for. Slots and steps count from the start of the recording."""

    def __init__(self, scene: Scene, steps: range) -> None:
        media, self._size = scene.media, scene.frame_size
        stop = plan.count_blocks(min(steps.stop, scene.stored.cutoffs))
        blocks = range(max(0, steps.start - 1) // plan.BLOCK_STEPS, stop)
        # At the picture's own size the reader resizes nothing, and so needs no PyTorch.
        self._blocks = read_blocks(media, blocks, media.picture, Decoders(min(4, usable_cores()))) if media else None
        self._reached = 0
        self.sound: dict[int, np.ndarray] = {}  # by step, for the steps that hold real audio
        self.frames: dict[int, Image.Image] = {}  # by slot, for the valid slots

    def advance(self, cutoff: int, keep_from: int) -> None:
        """Decode all that the cutoff sees and the step of sound after it, and forget what is before a step."""
        while self._blocks and self._reached <= cutoff and (block := next(self._blocks, None)):
            first_step, first_slot = block.index * plan.BLOCK_STEPS, block.index * plan.BLOCK_SLOTS
            samples = block.samples.reshape(plan.BLOCK_STEPS, -1)
            self.sound |= {first_step + int(n): samples[n] for n in np.flatnonzero(block.real_audio)}
            if block.frames is not None and self._size:
                valid = np.flatnonzero(block.frame_valid)
                self.frames |= {first_slot + int(n): _resize(block.frames[n], self._size) for n in valid}
            self._reached = first_step + plan.BLOCK_STEPS
        self.sound = {step: each for step, each in self.sound.items() if step >= keep_from}
        oldest = plan.recent_slots(keep_from)[0]
        self.frames = {slot: each for slot, each in self.frames.items() if slot >= oldest}

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()


def _resize(picture: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """The antialiased bicubic filter of the extraction, which has it from PyTorch. They differ only in rounding."""
    image = Image.fromarray(picture).resize(size[::-1], Image.Resampling.BICUBIC)
    image.thumbnail((LARGEST, LARGEST))  # a page of 4K frames would fill the memory, and none is drawn so large
    return image

"""Sound and frames side by side, two seconds at a time."""

import itertools
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from egocache import plan
from egocache.media.audio import read_sound
from egocache.media.decoders import Decoders
from egocache.media.video import Sizes, read_slots
from egocache.recordings import Recording

SPLIT_BLOCKS = 15  # fewer come sooner from one decoder


@dataclass(frozen=True)
class Block:
    """Two seconds of decoded media, which is ten steps of sound and four slots of video."""

    index: int
    stop: int  # its last cutoff; a recording's last block may be short
    samples: np.ndarray  # [32000] float32, or [32000, channels] where several are chosen
    real_audio: np.ndarray  # [10] bool: which steps hold recorded sound, and not only filled-in silence
    frames: np.ndarray | None  # [4, height, width, 3] uint8, black where invalid; None without video
    frame_valid: np.ndarray  # [4] bool
    earlier: np.ndarray | None = None  # the sound before it, where that was asked for and no block has given it
    by_size: Mapping[tuple[int, int], np.ndarray] = field(default_factory=dict)  # its frames at each decoded size

    def at_size(self, size: tuple[int, int] | None) -> "Block":
        return replace(self, frames=self.by_size[size] if size else None)


def read_blocks(
    recording: Recording,
    blocks: range,
    frame_size: tuple[int, int] | None,
    decoders: Decoders,
    place: int = 0,
    sound: bool = True,
    earshot: int = 0,
    other_sizes: Sizes = (),
) -> Generator[Block, None, None]:
    """Decode consecutive blocks. The video is left alone if no size is given, and the audio without `sound`.

    The first block also carries the sound of up to `earshot` blocks before it. `place` is the recording's place in
    the queue for the decoders, where the lowest goes first.
    """
    earshot = min(earshot, blocks.start)
    sounds = read_sound(recording.audio if sound else (), recording.channel, blocks.start - earshot)
    sizes = list(dict.fromkeys(filter(None, [frame_size, *other_sizes])))
    video = recording.video if sizes else ()
    first_slot = blocks.start * plan.BLOCK_SLOTS
    slots = read_slots(video, sizes, first_slot, decoders, place, split=len(blocks) >= SPLIT_BLOCKS)
    with closing(sounds), closing(slots):
        earlier = None
        if earshot:
            earlier = np.concatenate([samples for samples, _ in itertools.islice(sounds, earshot)])
        for index, (samples, real_audio) in zip(blocks, sounds, strict=False):
            shown = list(itertools.islice(slots, plan.BLOCK_SLOTS))
            by_size = _stack_by_size(shown, sizes)
            yield Block(
                index=index,
                stop=min((index + 1) * plan.BLOCK_STEPS, recording.cutoffs),
                samples=samples,
                real_audio=real_audio,
                frames=by_size[frame_size] if frame_size else None,
                frame_valid=np.array([bool(pictures) for pictures in shown]),
                earlier=earlier,
                by_size=by_size,
            )
            earlier = None


def _stack_by_size(slots: list[list[np.ndarray] | None], sizes: Sizes) -> dict[tuple[int, int], np.ndarray]:
    """Each slot has a picture at every size, or is None and becomes black."""
    by_size = {}
    for number, size in enumerate(sizes):
        frames = [np.zeros((*size, 3), np.uint8) if pictures is None else pictures[number] for pictures in slots]
        by_size[size] = np.stack(frames)
    return by_size

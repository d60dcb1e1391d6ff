"""What each cutoff may see. Integer arithmetic only; every other module asks here.

Time is counted in 200-ms steps: cutoff n is the instant n steps after zero, and n starts at 1.
Slot s is the instant s half-seconds after zero, and s starts at 0. `-(-a // b)` divides and rounds up.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

SAMPLE_RATE = 16_000
STEPS_PER_SECOND = 5
SLOTS_PER_SECOND = 2
BLOCK_SECONDS = 2
MICROSECONDS = 1_000_000
HORIZONS = 10  # a forecast scores each class in so many steps ahead
CLASSES = ("background", "wearer", "others")

STEP_SAMPLES = SAMPLE_RATE // STEPS_PER_SECOND
BLOCK_SAMPLES = SAMPLE_RATE * BLOCK_SECONDS
BLOCK_STEPS = STEPS_PER_SECOND * BLOCK_SECONDS
BLOCK_SLOTS = SLOTS_PER_SECOND * BLOCK_SECONDS
SLOT_MICROSECONDS = MICROSECONDS // SLOTS_PER_SECOND

MAX_FRAME_AGE = Fraction(1)
MAX_BOX_AGE_MICROSECONDS = MICROSECONDS // 4
MAX_SIGNAL_AGE_MICROSECONDS = MICROSECONDS


@dataclass(frozen=True)
class Sound:
    """The audio of steps [start, stop), encoded alone."""

    start: int
    stop: int

    def later(self, steps: int) -> "Sound":
        return Sound(self.start + steps, self.stop + steps)


@dataclass(frozen=True)
class FramePair:
    """Two slots encoded together, or one slot doubled."""

    first: int
    second: int

    def later(self, slots: int) -> "FramePair":
        return FramePair(self.first + slots, self.second + slots)


Segment = Sound | FramePair


def count_cutoffs(seconds: Fraction) -> int:
    return math.floor(seconds * STEPS_PER_SECOND)


def count_blocks(cutoff: int) -> int:
    """Blocks begun by a cutoff, its own included."""
    return -(-cutoff // BLOCK_STEPS)


def count_slots(cutoff: int) -> int:
    """Slots strictly before a cutoff."""
    return -(-cutoff * SLOTS_PER_SECOND // STEPS_PER_SECOND)


def new_slots(cutoffs: range) -> range:
    """The slots that these cutoffs are the first to see."""
    return range(count_slots(cutoffs[0] - 1), count_slots(cutoffs[-1]))


def new_slot(cutoff: int) -> int | None:
    """The slot that this cutoff is the first to see, if there is one."""
    slots = new_slots(range(cutoff, cutoff + 1))
    return slots[0] if slots else None


def first_slot_showing(time: Fraction) -> int:
    """The first slot at or after a frame's timestamp."""
    return max(0, math.ceil(time * SLOTS_PER_SECOND))


def is_fresh(time: Fraction, slot: int) -> bool:
    return Fraction(slot, SLOTS_PER_SECOND) - time <= MAX_FRAME_AGE


def slot_of_box(time_us: Any) -> tuple[Any, Any]:
    """The only slot that may use a box, and whether the box is still fresh then. It also takes an array of times."""
    slot = -(-time_us // SLOT_MICROSECONDS)
    age_us = slot * SLOT_MICROSECONDS - time_us
    return slot, age_us <= MAX_BOX_AGE_MICROSECONDS


def latest_signals(times_us: np.ndarray, cutoffs: int) -> np.ndarray:
    """Each cutoff's row of a table: the latest strictly before it, or -1 if none is fresh. Of equal times, the last."""
    order = np.argsort(times_us, kind="stable")
    cutoffs_us = np.arange(1, cutoffs + 1) * (MICROSECONDS // STEPS_PER_SECOND)
    earlier = np.searchsorted(times_us[order], cutoffs_us, side="left")  # how many rows lie before each
    latest = order[earlier - 1]
    is_fresh = (earlier > 0) & (cutoffs_us - times_us[latest] <= MAX_SIGNAL_AGE_MICROSECONDS)
    return np.where(is_fresh, latest, -1)


def recent_slots(cutoff: int) -> tuple[int, int]:
    """The slots in the second before a cutoff, oldest first. The older is -1 until there are two."""
    latest = count_slots(cutoff) - 1
    return latest - 1, latest


def count_steps(seconds: float) -> int:
    """Of a length that is a multiple of 0.2 s, which a float holds only roughly."""
    return round(seconds * STEPS_PER_SECOND)


def recent_sound(cutoff: int, seconds: float = 1) -> Sound:
    return Sound(max(0, cutoff - count_steps(seconds)), cutoff)


def samples_of(sound: Sound, samples: Any, first: int = 0) -> Any:
    """Cut a sound from samples that begin at the step `first`."""
    return samples[(sound.start - first) * STEP_SAMPLES : (sound.stop - first) * STEP_SAMPLES]


def first_step(cutoff: int, context: int, unit: int = BLOCK_STEPS) -> int:
    """Where a cutoff's window starts: at the earliest unit that keeps it within `context` seconds."""
    earliest = cutoff - context * STEPS_PER_SECOND
    units = -(-earliest // unit)  # rounded up
    return max(0, units * unit)


def window(cutoff: int, context: int, refresh: str, video: bool, unit: int = BLOCK_STEPS) -> list[Segment]:
    """The media shown to the model at a cutoff, in order: for each unit, its frames and then its sound.

    A unit is a block, which shows all its slots, or a second, which shows its first. With 8 s of context, cutoff 46
    gets three whole blocks from step 10 on, and then its tail: FramePair(16, 17), FramePair(18, 18), Sound(40, 46).
    """
    segments: list[Segment] = []
    for start in range(first_step(cutoff, context, unit), cutoff, unit):
        stop = min(start + unit, cutoff)
        if video:
            first = count_slots(start)
            last = count_slots(stop) - 1 if unit == BLOCK_STEPS else first
            segments += [FramePair(slot, min(slot + 1, last)) for slot in range(first, last + 1, 2)]
        if refresh == "commit":
            segments += [Sound(step, step + 1) for step in range(start, stop)]
        else:
            segments.append(Sound(start, stop))
    return segments

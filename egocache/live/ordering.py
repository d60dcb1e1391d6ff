"""Decoded sound and frames into the order that `LiveFeatures` needs."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from egocache.live.clock import GAP

FRAME_LEAD = Fraction(1, 10)  # a cutoff's latest slot is at least this much before it


class MediaPiece(NamedTuple):
    """Some sound or one frame. A piece with neither says that no sound comes before its time."""

    time: Fraction
    end: Fraction
    sound: np.ndarray | None = None
    picture: Callable[[], np.ndarray] | None = None


def in_order(pieces: Iterator[MediaPiece], audio: bool, video: bool, patience: float) -> Iterator[MediaPiece]:
    for _, stretch in itertools.groupby(_by_clock(pieces, patience), lambda numbered: numbered[0]):
        yield from _merged((piece for _, piece in stretch), audio, video, patience)


def _by_clock(pieces: Iterator[MediaPiece], patience: float) -> Iterator[tuple[int, MediaPiece]]:
    """Pair each piece with how often the clock has gone back, and drop late pieces from the old clock."""
    jumps, last = [0, 0], [-math.inf, -math.inf]
    for piece in pieces:
        own, other = (0, 1) if piece.picture is None else (1, 0)
        jumps[own] += piece.time < last[own] - GAP
        last[own] = float(piece.time)
        if jumps[own] >= jumps[other] or piece.time <= last[other] + patience:
            jumps[own] = max(jumps)
            yield jumps[own], piece


def _merged(pieces: Iterator[MediaPiece], audio: bool, video: bool, patience: float) -> Iterator[MediaPiece]:
    """Sound waits for the frames before it, unless those have stalled. Frames move the clock where sound is missing."""
    sounds, frames = deque[MediaPiece](), deque[MediaPiece]()
    last_end = heard = Fraction(-(2**63))
    for piece in itertools.chain(pieces, [None]):
        if piece is not None:
            (sounds if piece.picture is None else frames).append(piece)
        audio = piece is not None and bool(sounds or (audio and frames[-1].time - frames[0].time <= patience))
        video = piece is not None and bool(frames or (video and sounds[-1].time - sounds[0].time <= patience))
        while (sounds or frames) and (sounds or not audio) and (frames or not video):
            if sounds and (not frames or sounds[0].end - FRAME_LEAD < frames[0].time):
                heard = sounds[0].end
                yield sounds.popleft()
                continue
            frame = frames.popleft()
            yield frame._replace(end=frame.time)
            if heard < frame.time < (sounds[0].time if sounds else math.inf):
                yield MediaPiece(frame.time, frame.time)
            last_end = frame.end
    # In a file the picture may outlast the sound.
    if last_end > heard:
        yield MediaPiece(last_end, last_end)

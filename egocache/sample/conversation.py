"""An invented dinner conversation: who speaks when, and how it sounds from the wearer's glasses."""

from dataclasses import dataclass

import numpy as np

from egocache.datasets.easycom.inventory import FRAME_RATE, WEARER

RATE = 48_000
GUESTS = (3, 4, 6)
PITCH = {WEARER: 110.0, 3: 190.0, 4: 240.0, 6: 290.0}


@dataclass(frozen=True)
class Turn:
    speaker: int
    start: int  # in video frames, from 0
    stop: int
    addressee: int  # who speaks next


def invent_turns(random: np.random.Generator, frames: int) -> list[Turn]:
    """Lengths, pauses and overlaps near EasyCom's."""
    turns = []
    speaker = WEARER
    start = int(random.integers(2, 10))
    while start < frames:
        length = int(np.clip(random.lognormal(np.log(1.55), 0.8), 0.4, 8) * FRAME_RATE)
        following = int(random.choice([person for person in (WEARER, WEARER, *GUESTS) if person != speaker]))
        turns.append(Turn(speaker, start, start + length, following))
        overlap = random.random() < 0.25
        pause = -random.uniform(0.2, 0.6) * length if overlap else random.uniform(0.2, 1.6) * FRAME_RATE
        speaker = following
        start = start + length + int(pause)
    return turns


def synthesize(random: np.random.Generator, turns: list[Turn], frames: int) -> np.ndarray:
    """[samples, 6]. The wearer is nearest the microphones, and every voice falls as its turn ends."""
    a_frame = RATE // FRAME_RATE
    mix = np.zeros(frames * a_frame, np.float32)
    for turn in turns:
        time = np.arange((turn.stop - turn.start) * a_frame) / RATE
        pitch = PITCH[turn.speaker] * (1 - 0.25 * np.clip(1 - (time[-1] - time) / 0.6, 0, 1))
        phase = (np.cumsum(pitch) / RATE % 1 * 2 * np.pi).astype(np.float32)
        voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 9))
        syllables = 0.75 + 0.25 * np.sin(2 * np.pi * 4 * time)
        heard = mix[turn.start * a_frame : turn.stop * a_frame]
        heard += ((0.04 if turn.speaker == WEARER else 0.012) * voice * syllables)[: len(heard)]
    gains = np.array([0.8, 1.0, 0.8, 0.7, 0.5, 0.5], np.float32)
    return mix[:, None] * gains + 0.0005 * random.standard_normal((len(mix), len(gains)), np.float32)

"""A microphone's sound on its recording's clock, read 16 s at a time, and the mix of several."""

import math
import wave
from collections.abc import Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from egocache.media.audio import read_sound
from egocache.plan import SAMPLE_RATE
from egocache.preparing.levels import frame_power
from egocache.recordings import AudioSource
from egocache.voices.silero import FRAME

FRAMES_AT_ONCE = 500


class Lag(NamedTuple):
    """What happens at time t is found at t + start + drift * t."""

    start: float = 0.0
    drift: float = 0.0

    def at(self, time: float) -> float:
        return self.start + self.drift * time

    def then(self, other: "Lag") -> "Lag":
        return Lag(self.start + other.at(self.start), self.drift + other.drift * (1 + self.drift))

    def inverse(self) -> "Lag":
        return Lag(-self.start / (1 + self.drift), -self.drift / (1 + self.drift))


class Microphone(NamedTuple):
    person: str
    sources: tuple[AudioSource, ...]
    channel: int | None
    lag: Lag = Lag()  # from where its timestamps place it

    @property
    def start(self) -> float:
        first = self.sources[0]
        return (float(first.offset + first.start) - self.lag.start) / (1 + self.lag.drift)

    @property
    def end(self) -> Fraction:
        last = self.sources[-1]
        return (last.offset + last.end - Fraction(self.lag.start)) / (1 + Fraction(self.lag.drift))

    def earlier(self, seconds: float) -> "Microphone":
        return self._replace(lag=Lag(seconds).then(self.lag))


def files_of(microphones: Sequence[Microphone]) -> str:
    return ", ".join(dict.fromkeys(str(microphone.sources[0].path) for microphone in microphones))


def read_pieces(microphone: Microphone, duration: Fraction) -> Iterator[np.ndarray]:
    """The sound in whole frames. A drift is taken out by dropping or repeating single samples."""
    total = math.ceil(duration * SAMPLE_RATE / FRAME) * FRAME
    size = FRAMES_AT_ONCE * FRAME
    lag = microphone.lag
    held = np.zeros(0, np.float32)
    held_end = 0
    with closing(read_sound(microphone.sources, microphone.channel)) as blocks:
        for first in range(0, total, size):
            times = np.arange(first, min(first + size, total))
            places = np.rint(times * (1 + lag.drift) + lag.start * SAMPLE_RATE).astype(int)
            while held_end <= max(places[-1], 0):
                samples, _ = next(blocks)
                held = np.concatenate([held[-2 * size :], samples])
                held_end += len(samples)
            yield held[places.clip(min=0) - held_end] * (places >= 0)


def read_power(microphone: Microphone, duration: Fraction) -> np.ndarray:
    return np.concatenate([frame_power(piece) for piece in read_pieces(microphone, duration)])


def write_mix(path: Path, microphones: Sequence[Microphone]) -> None:
    """Write the microphones' mean as a WAV file."""
    duration = max(microphone.end for microphone in microphones)
    left = math.ceil(duration * SAMPLE_RATE)
    with path.open("wb") as file, wave.open(file, "wb") as mix:
        mix.setparams((1, 2, SAMPLE_RATE, left, "NONE", ""))
        sounds = [read_pieces(microphone, duration) for microphone in microphones]
        for pieces in zip(*sounds, strict=True):
            samples = np.mean(pieces, axis=0)[:left]
            mix.writeframes((samples.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
            left -= len(samples)

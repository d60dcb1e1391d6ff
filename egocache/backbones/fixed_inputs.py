"""The inputs that a user's function is tried on. Caches store its results for them, so they must never change.

The noise comes from a hash, because NumPy doesn't promise that a seed gives the same numbers in every version.
"""

import hashlib
import math

import numpy as np

from egocache.plan import SAMPLE_RATE, STEP_SAMPLES

STRONG_NOISE = "strong noise"  # every function must take this one. It may raise an error on the others.
CHANNEL_LAG = 701  # samples


def fixed_inputs(picture: tuple[int, int] | None, channels: int = 1, window: float = 1) -> dict[str, np.ndarray]:
    """Frames of that size, or else sounds. They grow louder, so a function that remembers its peak gives that away."""
    if picture:
        return _frames(*picture)
    sounds = _sounds()
    if window > 1:
        sounds["a whole window"] = np.resize(np.concatenate(list(sounds.values())), round(window * SAMPLE_RATE))[::-1]
    return {name: with_channels(sound, channels) for name, sound in sounds.items()}


def fixed_inputs_in_a_row(channels: int) -> dict[str, np.ndarray]:
    """For one instance of a class. Silence comes last, since its logarithm could spoil the state for all the rest."""
    sounds = fixed_inputs(None, channels)
    sounds["silence"] = sounds.pop("silence")
    return sounds


def with_channels(sound: np.ndarray, channels: int) -> np.ndarray:
    """A test sound as [samples, channels], unless there is one. Each further channel is later and fainter."""
    if channels == 1:
        return sound
    return np.stack([np.roll(sound, CHANNEL_LAG * number) / (1 + number) for number in range(channels)], 1)


def _random_bytes(name: str, *shape: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.uint8).reshape(shape)


def _sounds() -> dict[str, np.ndarray]:
    def noise(name: str, level: float) -> np.ndarray:
        return level * (_random_bytes(name, SAMPLE_RATE) / 127.5 - 1)

    time = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    pitch = 110 * time + 25 * time**2  # in cycles
    voice = np.zeros(SAMPLE_RATE)
    for harmonic in range(1, 25):
        gain = sum(1 / (1 + ((135 * harmonic - formant) / 120) ** 2) for formant in (600, 1200, 2500))
        voice += gain / harmonic * np.sin(2 * np.pi * harmonic * pitch)
    # Without a little noise, the empty bands of a log spectrum would hold nothing but the machine's rounding.
    sounds = {
        "silence": np.zeros(SAMPLE_RATE),
        "quiet noise": noise("quiet", 0.002),
        "a short noise": noise("short", 0.03)[:STEP_SAMPLES],
        "a voice-like buzz": 0.2 * voice * np.sin(3.5 * np.pi * time) ** 2 + noise("voice", 0.005),
        "a sweep": 0.3 * np.sin(2 * np.pi * (50 * time + 3900 * time**2)) + noise("sweep", 0.005),
        STRONG_NOISE: noise("loud", 0.9),
    }
    return {name: (np.round(sound * 2**15) / 2**15).astype(np.float32) for name, sound in sounds.items()}


def _frames(height: int, width: int) -> dict[str, np.ndarray]:
    rows, columns = np.indices((height, width))
    ramps = np.stack([200 * rows // height, 200 * columns // width, 200 * (rows + columns) // (height + width)], -1)
    patches = _random_bytes("patches", 9, 16, 3)[9 * rows // height, 16 * columns // width]
    frames = {
        "a black frame": np.zeros((height, width, 3)),
        "dim noise": _random_bytes("dim", height, width, 3) // 8,
        "colour ramps": ramps + _random_bytes("ramps", height, width, 3) // 32,
        "colour patches": patches,
        STRONG_NOISE: _random_bytes("loud", height, width, 3),
    }
    return {name: frame.astype(np.uint8) for name, frame in frames.items()}

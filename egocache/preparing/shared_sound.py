"""Where two microphones hold the same sound, by cross-correlation.

Every frequency of every moment is first brought to one level, so that a voice's faint leak counts as much as the voice.
That sound waits in a temporary file, so a long recording takes little more memory than a short one.
"""

import itertools
import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from fractions import Fraction
from typing import IO, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from egocache.plan import SAMPLE_RATE
from egocache.preparing.levels import frame_power, levels_over_noise
from egocache.preparing.mixing import Microphone, read_pieces
from egocache.preparing.silero import FRAME, FRAME_SECONDS

THINNING = 4  # only what lies under 2 kHz is compared
RATE = SAMPLE_RATE // THINNING
THIN_FRAME = FRAME // THINNING
LOWEST_BIN = 4  # under 125 Hz there is mostly hum, which is the same in any two recordings
WINDOW = 128  # frames compared at a time, so 4 s
MAX_WINDOWS = 60  # spread over the recording
REACH = 120  # seconds of lag that are searched, either way
CLEAR = 8  # standard deviations; chance reaches about 6
MAX_MATCHES = 4  # in a window
SAME_LAG = 0.04  # seconds; sound crosses a room in less
LOUDER_DB = 3
CHUNK = RATE // 4  # lags whose correlations share a standard deviation


class Match(NamedTuple):
    """Sound of a pair's first microphone that the second holds too. The last three are in standard deviations."""

    time: float  # in the first
    lag: float  # how much later the second holds it
    strength: float
    from_first: float  # counting only the frames in which the first is the louder
    from_second: float


def find_matches(microphones: Sequence[Microphone]) -> dict[tuple[int, int], list[Match]]:
    """For each pair of microphones, by their places in the list."""
    duration = max(microphone.end for microphone in microphones)
    pairs = list(itertools.combinations(range(len(microphones)), 2))
    matches: dict[tuple[int, int], list[Match]] = {pair: [] for pair in pairs}
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in microphones]
        powers = [_store(microphone, duration, file) for microphone, file in zip(microphones, files, strict=True)]
        frames = len(powers[0])
        reach = min(frames, round(REACH / FRAME_SECONDS))
        levels = np.pad(levels_over_noise(powers), ((0, 0), (reach, reach + WINDOW)))
        count = min(MAX_WINDOWS, math.ceil(2 * frames / WINDOW))
        for start in np.unique(np.linspace(0, max(0, frames - WINDOW), count).astype(int)).tolist():
            sounds = [_load(file, start - reach, WINDOW + 2 * reach) for file in files]
            around = _Surroundings(sounds, levels[:, start : start + WINDOW + 2 * reach], reach)
            for pair in pairs:
                matches[pair] += around.matches(*pair, time=(start + WINDOW / 2) * FRAME_SECONDS)
    return matches


class _Surroundings:
    """One window of every microphone, with `reach` frames before and after it."""

    def __init__(self, sounds: list[np.ndarray], levels: np.ndarray, reach: int) -> None:
        self._sounds = sounds
        self._levels = levels
        self._reach = reach
        self._windows = [sound[reach * THIN_FRAME :][: WINDOW * THIN_FRAME] for sound in sounds]
        self._size = fft.next_fast_len(len(sounds[0]), real=True)
        self._spectra = {place: fft.rfft(sounds[place], self._size) for place in range(1, len(sounds))}
        self._window_spectra = [fft.rfft(window, self._size).conj() for window in self._windows[:-1]]

    def matches(self, first: int, second: int, time: float) -> list[Match]:
        window = self._windows[first]
        lags = 2 * self._reach * THIN_FRAME
        sums = fft.irfft(self._spectra[second] * self._window_spectra[first], self._size)[:lags]
        strengths = _standardised(sums)
        matches = []
        for _ in range(MAX_MATCHES):
            place = int(strengths.argmax())
            strength = float(strengths[place])
            if strength < CLEAR:
                break
            near = round(2 * SAME_LAG * RATE)
            strengths[max(0, place - near) : place + near] = 0
            products = window * self._sounds[second][place:][: len(window)] * np.sign(sums[place])
            by_frame = products.reshape(WINDOW, -1).sum(axis=1) * strength / abs(sums[place])
            own = self._levels[first, self._reach :][:WINDOW]
            louder = own - self._levels[second, round(place / THIN_FRAME) :][:WINDOW]
            lag = place / RATE - self._reach * FRAME_SECONDS
            sides = [_share(by_frame, side) for side in (louder > LOUDER_DB, louder < -LOUDER_DB)]
            matches.append(Match(time, lag, strength, *sides))
        return matches


def _standardised(sums: np.ndarray) -> np.ndarray:
    """Two voices of one pitch match at many lags close together, so each lag is held against its neighbours."""
    chunks = np.abs(np.pad(sums, (0, -len(sums) % CHUNK), "reflect")).reshape(-1, CHUNK)
    spread = chunks.mean(axis=1) * math.sqrt(math.pi / 2)
    spread = sliding_window_view(np.pad(spread, 1, "edge"), 3).mean(axis=1)
    least = max(spread.max() / 2, 1)  # where little sound overlaps, chance has a longer tail
    return (chunks / np.maximum(spread, least)[:, None]).ravel()[: len(sums)]


def _share(by_frame: np.ndarray, chosen: np.ndarray) -> float:
    return float(by_frame[chosen].sum() * math.sqrt(WINDOW / max(1, int(chosen.sum()))))


def _store(microphone: Microphone, duration: Fraction, file: IO[bytes]) -> np.ndarray:
    """Write the microphone's levelled sound, and return the power of its frames."""
    powers = []
    for piece in read_pieces(microphone, duration):
        powers.append(frame_power(piece))
        file.write(_levelled(piece).tobytes())
    return np.concatenate(powers)


def _load(file: IO[bytes], first_frame: int, frames: int) -> np.ndarray:
    sound = np.zeros(frames * THIN_FRAME, np.float32)
    before = max(0, -first_frame) * THIN_FRAME
    file.seek(max(0, first_frame) * THIN_FRAME)
    stored = np.frombuffer(file.read(len(sound) - before), np.int8)
    sound[before : before + len(stored)] = stored
    return sound


def _levelled(piece: np.ndarray) -> np.ndarray:
    """The sound at RATE, with only the phases of its short-time spectrum kept."""
    hop = FRAME // 2
    frames = sliding_window_view(np.pad(piece, hop, "edge"), FRAME)[::hop]
    spectra = fft.rfft((frames - frames[:, :1]) * np.hanning(FRAME).astype(np.float32))[:, : THIN_FRAME // 2]
    spectra[:, :LOWEST_BIN] = 0
    thin = fft.irfft(spectra / (np.abs(spectra) + 1e-12), THIN_FRAME) * np.hanning(THIN_FRAME)
    joined = thin[:-1, THIN_FRAME // 2 :] + thin[1:, : THIN_FRAME // 2]
    return (256 * joined.ravel()).round().clip(-127, 127).astype(np.int8)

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
from egocache.voices.silero import FRAME, FRAME_SECONDS

THINNING = 4  # only what lies under 2 kHz is compared
RATE = SAMPLE_RATE // THINNING
THIN_FRAME = FRAME // THINNING
LOWEST_BIN = 4  # under 125 Hz there is mostly hum, which is the same in any two recordings
WINDOW = 128  # frames compared at a time, so 4 s
MAX_WINDOWS = 60  # spread over the recording
REACH = 120  # seconds of lag that are searched, either way
MAX_DRIFT = 0.01
DRIFTS = np.linspace(-MAX_DRIFT, MAX_DRIFT, 81)
DRIFT_REACH = 6  # seconds of lag that are searched at each of them
DRIFT_WINDOWS = 8
FINER = 8  # times the rate, at which a window is stretched
CLEAR = 8  # standard deviations; chance reaches about 6
FEWEST_FRAMES = 16  # over which a match must be spread, since any click matches any other
MAX_MATCHES = 4  # in a window
SAME_LAG = 0.04  # seconds; sound crosses a room in less
LOUDER_DB = 8  # by which a voice is louder in its own microphone
OWN_DB = 20  # a person's own voice is this close to their microphone's loudest
CHUNK = RATE // 4  # lags whose correlations share a standard deviation


class Side(NamedTuple):
    """What the frames in which one wearer speaks add to a match."""

    total: float  # each frame adds its own correlation, in standard deviations
    frames: int


class Match(NamedTuple):
    """Sound of a pair's first microphone that the second holds too."""

    time: float  # in the first
    lag: float  # how much later the second holds it
    strength: float  # in standard deviations
    sides: tuple[Side, Side]


def find_matches(microphones: Sequence[Microphone]) -> dict[tuple[int, int], list[Match]]:
    """For each pair of microphones, by their places in the list."""
    duration = max(microphone.end for microphone in microphones)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in microphones]
        powers = [_store(microphone, duration, file) for microphone, file in zip(microphones, files, strict=True)]
        sounds = _Sounds(files, levels_over_noise(powers))
        return {pair: sounds.matches(*pair) for pair in itertools.combinations(range(len(files)), 2)}


class _Sounds:
    """The microphones' levelled sound. Places and lengths are in frames."""

    def __init__(self, files: Sequence[IO[bytes]], levels: np.ndarray) -> None:
        self._files = files
        self._levels = levels
        self._is_own = levels > np.percentile(levels, 99, axis=1, keepdims=True) - OWN_DB
        self._frames = levels.shape[1]

    def matches(self, first: int, second: int) -> list[Match]:
        starts = _spread(self._frames, MAX_WINDOWS)
        found = [self._in_window(first, second, start, 0) for start in starts]
        if sum(map(bool, found)) < len(found) / 2:
            drift = self._find_drift(first, second)
            if drift:
                found = [self._in_window(first, second, start, drift) for start in starts]
        return list(itertools.chain(*found))

    def _find_drift(self, first: int, second: int) -> float:
        """A fast drift blurs a match within one window. This is the speed at which the first minutes match best."""
        reach = min(self._frames, round(DRIFT_REACH / FRAME_SECONDS))
        scores = np.zeros(len(DRIFTS))
        for start in _spread(min(self._frames, 20 * reach), DRIFT_WINDOWS):
            windows = _stretched(_load(self._files[first], start, WINDOW), DRIFTS)
            sums = _correlate(windows, _load(self._files[second], start - reach, WINDOW + 2 * reach))
            strengths = np.array([_standardised(row).max() for row in sums])
            scores += strengths * (strengths > CLEAR)
        return float(DRIFTS[scores.argmax()]) if scores.any() else 0.0

    def _in_window(self, first: int, second: int, start: int, drift: float) -> list[Match]:
        reach = min(self._frames, round(REACH / FRAME_SECONDS))
        window = _stretched(_load(self._files[first], start, WINDOW), np.array([drift]))[0]
        around = _load(self._files[second], start - reach, WINDOW + 2 * reach)
        sums = _correlate(window, around)
        strengths = _standardised(sums)
        matches = []
        for _ in range(MAX_MATCHES):
            place = int(strengths.argmax())
            strength = float(strengths[place])
            if strength < CLEAR:
                break
            near = round(2 * SAME_LAG * RATE)
            strengths[max(0, place - near) : place + near] = 0
            products = window * around[place : place + len(window)]
            by_frame = products.reshape(WINDOW, -1).sum(axis=1) * strength * math.sqrt(WINDOW) / sums[place]
            if by_frame.sum() ** 2 < FEWEST_FRAMES * (by_frame**2).sum():
                continue
            lag = place / THIN_FRAME - reach
            sides = self._sides(first, second, start, round(lag), by_frame)
            matches.append(Match((start + WINDOW / 2) * FRAME_SECONDS, lag * FRAME_SECONDS, strength, sides))
        return matches

    def _sides(self, first: int, second: int, start: int, lag: int, by_frame: np.ndarray) -> tuple[Side, Side]:
        frames = start + np.arange(WINDOW)
        here = first, frames.clip(0, self._frames - 1)
        there = second, (frames + lag).clip(0, self._frames - 1)
        louder = self._levels[here] - self._levels[there]
        firsts = by_frame[self._is_own[here] & (louder > LOUDER_DB)]
        seconds = by_frame[self._is_own[there] & (louder < -LOUDER_DB)]
        return Side(float(firsts.sum()), len(firsts)), Side(float(seconds.sum()), len(seconds))


def _spread(frames: int, most: int) -> list[int]:
    """The starts of windows that overlap by about half at most."""
    count = min(most, math.ceil(2 * frames / WINDOW))
    return sorted({int(start) for start in np.linspace(0, max(0, frames - WINDOW), count)})


def _stretched(window: np.ndarray, drifts: np.ndarray) -> np.ndarray:
    """[drifts, samples] of the window, slowed about its middle."""
    fine = FINER * fft.irfft(fft.rfft(window), FINER * len(window))
    middle = len(window) / 2
    places = middle + (np.arange(len(window)) - middle) / (1 + drifts[:, None])
    return fine.take(np.rint(FINER * places).astype(int), mode="wrap")


def _correlate(windows: np.ndarray, around: np.ndarray) -> np.ndarray:
    size = fft.next_fast_len(len(around), real=True)
    sums = fft.irfft(fft.rfft(around, size) * fft.rfft(windows, size).conj(), size)
    return sums[..., : len(around) - windows.shape[-1]]


def _standardised(sums: np.ndarray) -> np.ndarray:
    """Two voices of one pitch match at many lags close together, so each lag is held against its neighbours."""
    chunks = np.abs(np.pad(sums, (0, -len(sums) % CHUNK), "reflect")).reshape(-1, CHUNK)
    spread = chunks.mean(axis=1) * math.sqrt(math.pi / 2)
    spread = sliding_window_view(np.pad(spread, 1, "edge"), 3).mean(axis=1)
    least = max(spread.max() / 2, 1)  # where little sound overlaps, chance has a longer tail
    return (chunks / np.maximum(spread, least)[:, None]).ravel()[: len(sums)]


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

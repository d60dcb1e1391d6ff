"""One channel as it arrives: the power in its bands, its noise and its loudness, and whether Silero hears a voice."""

from collections import deque

import numpy as np

from egocache.plan import SAMPLE_RATE, STEP_SAMPLES, STEPS_PER_SECOND
from egocache.voices.silero import CONTEXT, FRAME, LOUDEST_DB, Memory, Silero

# Silero's own 32 ms don't divide a step. Six frames with their context cover one, and the last ends at the cutoff.
FRAMES = 6
HOP = STEP_SAMPLES / FRAMES
WINDOW = CONTEXT + FRAME
KEPT_STEPS = 5

BANDS = 12
LOWEST_HZ = 150  # hum and the puffs of breath lie below
HIGHEST_HZ = 3600  # a telephone carries no more

SILENCE = 1e-16
NOISE_STEPS = 5 * STEPS_PER_SECOND  # even a fluent speaker pauses within this time
LOUD_STEPS = 60 * STEPS_PER_SECOND
KNOCKS = 0.03  # the share of steps that may be louder than speech
HEADROOM_DB = 25  # the gain never lifts the noise closer than this to the level of speech
DEEPEST_DB = 50  # digital silence counts as a noise this far under the level of speech
SYLLABLE_DB = 20  # a syllable is at most this far under a loud one
OVER_NOISE_DB = 12  # and at least this far over the noise

_ENDS = np.round(HOP * np.arange(1 - FRAMES, 1)).astype(int)
_WINDOWS = _ENDS[:, None] + np.arange(-WINDOW, 0)  # counted back from the cutoff
_TAPER = np.hanning(WINDOW)
_POWER_SCALE = 2 / WINDOW / (_TAPER @ _TAPER)
_EDGES = np.round(np.geomspace(LOWEST_HZ, HIGHEST_HZ, BANDS + 1) * WINDOW / SAMPLE_RATE).astype(int)
_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2
_BANDS_TO_BINS = np.array([np.interp(np.arange(WINDOW // 2 + 1), _CENTRES, band) for band in np.eye(BANDS)])


def ratio(decibels: float) -> float:
    return 10 ** (decibels / 10)


class Channel:
    """After each `take`, the attributes describe the sound up to the end of that step."""

    def __init__(self, silero: Silero) -> None:
        self._silero = silero
        self._memory = Memory()
        self._frames = np.zeros((FRAMES, WINDOW))
        self._quietest = np.full((NOISE_STEPS, BANDS), np.inf)
        self._loudest: deque[float] = deque(maxlen=LOUD_STEPS)
        self._power = np.full((KEPT_STEPS * FRAMES, BANDS), SILENCE)
        self.samples = np.zeros(KEPT_STEPS * STEP_SAMPLES, np.float32)
        self.noise = np.full(BANDS, SILENCE)
        self.loud = SILENCE  # the power of a loud syllable

    def take(self, step: np.ndarray) -> None:
        self.samples = np.concatenate([self.samples[STEP_SAMPLES:], step])
        frames = self.samples[_WINDOWS].astype(float)
        self._frames = frames - frames.mean(1, keepdims=True)  # a recorder may add a constant
        spectra = np.abs(np.fft.rfft(self._frames * _TAPER)[:, : _EDGES[-1]]) ** 2
        power = _POWER_SCALE * np.add.reduceat(spectra, _EDGES[:-1], axis=1) + SILENCE
        self._power = np.concatenate([self._power[FRAMES:], power])

        self._loudest.append(float(power.sum(1).max()))
        self.loud = sorted(self._loudest, reverse=True)[int(KNOCKS * len(self._loudest))]
        quieter_half = np.sort(power, axis=0)[: FRAMES // 2]
        self._quietest = np.vstack([self._quietest[1:], quieter_half.mean(0)])
        self.noise = np.maximum(self._quietest.min(0), self.loud / ratio(DEEPEST_DB) / BANDS)

    def power(self, delay: int = 0) -> np.ndarray:
        """[frames, bands] of the step that ended so many frames before the cutoff."""
        stop = len(self._power) - delay
        return self._power[stop - FRAMES : stop]

    def has_syllable(self, delay: int) -> bool:
        """Whether that step is loud enough to learn from."""
        least = self.loud / ratio(SYLLABLE_DB)
        if len(self._loudest) > STEPS_PER_SECOND:  # sound that starts in a word has not shown its noise before then
            least = max(least, self.noise.sum() * ratio(OVER_NOISE_DB))
        return bool(self.power(delay).sum(1).mean() > least)

    def chances(self, kept: np.ndarray, faintest: float) -> np.ndarray:
        """The chance of a voice in each frame of the last step, once each band is turned down to the power `kept`.

        Silero remembers what it hears, so call this once a step.
        """
        gains = np.sqrt(kept / self.power()) @ _BANDS_TO_BINS
        frames = np.fft.irfft(np.fft.rfft(self._frames) * gains)
        speech = max(self.loud, self._loudest[-1], max(self.noise.sum(), faintest) * ratio(HEADROOM_DB))
        chances, self._memory = self._silero.judge(frames * np.sqrt(ratio(LOUDEST_DB) / speech), self._memory)
        return chances

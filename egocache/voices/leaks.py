"""How much of one channel's sound turns up in another, and how late, as learnt from the sound so far."""

from collections import deque
from statistics import median_low
from typing import NamedTuple

import numpy as np

from egocache.plan import SAMPLE_RATE, STEP_SAMPLES
from egocache.voices.channel import BANDS, HIGHEST_HZ, HOP, LOWEST_HZ, Channel, ratio

LONGEST_LAG = SAMPLE_RATE // 2  # of an echo, in samples
SIDE_BY_SIDE = SAMPLE_RATE // 1000  # the longest lag between two microphones of one device
CLEAR = 7  # standard deviations; a correlation this strong is no accident
PROOF = 2  # clear matches, after which a leak may be of any strength
FIRST_DB = 8  # having a sound first counts as much as having it this much louder, and twice that against an echo
REMEMBERED = 25  # of the steps that were learnt from
QUANTILE = 0.25  # of those steps' leaks is believed, since the listener spoke too in some
CLEAR_QUANTILE = 0.5  # but seldom in those with a clear match
UNCLEAR_DB = 15  # a leak that the correlation doesn't show is at least this faint
ROUND_TRIP_DB = 24  # the least by which both ways together turn a sound down
MARGIN_DB = 6  # by which a sound must exceed the leak that is expected
DISTANT_DB = 25  # in a shared room, a voice this far under the source's belongs to someone further off
DECAY_DB = 3  # by which a room's reverberation fades in a frame
DECAY_FRAMES = 6
ALIKE_DB = 5  # two channels hear a sound alike if it stands about as far over the noise of each
ALIKE_SHARE = 0.7  # of the remembered steps
ALIKE_STEPS = 8  # that must have been heard before the user is told

_SIZE = 12_288  # of the transforms, which hold a step and the longest lag
_BINS = slice(LOWEST_HZ * _SIZE // SAMPLE_RATE, HIGHEST_HZ * _SIZE // SAMPLE_RATE)
_FADE = np.hanning(320)[:160].astype(np.float32)


class Match(NamedTuple):
    """The peak of the correlation between the listener's last step and the source's recent sound."""

    strength: float  # in standard deviations
    lag: int  # in samples


class Leak:
    """The way from a source to a listener: through the air, a wire or a loudspeaker."""

    def __init__(self, source: Channel, listener: Channel) -> None:
        self.source = source
        self.listener = listener
        self.lag = 0
        self._lags: deque[int] = deque(maxlen=REMEMBERED)
        # The listener's power over the source's, in the steps with a clear match and in all of them.
        # Once the leak is proved only the former count, so a muted listener can't teach that nothing leaks.
        self._clear: deque[np.ndarray] = deque(maxlen=REMEMBERED)
        self._any: deque[np.ndarray] = deque(maxlen=REMEMBERED)
        self._learnt = np.zeros(BANDS)
        self._ceiling = np.inf

    @property
    def noise_ratio(self) -> float:
        return float(self.listener.noise.sum() / self.source.noise.sum())

    @property
    def balance(self) -> float:
        """A guess at the listener's gain over the source's. Unequal noise may be due to the gains, or to the rooms."""
        return self.noise_ratio**0.5

    @property
    def _is_proved(self) -> bool:
        return len(self._clear) >= PROOF

    def match(self) -> Match:
        """Every frequency counts alike (GCC-PHAT; Knapp and Carter 1976), so the gains don't matter."""
        said = _phases(self.source.samples[-STEP_SAMPLES - LONGEST_LAG :])
        heard = _phases(self.listener.samples[-STEP_SAMPLES:])
        spectrum = np.zeros(_SIZE // 4 + 1, np.complex64)  # half the sample rate holds all these frequencies
        spectrum[_BINS] = said * heard.conj()
        by_lag = np.abs(np.fft.irfft(spectrum)[LONGEST_LAG // 2 :: -1])
        spread = float(np.sqrt(np.square(by_lag).mean()))
        return Match(float(by_lag.max()) / spread if spread else 0, 2 * int(by_lag.argmax()))

    def learn(self, lag: int | None) -> None:
        """Take a step in which the source spoke. `lag` is that of its match, if the match was clear."""
        if lag is not None:
            self._lags.append(lag)
            self.lag = median_low(self._lags)
        gains = self.listener.power().sum(0) / self._arriving().sum(0)
        self._any.append(gains)
        if lag is not None:
            self._clear.append(gains)
        known = self._clear if self._is_proved else self._any
        quantile = CLEAR_QUANTILE if self._is_proved else QUANTILE
        self._learnt = np.sort(known, axis=0)[int(quantile * len(known))]

    def limit_by(self, back: "Leak") -> None:
        """A sound that went there and back would have faded, so the better known way limits the other."""
        is_better_known = back._is_proved and len(back._clear) > len(self._clear)
        self._ceiling = 1 / ratio(ROUND_TRIP_DB) / _middle(back._learnt) if is_better_known else np.inf

    def most(self) -> np.ndarray:
        """The most power that it can have brought to the listener in the last step, [frames, bands]."""
        return self._arriving() * self._gains() * ratio(MARGIN_DB)

    def faintest(self) -> float:
        """The least power of a voice that is close to the listener. Where nothing leaks, any voice is."""
        leaked = _middle(self._gains()) * ratio(MARGIN_DB)
        return self.source.loud * min(leaked, self.balance / ratio(DISTANT_DB))

    def _gains(self) -> np.ndarray:
        gains = np.minimum(self._learnt, self._ceiling)
        if self._is_proved:
            return gains
        balance = max(self.balance, self.listener.loud / self.source.loud)
        return np.minimum(gains, balance / ratio(UNCLEAR_DB))

    def _arriving(self) -> np.ndarray:
        """The source's power, delayed and drawn out as a room would."""
        delay, part = divmod(self.lag / HOP, 1)
        fading = [
            self.source.power(int(delay) + age) / ratio(DECAY_DB * max(0, age - part)) for age in range(DECAY_FRAMES)
        ]
        return np.max(fading, axis=0)


class Pair:
    """The wearer's channel and one other, with the leak each way."""

    def __init__(self, wearer: Channel, other: Channel) -> None:
        self.outward = Leak(wearer, other)
        self.inward = Leak(other, wearer)
        self._alike: deque[bool] = deque(maxlen=REMEMBERED)
        self.was_long_alike = False

    @property
    def is_alike(self) -> bool:
        """Whether the two hear every voice alike, and so can't tell whose it is."""
        return sum(self._alike) > ALIKE_SHARE * len(self._alike)

    def learn(self) -> None:
        """Decide which of the two is the source of the last step's sound, and learn that way's leak."""
        matches = {way: way.match() for way in (self.outward, self.inward)}
        is_clear = any(match.strength > CLEAR for match in matches.values())
        back, leak = sorted(matches, key=lambda way: matches[way].strength if is_clear else way.lag)
        lag = matches[leak].lag if is_clear else leak.lag
        delay = round(lag / HOP)
        louder = leak.source.power(delay).sum() / leak.listener.power().sum()
        lead = louder * leak.balance
        is_alike = _is_within(louder * leak.noise_ratio, ALIKE_DB) and _is_within(louder, 2 * ALIKE_DB)
        if is_clear and lag > SIDE_BY_SIDE:
            lead *= ratio(2 * FIRST_DB if lag > HOP else FIRST_DB)
            is_alike = False
        if lead < 1:
            leak = back
            is_clear = is_clear and lag <= SIDE_BY_SIDE  # or the match is no sign of the way back
            lag = delay = 0
        if not leak.source.has_syllable(delay):
            return
        leak.learn(lag if is_clear else None)
        self.outward.limit_by(self.inward)
        self.inward.limit_by(self.outward)
        if is_clear or not is_alike:  # equal levels alone could be two people at once
            self._alike.append(is_alike)
            self.was_long_alike |= self.is_alike and len(self._alike) >= ALIKE_STEPS


def _middle(gains: np.ndarray) -> float:
    return float(np.sort(gains)[BANDS // 2])


def _is_within(power_ratio: float, decibels: float) -> bool:
    return bool(ratio(-decibels) < power_ratio < ratio(decibels))


def _phases(samples: np.ndarray) -> np.ndarray:
    """The ends are faded, or two sounds that are cut at the same moment would seem to match."""
    faded = samples - samples.mean()
    faded[: len(_FADE)] *= _FADE
    faded[-len(_FADE) :] *= _FADE[::-1]
    spectrum = np.fft.rfft(faded, _SIZE)[_BINS]
    return spectrum / (np.abs(spectrum) + 1e-20)

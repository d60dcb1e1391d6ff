"""The share of each step in which the wearer, and anyone else, spoke. It sees one step at a time."""

from collections.abc import Sequence

import numpy as np

from egocache.plan import STEP_SAMPLES
from egocache.voices.channel import FRAMES, OVER_NOISE_DB, SYLLABLE_DB, Channel, ratio
from egocache.voices.leaks import Leak, Pair
from egocache.voices.silero import Silero

# A frame has sound of the channel's own if, without the leaks, it keeps this much of its power and is in these bounds.
OWN_SHARE = 0.15
NOISE_DB = 3  # over the noise
RANGE_DB = 35  # under a loud syllable
OWN_FRAMES = 6  # a voice counts for so long after such a frame
DOUBT = (0.1, 0.3)  # between these chances of a voice, a frame counts in part
SUSTAIN_FRAMES = 15  # loud sound this soon after a voice is still that voice, as in a long vowel or a laugh
FADE = (1, 0.75, 0.5, 0.25)  # speech fades over these frames, so that the closure before a consonant is no pause


class Recent:
    """The greatest of a series' last few values, which are weighted from the newest back."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = np.array(weights)
        self._values = np.zeros(len(weights) - 1 + FRAMES)
        self._places = np.arange(-FRAMES, 0)[:, None] - np.arange(len(weights))

    def __call__(self, step: np.ndarray) -> np.ndarray:
        self._values = np.concatenate([self._values[FRAMES:], step])
        return (self._values[self._places] * self._weights).max(1)


class Speaker:
    """The person at one channel."""

    def __init__(self, silero: Silero) -> None:
        self.channel = Channel(silero)
        self._had_own_sound = Recent([1] * OWN_FRAMES)
        self._had_voice = Recent([1] * SUSTAIN_FRAMES)
        self._fading = Recent(FADE)

    def speaking(self, leaks: Sequence[Leak]) -> np.ndarray:
        """From 0 to 1 for each frame of the last step. Silero hears the channel without what has leaked into it."""
        channel = self.channel
        power = channel.power()
        left = np.maximum(power - sum(leak.most() for leak in leaks), 0)
        faintest = max((leak.faintest() for leak in leaks), default=0)
        chances = channel.chances(np.maximum(left, np.minimum(power, channel.noise)), faintest)

        least = max(channel.noise.sum() * ratio(NOISE_DB), channel.loud / ratio(RANGE_DB), faintest)
        is_own = left.sum(1) > np.maximum(least, OWN_SHARE * power.sum(1))
        is_loud = left.sum(1) > max(channel.loud / ratio(SYLLABLE_DB), channel.noise.sum() * ratio(OVER_NOISE_DB))
        voice = np.interp(chances, DOUBT, (0, 1)) * self._had_own_sound(is_own)
        sustained = self._had_voice(voice) * (is_own & is_loud)
        return self._fading(np.maximum(voice, sustained))


class Detector:
    """All that is remembered of one recording. The first channel is the wearer's, unless it is the only one."""

    def __init__(self, silero: Silero) -> None:
        self._silero = silero
        self._speakers: list[Speaker] = []  # the first sound shows how many there are
        self._pairs: list[Pair] = []

    @property
    def hears_alike(self) -> bool:
        """Whether it has heard enough to say that the wearer's channel can't be told from some other."""
        return any(pair.was_long_alike for pair in self._pairs)

    @property
    def is_one_microphone(self) -> bool:
        """Whether every other channel has lately heard the same as the wearer's."""
        return all(pair.is_alike for pair in self._pairs)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """The next whole steps of sound to [steps, 2], or to [steps, 1] for anyone's speech in a single channel."""
        if not self._speakers:
            self._speakers = [Speaker(self._silero) for _ in np.atleast_1d(samples[0])]
            wearer, *others = self._speakers
            self._pairs = [Pair(wearer.channel, other.channel) for other in others]
        steps = samples.reshape(-1, STEP_SAMPLES, len(self._speakers))
        return np.array([self._step(step) for step in steps], np.float32)

    def _step(self, step: np.ndarray) -> list[float]:
        for speaker, samples in zip(self._speakers, step.T, strict=True):
            speaker.channel.take(samples)
        for pair in self._pairs:
            pair.learn()
        first, *rest = self._speakers
        wearer = first.speaking([pair.inward for pair in self._pairs if not pair.is_alike])
        if not rest:
            return [wearer.mean()]
        # Where two channels hear alike, either person may be the speaker, so each side gets half.
        others = [
            speaker.speaking([]) / 2 if pair.is_alike else speaker.speaking([pair.outward])
            for speaker, pair in zip(rest, self._pairs, strict=True)
        ]
        if any(pair.is_alike for pair in self._pairs):
            wearer /= 2
        return [wearer.mean(), np.max(others, axis=0).mean()]

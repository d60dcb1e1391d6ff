"""What one file's sound loses on its way to the model. A little is announced, and more is a fault."""

from fractions import Fraction

import numpy as np

from egocache.errors import log
from egocache.media.probe import MAX_DAMAGE
from egocache.recordings import AudioSource, MediaError
from egocache.wording import counted

MIN_HOLE = Fraction(1, 10)  # a shorter one, in a sound file, is only the jitter of its timestamps
GAPLESS = ("wav", "aiff", "flac", "mp3", "aac", "ogg")  # these can't record a pause, so a hole in them is damage
CANCELLED = 0.1  # of the power that the mean of unrelated channels has


class SoundLosses:
    """Places are samples from the start of the recording."""

    def __init__(self, source: AudioSource, channel: int | None) -> None:
        self._source, self._channel = source, channel
        self._holes: list[tuple[int, int]] = []
        self._power = self._power_apart = 0.0

    def hole(self, start: int, stop: int, damaged: bool) -> None:
        source, length = self._source, Fraction(stop - start, self._source.rate)
        if (damaged or source.container in GAPLESS) and length > MAX_DAMAGE:
            span = f"{self._time(start)} to {self._time(stop)} s"
            raise MediaError(f"{source.path}: is truncated or corrupt: its sound from {span} can't be decoded")
        if length >= MIN_HOLE or (damaged and length > 0):
            self._holes.append((start, stop))

    def hear(self, planes: np.ndarray, mixed: np.ndarray) -> None:
        """`planes` are the channels that went into `mixed`."""
        self._power += _power(mixed)
        self._power_apart += _power(planes) / len(planes) ** 2

    def announce(self) -> None:
        path, holes = self._source.path, self._holes
        if holes:
            lost = sum(stop - start for start, stop in holes) / self._source.rate
            log.warning(
                f"{path}: {lost:.2f} s of its sound are missing or damaged, in {counted(len(holes), 'place')} from "
                f"{self._time(holes[0][0])} s on. The model hears silence there, marked invalid"
            )
        if not self._power_apart:
            which = f"channel {self._channel}" if self._channel else "its sound"
            log.warning(f"{path}: {which} is digital silence throughout; is it the right file, track and channel?")
        elif self._power < CANCELLED * self._power_apart:
            log.warning(
                f"{path}: its channels cancel in their mean, so the model hears almost nothing. "
                "Choose one with the manifest's `channel` column or --channel"
            )

    def _time(self, place: int) -> str:
        """The time of a sample within its file, as a player shows it."""
        source = self._source
        return f"{max(0, place / source.rate - source.offset - source.start):.1f}"


def _power(samples: np.ndarray) -> float:
    flat = samples.ravel("K")
    return float(np.einsum("i,i", flat, flat))

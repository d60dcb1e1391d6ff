"""What microphones give, PCM bytes or arrays with a channel axis, as floats of the chosen channels."""

from collections.abc import Callable
from fractions import Fraction
from numbers import Integral
from typing import Any

import numpy as np

from egocache.channels import (
    MAX_CHANNELS,
    Channel,
    as_channel,
    channel_numbers,
    count_channels,
    in_stored_order,
    sound_shape,
)
from egocache.errors import EgocacheError, log
from egocache.media.audio import MAX_AMPLITUDE, as_samples, chosen_planes
from egocache.terminal.wording import counted

# The bytes in a sample, and the type that holds it. As in FFmpeg, 24 bits fill the top of 32.
PCM = {"int16": (2, "<i2"), "int24": (3, "<i4"), "int32": (4, "<i4"), "float32": (4, "<f4"), "uint8": (1, "u1")}
MAX_PEAK = 8  # 18 dB over full scale. A decoder's overshoot or too much gain stays well below it.
FEW_LEVELS = 3  # a square wave with pauses has no more
ChannelChoice = Channel | Callable[[int], Channel]  # a function is told how many channels the sound has


class DecodedSound(np.ndarray):
    """Samples that FFmpeg decoded. An extraction takes those at any scale, and one bad packet must not end a stream."""


class Microphone:
    """Takes one source's sound in pieces. A piece that is refused changes nothing.

    `heard` is how many channels the streams hear. If that is several and none are chosen, the sound is taken as it is.
    If they have `sides`, any number from two up will do for several, until `settle` is called.
    """

    def __init__(
        self, channels: int | None, channel: ChannelChoice, pcm: str, heard: int = 1, sides: bool = False
    ) -> None:
        if channels is not None and not (isinstance(channels, Integral) and 1 <= channels <= MAX_CHANNELS):
            raise EgocacheError(f"channels={channels!r}: give a whole number from 1 to {MAX_CHANNELS}")
        self._heard = heard
        self._has_sides = sides
        self._takes_any_count = sides and heard > 1
        if channel is not None and not callable(channel):
            channel = as_channel(channel, "channel")
            self._check_choice(channel, channels or MAX_CHANNELS)
        if self._takes_any_count:  # so that silence before the first sound has as many channels as the sound will
            choice = channel(channels) if callable(channel) and channels else channel
            self._heard = len(choice) if isinstance(choice, tuple) else max(heard, channels or 1)
        if pcm not in PCM:
            raise EgocacheError(f"pcm={pcm!r}: choose from {', '.join(PCM)}")
        self.channels: int | None = channels
        self._channel: ChannelChoice = channel
        (self._width, self._type) = PCM[pcm]
        self._interleaved = channels or 1  # the channels in a piece that has no axis for them
        self._axis: int | None = None  # the channels' axis. It is kept, since a short piece doesn't show it.
        self._rest = b""
        self._warned = False

    @property
    def begun(self) -> Fraction:
        """How much of the next sample has already come."""
        return Fraction(len(self._rest), self._width * self._interleaved)

    def settle(self) -> None:
        """The streams have begun to hear, so the number of channels must now stay as it is."""
        self._takes_any_count = False

    def reset(self) -> None:
        self._rest = b""

    def __call__(self, sound: Any) -> np.ndarray:
        samples, rest = self._unpack(self._rest + bytes(sound)) if _is_bytes(sound) else (_as_array(sound), self._rest)
        planes, axis = self._planes(samples)
        count = len(planes)
        if not samples.size:  # an empty piece needn't show its channels
            self._rest = rest
            return self.silence(0)
        channel = self._channel(count) if callable(self._channel) else self._channel
        if channel is None and self._heard > 1:
            channel = in_stored_order(count)
        if self._channel is None and self._has_sides and self._heard == 1 < count:
            raise EgocacheError(f"the sound has {count} channels, and the streams hear one; choose it with `channel`")
        hint = "" if samples.ndim == 2 else ". If its channels are interleaved, give `channels` at the start"
        self._check_choice(channel, count, hint)
        planes = chosen_planes(planes, channel)
        if planes.dtype.kind == "f":
            self._check_scale(planes, isinstance(sound, DecodedSound))
        self._rest = rest
        self._heard = count_channels(channel)
        if samples.ndim == 2:
            self._axis = axis
            self.channels = count
        return as_samples(planes, channel, "the sound")

    def silence(self, samples: int) -> np.ndarray:
        return np.zeros(sound_shape(samples, self._heard), np.float32)

    def _check_choice(self, channel: Channel, count: int, hint: str = "") -> None:
        highest = max(channel_numbers(channel), default=1)
        if highest > count:
            raise EgocacheError(f"the sound has {counted(count, 'channel')}, so no channel {highest}{hint}")
        given = count_channels(channel)
        if given != self._heard and not (self._takes_any_count and given > 1):
            raise EgocacheError(
                f"the streams hear {counted(self._heard, 'channel')}, and would get {given}; "
                f"choose that many with `channel`{hint}"
            )

    def _unpack(self, data: bytes) -> tuple[np.ndarray, bytes]:
        """The whole samples, and the bytes after them."""
        whole = len(data) - len(data) % (self._width * self._interleaved)
        stored = np.frombuffer(data, np.uint8, whole).reshape(-1, self._width)
        padded = np.pad(stored, ((0, 0), (np.dtype(self._type).itemsize - self._width, 0)))
        return padded.ravel().view(self._type), data[whole:]

    def _planes(self, samples: np.ndarray) -> tuple[np.ndarray, int | None]:
        """The sound as [channels, samples], and the axis that held the channels."""
        if samples.ndim == 1:
            if len(samples) % self._interleaved:
                raise EgocacheError(f"{len(samples)} samples can't be {self._interleaved} interleaved channels")
            return samples.reshape(-1, self._interleaved).T, None
        counts = [self.channels] if self.channels else range(1, MAX_CHANNELS + 1)
        for axis in (1, 0) if self._axis is None else (self._axis,):
            if samples.shape[axis] in counts:
                return samples.T if axis else samples, axis
        wanted = self.channels or f"1 to {MAX_CHANNELS} channels"
        shape = f"[{wanted}, samples]" if self._axis == 0 else f"[samples, {wanted}]"
        raise EgocacheError(f"the sound has the shape {list(samples.shape)}; give {shape}")

    def _check_scale(self, planes: np.ndarray, decoded: bool) -> None:
        peak = float(np.abs(planes).max(initial=0))
        if not peak < MAX_AMPLITUDE:
            raise EgocacheError("the sound has samples that are NaN, infinite or absurdly large")
        # A quiet room at int16 scale has a low peak, but all its values are whole numbers.
        if peak > MAX_PEAK or (peak > 1 and not (planes % 1).any() and len(np.unique(planes)) > FEW_LEVELS):
            found = f"the sound's floats reach {peak:,.0f}, where full scale is 1"
            if not decoded:
                raise EgocacheError(f"{found}. If they are at int16 scale, divide them by 32768, or give them as int16")
            if not self._warned:
                log.warning(f"{found}, so the source is damaged or at another scale")
            self._warned = True


def _is_bytes(sound: Any) -> bool:
    """Audio libraries have buffers of their own, which NumPy would take for 8-bit samples."""
    try:
        return not isinstance(sound, np.ndarray) and memoryview(sound).itemsize == 1
    except TypeError:
        return False


def _as_array(sound: Any) -> np.ndarray:
    advice = "give PCM bytes, or an array of floats or int16 as [samples] or [samples, channels]"
    try:
        samples = np.asarray(sound)
    except ValueError:
        raise EgocacheError(f"the sound's rows differ in length; {advice}") from None
    if samples.ndim not in (1, 2) or samples.dtype.str[1:] not in ("f4", "f8", "i2", "i4", "u1"):
        raise EgocacheError(f"the sound is {samples.dtype} {samples.shape}; {advice}")
    return samples

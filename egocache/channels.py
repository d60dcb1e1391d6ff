"""Which of a sound's channels are heard: one, several side by side in a chosen order, or the mean of them all."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral

from egocache.errors import EgocacheError
from egocache.terminal.wording import counted

Channel = int | tuple[int, ...] | None  # counted from 1. A tuple has two or more, and None is the mean.
MAX_CHANNELS = 64
SIDES = 2  # the wearer, and everyone else
SEPARATOR = re.compile(r"(?:[\s,;|+&]|and)+")


def as_channel(given: object, where: str = "--channel", otherwise: str = "") -> Channel:
    """A number, a list of numbers or text such as "1,2", checked. A message starts with `where`."""
    if given is None:
        return None
    if isinstance(given, str):
        parts = SEPARATOR.split(given.strip("[]()'\" "))
        numbers: list[object] = [int(part) if re.fullmatch(r"-?\d{1,9}", part) else part for part in parts if part]
    elif isinstance(given, Iterable) and not isinstance(given, set | frozenset):  # a set has no order
        numbers = list(given)
    else:
        numbers = [given]
    chosen = tuple(int(number) for number in numbers if isinstance(number, Integral))
    shown = f"{where} {given!s:.40}"
    if not chosen or len(chosen) < len(numbers):
        raise EgocacheError(f"{shown}: give a whole number from 1{otherwise}, or several in order, such as 1,2")
    if min(chosen) < 1:
        raise EgocacheError(f"{shown}: channels count from 1")
    if len(chosen) > MAX_CHANNELS:
        raise EgocacheError(f"{shown}: names {len(chosen):,} channels; the limit is {MAX_CHANNELS}")
    for number in chosen:
        if chosen.count(number) > 1:
            raise EgocacheError(f"{shown}: names channel {number} twice")
    return from_stored(chosen)


def from_stored(stored: int | Sequence[int] | None) -> Channel:
    if not isinstance(stored, Sequence):
        return stored
    return stored[0] if len(stored) == 1 else tuple(stored)


def as_stored(channel: Channel) -> int | list[int] | None:
    """As JSON gives it back, so that the two compare as equal."""
    return list(channel) if isinstance(channel, tuple) else channel


def channel_numbers(channel: Channel) -> tuple[int, ...]:
    """The channels that are named. The mean names none."""
    if channel is None:
        return ()
    return channel if isinstance(channel, tuple) else (channel,)


def count_channels(channel: Channel) -> int:
    """How many channels come out. One of them, or the mean, gives sound with no axis for channels."""
    return len(channel) if isinstance(channel, tuple) else 1


def count_sides(channels: int) -> int:
    """For an encoder that takes the first channel for the wearer's. One channel alone doesn't tell the sides apart."""
    return min(channels, SIDES)


def no_mean_for_sides(where: object, count: int) -> EgocacheError:
    several = as_typed(in_stored_order(count))
    return EgocacheError(
        f"{where}: has {count} channels, and their mean wouldn't tell who speaks. Name the wearer's first, as in "
        f"--channel {several}. If they are all one microphone, give --channel 1"
    )


def in_stored_order(count: int) -> Channel:
    """The choice that leaves sound of this many channels as it is."""
    return tuple(range(1, count + 1)) if count > 1 else None


def sound_shape(samples: int, count: int) -> tuple[int, ...]:
    return (samples, count) if count > 1 else (samples,)


def name_channel(channel: Channel) -> str:
    if channel is None:
        return "the mean of the channels"
    noun = "channels" if isinstance(channel, tuple) else "channel"
    return f"{noun} {as_typed(channel)}"


def as_typed(channel: Channel) -> str:
    return ",".join(map(str, channel_numbers(channel)))


def require_channels(channel: Channel, count: int, where: object) -> None:
    """Refuse a choice that sound with this many channels can't meet."""
    for number in channel_numbers(channel):
        if number > count:
            raise EgocacheError(f"{where}: has {counted(count, 'channel')}, so no channel {number}")

"""Finds one signal that is held twice, though the copy may have another gain, delay or coding."""

from statistics import median

import numpy as np

from egocache.errors import EgocacheError
from egocache.preparing.levels import decibels, levels_over_noise
from egocache.preparing.mixing import Lag, Microphone, files_of, read_power
from egocache.preparing.shared_sound import OWN_DB, SAME_LAG, Match
from egocache.voices.silero import FRAME_SECONDS

COPY_STRENGTH = 40  # a voice that has crossed a room matches less well
COPY_DB = 4  # the levels of two real microphones never keep so close a distance
LISTENER_DB = 15  # a listener's microphone hears a voice at least this much fainter
LISTENER_LAG = 0.001  # seconds, and at least this much later
ONE_MICROPHONE = "For one mixed microphone, bring a diariser's labels (docs/prepare.md)"


def refuse_copy(one: Microphone, other: Microphone, lag: Lag, matches: list[Match]) -> None:
    """`matches` are those that bear out the lag of `other`."""
    if median(match.strength for match in matches) < COPY_STRENGTH:
        return
    exact = lag if lag.drift else Lag(median(match.lag for match in matches))
    pair = [one, other._replace(lag=exact)]
    end = min(microphone.end for microphone in pair)
    start = max(0, *(microphone.start for microphone in pair))
    if end - start < 1:
        return
    # The frames at either end hold only a part of one of the two.
    shared = slice(round(start / FRAME_SECONDS) + 1, -1)
    powers = [read_power(microphone, end)[shared] for microphone in pair]
    later_is_fainter_by = np.sign(exact.start) * decibels(powers[0].sum() / powers[1].sum())
    if LISTENER_LAG < abs(exact.start) < SAME_LAG and later_is_fainter_by > LISTENER_DB:
        return
    levels = levels_over_noise(powers)
    loud = (levels > np.percentile(levels, 99, axis=1, keepdims=True) - OWN_DB).any(axis=0)
    distance = (levels[0] - levels[1])[loud]
    if np.ptp(np.percentile(distance, [0.5, 99.5])) < COPY_DB:
        raise EgocacheError(
            f"{files_of(pair)}: microphones {one.person} and {other.person} hold one signal twice, or hear every voice "
            f"about equally, so they can't tell who speaks. {ONE_MICROPHONE}"
        )

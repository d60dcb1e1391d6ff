"""Who spoke when, from a close microphone for each person: Silero VAD, then a rule against cross-talk.

Only a level and a decision are kept for each frame of each microphone.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from scipy.ndimage import maximum_filter1d

from egocache.errors import EgocacheError
from egocache.preparing.copies import ONE_MICROPHONE
from egocache.preparing.cross_talk import echoed_frames, without_cross_talk
from egocache.preparing.lags import InStep
from egocache.preparing.levels import is_on, levels_over_noise, loud_power
from egocache.preparing.mixing import Microphone, files_of, read_pieces, read_power
from egocache.voices.silero import FRAME_SECONDS, LOUDEST_DB, Silero

RULE = 2  # raise it when the labels or the mix of the same files change
APART_DB = 3  # microphones that differ by less hear everyone alike
SHORTEST_SPEECH = 0.1  # seconds, so 4 frames
LONGEST_PAUSE = 0.52  # seconds, so 16 frames
DISTANT_DB = 20  # under a microphone's loudest
FOLLOWING = 0.2  # the least correlation between the levels of a voice and its leak
DISTANT_SHARE = 0.05  # of the time; a microphone with more distant speech than this is in a room with other people
TAKING_TURNS = 0.75  # people in one conversation overlap less than this share of what chance would give
MUCH_OVERLAP = 0.3  # of the time in which anyone speaks
LONG_OVERLAP = 30  # seconds, after which even a smaller share is no accident
FEW_TURNS = 10  # seconds of overlap by chance; with less, people may seem to take turns by accident


class Labeller:
    def __init__(self) -> None:
        self._silero = Silero("--labels")
        self.made_by = f"{self._silero.name} and egocache's cross-talk rule {RULE}"

    def label(
        self, heard: InStep, duration: Fraction, advance: Callable[[float], object]
    ) -> dict[str, list[tuple[float, float]]]:
        """Each person's speech, as starts and ends in seconds. `advance` gets each share of the work as it is done."""
        microphones = heard.microphones
        powers = []
        voices = []
        for microphone in microphones:
            powers.append(read_power(microphone, duration))
            voices.append(self._voiced(microphone, duration, powers[-1], LOUDEST_DB))
            advance(1 / len(microphones))
        levels = levels_over_noise(powers)
        voiced = np.stack(voices)
        on = np.stack([is_on(power) for power in powers])
        # A microphone that hears no voice, and nothing of the others, is dead.
        groups = [group for group in heard.groups if len(group) > 1 or _spans(voiced[group[0]], float(duration))]
        _refuse_one_voice(microphones, list(itertools.chain(*groups)))
        _refuse_hearing_alike(microphones, levels, voiced)
        for echo in heard.echoes:
            echoed = echoed_frames(levels, voiced, echo)
            voiced[echo.listener, echoed] = False
            levels[echo.listener, echoed] = 0
        speaking = without_cross_talk(levels, voiced, on)
        if len(groups) > 1:
            keen = [
                self._voiced(microphone, duration, power, LOUDEST_DB + DISTANT_DB)
                for microphone, power in zip(microphones, powers, strict=True)
            ]
            _refuse_strangers(microphones, groups, levels, np.stack(keen), speaking)
        people = [microphone.person for microphone in microphones]
        return {person: _spans(row, float(duration)) for person, row in zip(people, speaking, strict=True)}

    def _voiced(self, microphone: Microphone, duration: Fraction, power: np.ndarray, loudest_db: float) -> np.ndarray:
        gain = np.float32(math.sqrt(10 ** (loudest_db / 10) / loud_power(power)))
        pieces = (gain * piece for piece in read_pieces(microphone, duration))
        return np.concatenate(list(self._silero.chances(pieces))) > 0.5


def are_close_microphones(channels: Sequence[Microphone]) -> bool:
    """Whether each of some two channels is at times much the louder, as those of one stereo microphone are not."""
    powers = [read_power(channel, channel.end) for channel in channels]
    for one, other in itertools.combinations(levels_over_noise(powers), 2):
        low, high = np.percentile(one - other, [5, 95])
        if min(-low, high) > 2 * APART_DB:
            return True
    return False


def _refuse_one_voice(microphones: Sequence[Microphone], alive: list[int]) -> None:
    if len(alive) == 1:
        raise EgocacheError(
            f"{files_of(microphones)}: only microphone {microphones[alive[0]].person} holds any voice, so it may hold "
            f"everyone's. {ONE_MICROPHONE}"
        )


def _refuse_hearing_alike(microphones: Sequence[Microphone], levels: np.ndarray, voiced: np.ndarray) -> None:
    second, first = np.sort(levels[:, voiced.any(axis=0)], axis=0)[-2:]
    if len(first) * FRAME_SECONDS > 1 and np.percentile(first - second, 90) < APART_DB:
        raise EgocacheError(
            f"{files_of(microphones)}: the microphones hear every voice about equally, as a camera's two channels do, "
            f"so they can't tell who speaks. {ONE_MICROPHONE}"
        )


def _refuse_strangers(
    microphones: Sequence[Microphone],
    groups: list[list[int]],
    levels: np.ndarray,
    voiced: np.ndarray,
    speaking: np.ndarray,
) -> None:
    """The two ends of a call share no sound either. But they take turns, and don't both hear others in the distance."""
    for group in groups:
        rest = [place for other in groups if other is not group for place in other]
        strangers = [
            _hears_strangers(levels[own].max(axis=0), voiced[own].max(axis=0), levels[far].max(axis=0))
            for own, far in ((group, rest), (rest, group))
        ]
        one = speaking[group].max(axis=0)
        other = speaking[rest].max(axis=0)
        is_short = one.sum() * other.mean() * FRAME_SECONDS < FEW_TURNS
        if _ignore_each_other(one, other, any(strangers)):
            sign = "their speakers don't take turns"
        elif all(strangers) or (any(strangers) and is_short):
            sign = "one hears voices that the other lacks"
        else:
            continue
        sides = [", ".join(microphones[place].person for place in side) for side in (group, rest)]
        raise EgocacheError(
            f"{files_of(microphones)}: microphones {sides[0]} and {sides[1]} share no sound, and {sign}. So they are "
            "not of one conversation, or they drift or are out of step by more than their sound can show"
        )


def _ignore_each_other(one: np.ndarray, other: np.ndarray, is_suspect: bool) -> bool:
    """A short "mm-hm" also overlaps as chance would have it, so this takes much overlap or another sign."""
    overlap = (one & other).sum()
    by_chance = one.sum() * other.mean()
    is_much = overlap > min(MUCH_OVERLAP * (one | other).sum(), LONG_OVERLAP / FRAME_SECONDS)
    return bool((is_much or is_suspect) and overlap > TAKING_TURNS * by_chance)


def _hears_strangers(level: np.ndarray, voiced: np.ndarray, other_level: np.ndarray) -> bool:
    """Whether one microphone often hears voices in the distance, which don't rise and fall with the other's sound."""
    if not voiced.any():
        return False
    near = maximum_filter1d(level, round(LONGEST_PAUSE / FRAME_SECONDS))
    distant = voiced & (near < np.percentile(level, 99) - DISTANT_DB)
    if distant.mean() < DISTANT_SHARE:
        return False
    one = level[distant] - level[distant].mean()
    other = other_level[distant] - other_level[distant].mean()
    return bool(one @ other <= FOLLOWING * np.linalg.norm(one) * np.linalg.norm(other))


def _spans(speaking: np.ndarray, duration: float) -> list[tuple[float, float]]:
    """Blips are dropped first, so that bridging can't join them into speech."""
    spans: list[tuple[float, float]] = []
    edges = np.flatnonzero(np.diff(speaking, prepend=False, append=False)) * FRAME_SECONDS
    for start, end in edges.clip(max=duration).reshape(-1, 2).tolist():
        if end - start < SHORTEST_SPEECH:
            continue
        if spans and start - spans[-1][1] <= LONGEST_PAUSE:
            start, _ = spans.pop()
        spans.append((start, end))
    return spans

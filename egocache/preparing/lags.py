"""Puts microphones in step by the sound that they share, and tells a lag from an echo.

A lag moves both people's voices alike. An echo moves one person's, and always makes the fainter copy the later one.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from egocache.errors import EgocacheError
from egocache.preparing.copies import refuse_copy
from egocache.preparing.cross_talk import Echo
from egocache.preparing.mixing import Lag, Microphone, files_of
from egocache.preparing.shared_sound import MAX_DRIFT, SAME_LAG, Match, find_matches

MAX_ECHO = 2.0  # seconds
HEARD = 5  # standard deviations, at a lag that is already known
SHORTEST_VOICE = 10  # frames
EVEN = 0.3  # of the stronger voice's correlation, which the other's must reach
WIRED = 2.5  # a frame's usual correlation; a voice that has crossed a room has less, and a line's echo often more
EVEN_IF_WIRED = 0.6  # so strong an echo still matches under the listener's own voice
BRIEF = 60  # seconds; in a longer recording, even a faint leak shows for both voices
SURE = 16  # the strength, over all windows, that it takes to move a microphone or to refuse one
NEARLY = 0.7  # sound that repeats matches at several lags, so the least of those nearly as strong as the best is taken
ADVICE = "Line them up in a sound editor, or bring labels of your own (docs/prepare.md)"


class InStep(NamedTuple):
    microphones: list[Microphone]  # with their lags
    echoes: list[Echo]
    groups: list[list[int]]  # of the microphones that share sound


class _Link(NamedTuple):
    """One lag between two microphones, and the matches that bear it out."""

    lag: Lag
    matches: list[Match]

    @property
    def strength(self) -> float:
        return sum(match.strength for match in self.matches)

    @property
    def _by_voice(self) -> tuple[np.ndarray, np.ndarray]:
        """A frame's usual correlation, and the number of frames, for the first microphone's voice and the second's."""
        totals, frames = np.sum([match.sides for match in self.matches], axis=0).T
        return totals / frames.clip(min=1) * (frames >= SHORTEST_VOICE), frames

    @property
    def sides(self) -> tuple[bool, bool]:
        """Whether it holds for the first microphone's voice, and for the second's."""
        usual, frames = self._by_voice
        # When both speak at once, a little of one's match counts for the other.
        first, second = (usual * np.sqrt(frames) > HEARD) & (usual > EVEN * usual.max())
        return bool(first), bool(second)

    @property
    def is_like_a_line_s_echo(self) -> bool:
        usual, _ = self._by_voice
        return bool(usual.max() > WIRED and usual.min() < EVEN_IF_WIRED * usual.max())

    @property
    def could_be_echo(self) -> bool:
        later_is_louder = self.sides[1] if self.lag.start > 0 else self.sides[0]
        return abs(self.lag.start) <= MAX_ECHO and not self.lag.drift and not later_is_louder


def put_in_step(microphones: Sequence[Microphone], camera: Microphone | None, has_picture: bool) -> InStep:
    """`camera` is the recording's other sound, if it has any, whose clock the microphones then take."""
    count = len(microphones)
    everything = [*microphones, camera] if camera else list(microphones)
    matches = find_matches(everything)
    links = {}
    for (first, second), found in matches.items():
        one_file = everything[first].sources[0].path == everything[second].sources[0].path
        candidates = _candidates(found)
        if candidates and second < count:
            refuse_copy(everything[first], everything[second], *candidates[0])
        link = _strongest(candidates) if second == count else _link(candidates, one_file, everything[first].end < BRIEF)
        if link:
            links[first, second] = link
    certain = {pair: link for pair, link in links.items() if count in pair or not _is_doubtful(link)}
    lags, groups = _join(len(everything), certain)
    echoes = []
    for (first, second), link in links.items():
        if not any(first in group and second in group for group in groups):
            raise EgocacheError(
                f"{files_of([everything[first], everything[second]])}: one holds the other's voice "
                f"{abs(link.lag.start):.2f} s late, and the sound can't show whether that is an echo or they are "
                f"out of step. {ADVICE}"
            )
    for (first, second), found in matches.items():
        between = lags[first].inverse().then(lags[second])
        if second < count:
            _refuse_jumps([everything[first], everything[second]], found, between)
            echoes += _echoes(first, second, found, between)

    placed = list(microphones)
    for group in groups:
        people = [place for place in group if place < count]
        moved = [microphones[place]._replace(lag=_unless_slight(lags[place], everything[place])) for place in people]
        if count not in group:
            moved = _from_the_earliest(moved, is_alone=len(people) == count and not (camera or has_picture))
        for place, microphone in zip(people, moved, strict=True):
            placed[place] = microphone
    among_people = {pair: link for pair, link in certain.items() if count not in pair}
    among_people |= {(echo.source, echo.listener): _Link(Lag(), []) for echo in echoes}
    return InStep(placed, echoes, _join(count, among_people)[1])


def _from_the_earliest(microphones: list[Microphone], is_alone: bool) -> list[Microphone]:
    """Start the clock with the microphone that started first, so that no sound is lost."""
    apart = max(abs(microphone.lag.start) for microphone in microphones)
    if apart <= SAME_LAG:
        return microphones
    if not is_alone:
        raise EgocacheError(
            f"{files_of(microphones)}: are {apart:.2f} s out of step, and nothing shows which of them is in step with "
            f"the rest of the recording. {ADVICE}"
        )
    start = min(microphone.start for microphone in microphones)
    return [microphone.earlier(start) for microphone in microphones]


def _unless_slight(lag: Lag, microphone: Microphone) -> Lag:
    return lag if max(abs(lag.start), abs(lag.at(float(microphone.end)))) > SAME_LAG else Lag()


def _join(count: int, links: dict[tuple[int, int], _Link]) -> tuple[list[Lag], list[list[int]]]:
    """Each one's lag behind its group's leader, by the strongest links. The last leads, as it may be a camera."""
    lags = [Lag()] * count
    groups: list[list[int]] = []
    ordered = sorted(links, key=lambda pair: -links[pair].strength)
    for leader in reversed(range(count)):
        if any(leader in group for group in groups):
            continue
        group = [leader]
        while crossing := [pair for pair in ordered if (pair[0] in group) != (pair[1] in group)]:
            first, second = crossing[0]
            lag = links[first, second].lag
            if first in group:
                lags[second] = lags[first].then(lag)
                group.append(second)
            else:
                lags[first] = lags[second].then(lag.inverse())
                group.append(first)
        groups.append(sorted(group))
    return lags, groups


def _link(candidates: list[_Link], one_file: bool, is_brief: bool) -> _Link | None:
    in_step = [link for link in candidates if link.lag == Lag()]
    if one_file:  # its channels have one clock, unless both voices say otherwise, or one has had no time to
        possible = [link for link in candidates if is_brief or all(link.sides)]
        candidates = in_step + [link for link in possible if not (link in in_step or link.is_like_a_line_s_echo)]
    both_ways = [link for link in candidates if all(link.sides)]
    both_ways = [link for link in both_ways if link in in_step] or both_ways
    if both_ways or in_step:
        return _strongest(both_ways or in_step)
    echoes_go_both_ways = len({link.lag.start > 0 for link in candidates if link.could_be_echo}) == 2
    return None if echoes_go_both_ways else _strongest(candidates)


def _is_doubtful(link: _Link) -> bool:
    return link.lag != Lag() and link.could_be_echo


def _strongest(links: list[_Link]) -> _Link | None:
    best = max((link.strength for link in links), default=0)
    close = [link for link in links if link.strength >= NEARLY * best]
    return min(close, key=lambda link: abs(link.lag.start), default=None)


def _candidates(matches: list[Match]) -> list[_Link]:
    """Share the matches out among straight lines of lag against time, the best supported first."""
    links = []
    while matches:
        times, lags, strengths = np.array([match[:3] for match in matches]).T
        strongest = sorted(matches, key=lambda match: -match.strength)[:30]
        lines = [Lag(match.lag) for match in strongest]
        for one, other in itertools.combinations(strongest, 2):
            if 0 < abs(other.lag - one.lag) < 1.1 * MAX_DRIFT * abs(other.time - one.time):
                drift = (other.lag - one.lag) / (other.time - one.time)
                lines.append(Lag(one.lag - drift * one.time, drift))
        near = [np.abs(lags - line.start - line.drift * times) <= SAME_LAG / 2 for line in lines]
        chosen = max(near, key=lambda chosen: strengths[chosen].sum())
        link = _Link(_fitted(times[chosen], lags[chosen]), list(itertools.compress(matches, chosen)))
        if link.strength >= SURE or link.lag == Lag():
            links.append(link)
        matches = list(itertools.compress(matches, ~chosen))
    return links


def _fitted(times: np.ndarray, lags: np.ndarray) -> Lag:
    if np.ptp(lags) > SAME_LAG / 2 and len(set(times)) > 2:
        drift, start = np.polyfit(times, lags, 1)
        if abs(drift) * np.ptp(times) > SAME_LAG / 2:
            return Lag(float(start), float(drift))
    middle = float(lags.min() + lags.max()) / 2
    return Lag(middle) if abs(middle) > SAME_LAG else Lag()


def _beside(matches: list[Match], lag: Lag) -> list[Match]:
    """The matches that this lag doesn't explain, with what is left of theirs."""
    rest = [match._replace(lag=match.lag - lag.at(match.time)) for match in matches]
    return [match for match in rest if abs(match.lag) > 1.5 * SAME_LAG]


def _refuse_jumps(pair: list[Microphone], matches: list[Match], lag: Lag) -> None:
    """A recorder that drops sound, or is paused, has another lag from there on."""
    explained = {match.time for match in matches if abs(match.lag - lag.at(match.time)) <= 1.5 * SAME_LAG}
    for link in _candidates([match for match in _beside(matches, lag) if match.time not in explained]):
        times = [match.time for match in link.matches]
        is_at_an_end = not explained or min(times) > max(explained) or max(times) < min(explained)
        if link.is_like_a_line_s_echo and not explained and abs(link.lag.start) <= MAX_ECHO and all(link.sides):
            continue  # the listener only spoke over it
        if all(link.sides) or (is_at_an_end and not link.could_be_echo):
            match = link.matches[0]
            raise EgocacheError(
                f"{files_of(pair)}: {pair[0].person} and {pair[1].person} don't stay in step: near {match.time:.0f} s "
                f"the lag between them differs by {abs(match.lag):.2f} s from the rest. {ADVICE}"
            )


def _echoes(first: int, second: int, matches: list[Match], lag: Lag) -> list[Echo]:
    close = [match for match in _beside(matches, lag) if abs(match.lag) <= MAX_ECHO]
    delays = [link.matches[0].lag for link in _candidates(close)]
    return [Echo(first, second, delay) if delay > 0 else Echo(second, first, -delay) for delay in delays]

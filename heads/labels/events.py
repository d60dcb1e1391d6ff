"""Finds onsets, yields and exchanges in the speech labels, as docs/events.md defines them. Times are whole ms."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from egocache.constants import STEPS_PER_SECOND, UNKNOWN_PERSON
from heads.labels.timelines import Timeline

STEP_MS = 1000 // STEPS_PER_SECOND


@dataclass(frozen=True)
class EventRules:
    """The limits that define events. Every run records them. A changed number or rule needs a new version."""

    version: int = 2
    bridged_gap: int = 200  # a pause this short or shorter doesn't end a person's segment
    lead: int = 1000  # how early an entry or a yield may come
    settling: int = 400  # how long after the wearer starts or stops no score is judged
    shortest_onset: int = 400
    shortest_turn: int = 1000  # for the wearer before a yield, and for another person in an exchange
    shortest_silence: int = 1000  # for the wearer, before an onset and after a yield
    chained_gap: int = 2000  # the longest pause inside an exchange
    refractory: int = 1000  # the least time between two false entries that both count
    recalls: tuple[int, ...] = (70, 80, 90)  # percent
    false_yields: int = 5  # percent


PROTOCOL = EventRules()
DEFAULT_RECALL = 80
EXCLUSIONS = ("onset_short", "onset_soon", "yield_short", "yield_resumed", "yield_unanswered", "chain_no_exchange")


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> range:
        """The rows of the cutoffs in [start, stop). Row r is cutoff r + 1."""
        return range(math.ceil(self.start / STEP_MS) - 1, math.ceil(self.stop / STEP_MS) - 1)

    def within(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.stop, other.stop))


class Turn(NamedTuple):
    """One segment of someone's speech."""

    span: Span
    person: int


class Boundary(NamedTuple):
    """An onset or a yield."""

    time: int
    window: Span  # the cutoffs that can hit it
    segment: Span  # the wearer's speech that it starts or ends


@dataclass(frozen=True)
class Events:
    segments: dict[int, list[Span]]  # each person's bridged speech
    onsets: list[Boundary]
    yields: list[Boundary]
    exchanges: list[Span]
    silences: list[Span]  # where the wearer is silent, without the margins around their speech
    holds: list[Span]  # where the wearer should keep the floor
    excluded: dict[str, int]  # how many segments or chains each rule left out


def bridge(spans: Iterable[Span], gap: int) -> list[Span]:
    """Join the spans that overlap or are at most `gap` apart."""
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.start - joined[-1].stop <= gap:
            joined[-1] = Span(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return joined


def spans_by_person(timeline: Timeline, gap: int) -> dict[int, list[Span]]:
    """Each person's speech within the recording, with pauses of at most `gap` bridged."""
    end = timeline.cutoffs * STEP_MS

    def nearest_ms(microseconds: int) -> int:
        return min(max(0, (microseconds + 500) // 1000), end)

    by_person = defaultdict(list)
    for said in timeline.speech:
        span = Span(nearest_ms(said.start_us), nearest_ms(said.end_us))
        if span.length > 0:
            by_person[said.person].append(span)
    return {person: bridge(spans, gap) for person, spans in by_person.items()}


def others_speech(spans: Mapping[int, Sequence[Span]], wearer: int) -> list[Span]:
    """When anyone but the wearer speaks, from each person's spans."""
    return bridge((span for person in spans.keys() - {wearer} for span in spans[person]), 0)


def find_events(timeline: Timeline) -> Events:
    segments = spans_by_person(timeline, PROTOCOL.bridged_gap)
    wearer = segments.get(timeline.wearer, [])
    others = sorted(Turn(span, person) for person in segments.keys() - {timeline.wearer} for span in segments[person])
    end = timeline.cutoffs * STEP_MS
    # The wearer's segment n lies between gaps n and n + 1.
    padded = [Span(0, 0), *wearer, Span(end, end)]
    gaps = [Span(before.stop, after.start) for before, after in itertools.pairwise(padded)]
    silences = _without_margins(gaps)

    excluded = dict.fromkeys(EXCLUSIONS, 0)
    return Events(
        segments=segments,
        onsets=_find_onsets(wearer, gaps, excluded),
        yields=_find_yields(wearer, gaps, others, excluded),
        exchanges=_find_exchanges(silences, others, excluded),
        silences=silences,
        holds=_without_margins(wearer),
        excluded=excluded,
    )


def _find_onsets(wearer: list[Span], gaps: list[Span], excluded: dict[str, int]) -> list[Boundary]:
    """What a rule leaves out is added to its count in `excluded`, as for yields and exchanges."""
    onsets = []
    for segment, before in zip(wearer, gaps[:-1], strict=True):
        if segment.length < PROTOCOL.shortest_onset:
            excluded["onset_short"] += 1
        elif before.length < PROTOCOL.shortest_silence:
            excluded["onset_soon"] += 1
        else:
            onsets.append(_boundary(segment.start, before.start, segment))
    return onsets


def _find_yields(wearer: list[Span], gaps: list[Span], others: list[Turn], excluded: dict[str, int]) -> list[Boundary]:
    yields = []
    for segment, after, answers in zip(wearer, gaps[1:], _clipped(others, gaps[1:]), strict=True):
        deadline = segment.stop + PROTOCOL.shortest_silence
        if segment.length < PROTOCOL.shortest_turn:
            excluded["yield_short"] += 1
        elif after.length < PROTOCOL.shortest_silence:
            excluded["yield_resumed"] += 1
        elif not any(answer.span.start < deadline for answer in answers):
            excluded["yield_unanswered"] += 1
        else:
            yields.append(_boundary(segment.stop, segment.start, segment))
    return yields


def _boundary(time: int, last_change: int, segment: Span) -> Boundary:
    """`last_change` is when the wearer last started or stopped before this time."""
    opens = max(time - PROTOCOL.lead + 1, last_change + PROTOCOL.settling)
    return Boundary(time, Span(opens, time + 1), segment)


def _find_exchanges(silences: list[Span], others: list[Turn], excluded: dict[str, int]) -> list[Span]:
    exchanges = []
    for turns in _clipped(others, silences):
        for chain in bridge((turn.span for turn in turns), PROTOCOL.chained_gap):
            in_chain = [turn for turn in turns if chain.start <= turn.span.start < chain.stop]
            if _passes_the_floor(in_chain):
                exchanges.append(chain)
            else:
                excluded["chain_no_exchange"] += 1
    return exchanges


def _without_margins(spans: Iterable[Span]) -> list[Span]:
    inner = (Span(span.start + PROTOCOL.settling, span.stop - PROTOCOL.lead) for span in spans)
    return [span for span in inner if span.length > 0]


def _clipped(speech: list[Turn], stretches: list[Span]) -> Iterator[list[Turn]]:
    """The speech within each stretch. Both lists are in order."""
    going_on: list[Turn] = []
    upcoming = speech[::-1]
    for stretch in stretches:
        while upcoming and upcoming[-1].span.start < stretch.stop:
            going_on.append(upcoming.pop())
        going_on = [turn for turn in going_on if turn.span.stop > stretch.start]
        yield [Turn(turn.span.within(stretch), turn.person) for turn in going_on]


def _passes_the_floor(chain: list[Turn]) -> bool:
    """Whether one known person takes a turn that both starts and ends after another's."""
    known = [turn for turn in chain if turn.person != UNKNOWN_PERSON]
    turns = sorted(turn for turn in known if turn.span.length >= PROTOCOL.shortest_turn)
    for first, second in itertools.combinations(turns, 2):
        comes_after = first.span.start < second.span.start and first.span.stop < second.span.stop
        if comes_after and first.person != second.person:
            return True
    return False

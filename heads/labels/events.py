"""Finds onsets, yields and exchanges in the speech labels, as docs/events.md defines them. Times are whole ms."""

import itertools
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
        return range(-(-self.start // STEP_MS) - 1, -(-self.stop // STEP_MS) - 1)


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
    said = defaultdict(list)
    for each in timeline.speech:
        start, stop = (
            min(max(0, (us + 500) // 1000), timeline.cutoffs * STEP_MS) for us in (each.start_us, each.end_us)
        )
        if start < stop:
            said[each.person].append(Span(start, stop))
    return {person: bridge(spans, gap) for person, spans in said.items()}


def others_speech(spans: Mapping[int, Sequence[Span]], wearer: int) -> list[Span]:
    """When anyone but the wearer speaks, from each person's spans."""
    return bridge((span for person in spans.keys() - {wearer} for span in spans[person]), 0)


def find_events(timeline: Timeline) -> Events:
    rules, end = PROTOCOL, timeline.cutoffs * STEP_MS
    segments = spans_by_person(timeline, rules.bridged_gap)
    own = [Span(0, 0), *segments.get(timeline.wearer, []), Span(end, end)]
    others = sorted((span, person) for person in segments.keys() - {timeline.wearer} for span in segments[person])
    excluded = dict.fromkeys(EXCLUSIONS, 0)
    onsets, yields = [], []
    pauses = [Span(before.stop, after.start) for before, after in itertools.pairwise(own)]
    heard = list(_clipped(others, pauses))
    for segment, before, after, answers in zip(own[1:-1], pauses, pauses[1:], heard[1:], strict=False):
        if segment.length < rules.shortest_onset:
            excluded["onset_short"] += 1
        elif before.length < rules.shortest_silence:
            excluded["onset_soon"] += 1
        else:
            opens = max(segment.start - rules.lead + 1, before.start + rules.settling)
            onsets.append(Boundary(segment.start, Span(opens, segment.start + 1), segment))
        if segment.length < rules.shortest_turn:
            excluded["yield_short"] += 1
        elif after.length < rules.shortest_silence:
            excluded["yield_resumed"] += 1
        elif not any(span.start < segment.stop + rules.shortest_silence for span, _ in answers):
            excluded["yield_unanswered"] += 1
        else:
            opens = max(segment.stop - rules.lead + 1, segment.start + rules.settling)
            yields.append(Boundary(segment.stop, Span(opens, segment.stop + 1), segment))

    silences, exchanges = _without_margins(pauses), []
    for clipped in _clipped(others, silences):
        for chain in bridge((span for span, _ in clipped), rules.chained_gap):
            if _passes_the_floor([each for each in clipped if chain.start <= each[0].start < chain.stop]):
                exchanges.append(chain)
            else:
                excluded["chain_no_exchange"] += 1
    return Events(segments, onsets, yields, exchanges, silences, _without_margins(own), excluded)


def _without_margins(spans: Iterable[Span]) -> list[Span]:
    inner = (Span(span.start + PROTOCOL.settling, span.stop - PROTOCOL.lead) for span in spans)
    return [span for span in inner if span.length > 0]


def _clipped(speech: list[tuple[Span, int]], stretches: list[Span]) -> Iterator[list[tuple[Span, int]]]:
    """The speech within each stretch. Both lists are in order."""
    going_on: list[tuple[Span, int]] = []
    upcoming = speech[::-1]
    for stretch in stretches:
        while upcoming and upcoming[-1][0].start < stretch.stop:
            going_on.append(upcoming.pop())
        going_on = [(span, person) for span, person in going_on if span.stop > stretch.start]
        yield [(Span(max(span.start, stretch.start), min(span.stop, stretch.stop)), who) for span, who in going_on]


def _passes_the_floor(chain: list[tuple[Span, int]]) -> bool:
    turns = [(span, who) for span, who in chain if who != UNKNOWN_PERSON and span.length >= PROTOCOL.shortest_turn]
    return any(
        one != another and first.start < second.start and first.stop < second.stop
        for (first, one), (second, another) in itertools.combinations(sorted(turns), 2)
    )

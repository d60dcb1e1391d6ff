"""What forecasts are scored against: the targets and events of several recordings, with their rows joined."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from heads.labels import targets
from heads.labels.events import PROTOCOL, STEP_MS, Boundary, Events, Span, find_events
from heads.labels.pauses import PAUSE_EXCLUSIONS, find_pauses
from heads.labels.targets import ROWS_PER_MINUTE, WEARER
from heads.labels.timelines import Timeline


class HitWindows(NamedTuple):
    """The cutoffs that can hit each onset or yield. If an event has fewer than five, its first is repeated."""

    rows: np.ndarray  # [events, 5]
    lags: np.ndarray  # [events, 5]: the cutoff minus the event, in seconds

    @property
    def last(self) -> np.ndarray:
        return self.rows[:, -1]


class Truth:
    def __init__(self, timelines: Sequence[Timeline], label_rule: str, events: list[Events] | None = None) -> None:
        """`events` saves finding those of the timelines again."""
        self.timelines, self.label_rule = timelines, label_rule
        self.events = events or [find_events(each) for each in timelines]
        lengths = [each.cutoffs for each in timelines]
        self.first_rows = np.cumsum([0, *lengths])
        self.recording = np.repeat(np.arange(len(timelines)), lengths)  # of each row
        self.cutoff = np.arange(len(self.recording)) - self.first_rows[self.recording] + 1
        groups, of_recording = np.unique([each.group for each in timelines], return_inverse=True)
        self.conversations: list[str] = groups.tolist()
        self.conversation = of_recording[self.recording]  # of each row
        active = [targets.activity(each.speech, each.wearer, each.cutoffs, label_rule) for each in timelines]
        self.targets = np.concatenate([targets.forecasts(each) for each in active])
        self.was_speaking = np.concatenate(active)[:, WEARER]  # in the bin before each cutoff
        self.just_spoke = np.concatenate(list(map(_wearer_microseconds, timelines)))  # in that same bin
        self.starts_next = self._in_next_bin(lambda segment: segment.start)
        self.stops_next = self._in_next_bin(lambda segment: segment.stop)
        self.scored = self.targets[:, 0].any(1)  # all but each recording's last cutoff
        self.onsets = self._windows(lambda events: events.onsets)
        self.yields = self._windows(lambda events: events.yields)
        self.exchange_rows = self._rows(lambda events: events.exchanges)
        self.silence_rows = self._rows(lambda events: events.silences)
        self.hold_rows = self._rows(lambda events: events.holds)
        pauses = [find_pauses(each, own.segments) for each, own in zip(timelines, self.events, strict=True)]
        self.pauses = np.concatenate([found for found, _ in pauses])
        self.pauses["row"] += np.repeat(self.first_rows[:-1], [len(found) for found, _ in pauses])
        self._pauses_excluded = {rule: sum(left[rule] for _, left in pauses) for rule in PAUSE_EXCLUSIONS}

    def rows_of(self, recording: int) -> slice:
        return slice(*self.first_rows[recording : recording + 2])

    def part(self, recordings: Iterable[int]) -> tuple["Truth", np.ndarray]:
        """The truth of only these recordings, and which rows of the whole they are."""
        chosen = list(recordings)
        rows = np.concatenate([np.arange(*self.first_rows[each : each + 2]) for each in chosen])
        timelines, events = [self.timelines[each] for each in chosen], [self.events[each] for each in chosen]
        return Truth(timelines, self.label_rule, events), rows

    def counts(self) -> dict[str, float]:
        return {
            "minutes": len(self.recording) / ROWS_PER_MINUTE,
            "onsets": len(self.onsets.rows),
            "yields": len(self.yields.rows),
            "exchanges": sum(len(events.exchanges) for events in self.events),
            "exchange_minutes": len(self.exchange_rows) / ROWS_PER_MINUTE,
            "silence_minutes": len(self.silence_rows) / ROWS_PER_MINUTE,
            "hold_minutes": len(self.hold_rows) / ROWS_PER_MINUTE,
            **self.pause_counts(),
        }

    def pause_counts(self) -> dict[str, int]:
        after_wearer, wearer_next = self.pauses["after_wearer"], self.pauses["wearer_next"]
        return {
            "pauses_after_others": int((~after_wearer).sum()),
            "wearer_next_after_others": int((~after_wearer & wearer_next).sum()),
            "pauses_after_wearer": int(after_wearer.sum()),
            "wearer_next_after_wearer": int((after_wearer & wearer_next).sum()),
        }

    def excluded(self) -> dict[str, int]:
        of_events = {rule: sum(events.excluded[rule] for events in self.events) for rule in self.events[0].excluded}
        return of_events | self._pauses_excluded

    def _rows(self, spans: Callable[[Events], list[Span]]) -> np.ndarray:
        pairs = zip(self.first_rows.tolist(), self.events, strict=False)
        return np.array([first + row for first, events in pairs for span in spans(events) for row in span.rows], int)

    def _in_next_bin(self, edge: Callable[[Span], int]) -> np.ndarray:
        """For each row, whether this edge of one of the wearer's segments lies in the bin after its cutoff."""
        marked = np.zeros(len(self.recording), bool)
        for first, timeline, events in zip(self.first_rows, self.timelines, self.events, strict=False):
            cutoffs = np.array([edge(segment) // STEP_MS for segment in events.segments.get(timeline.wearer, [])], int)
            marked[first + cutoffs[cutoffs > 0] - 1] = True
        return marked

    def _windows(self, boundaries: Callable[[Events], list[Boundary]]) -> HitWindows:
        found = [
            (first, each.time, each.window.rows[0], each.window.rows[-1])
            for first, events in zip(self.first_rows, self.events, strict=False)
            for each in boundaries(events)
        ]
        first, time, opens, closes = np.array(found, int).reshape(-1, 4).T[..., None]
        rows = np.maximum(opens, closes - np.arange(PROTOCOL.lead // STEP_MS)[::-1])
        return HitWindows(first + rows, ((rows + 1) * STEP_MS - time) / 1000)


def _wearer_microseconds(timeline: Timeline) -> np.ndarray:
    """How long the wearer speaks in each bin."""
    return targets.spoken((said for said in timeline.speech if said.person == timeline.wearer), timeline.cutoffs)

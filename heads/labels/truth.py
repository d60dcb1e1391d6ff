"""What forecasts are scored against: the targets and events of several recordings, with their rows joined."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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
    """There is a row for each cutoff of each recording, in the order of the timelines."""

    def __init__(self, timelines: Sequence[Timeline], label_rule: str, events: list[Events] | None = None) -> None:
        """`events` saves finding those of the timelines again."""
        self.timelines = timelines
        self.label_rule = label_rule
        self.events = events or [find_events(timeline) for timeline in timelines]

        # Where each row comes from.
        lengths = [timeline.cutoffs for timeline in timelines]
        self.first_rows = np.cumsum([0, *lengths])
        self.recording = np.repeat(np.arange(len(timelines)), lengths)
        self.cutoff = np.arange(len(self.recording)) - self.first_rows[self.recording] + 1
        groups, of_recording = np.unique([timeline.group for timeline in timelines], return_inverse=True)
        self.conversations: list[str] = groups.tolist()
        self.conversation = of_recording[self.recording]

        # What happens after each row's cutoff.
        activities = [
            targets.activity(timeline.speech, timeline.wearer, timeline.cutoffs, label_rule) for timeline in timelines
        ]
        self.targets = np.concatenate([targets.bins_ahead(active) for active in activities])  # [rows, 10, 3] bool
        self.has_next_bin = targets.has_target(self.targets[:, 0])  # all but each recording's last cutoff
        self.starts_next = self._in_next_bin(lambda segment: segment.start)
        self.stops_next = self._in_next_bin(lambda segment: segment.stop)

        # What the wearer did in the bin before it.
        self.was_speaking = np.concatenate(activities)[:, WEARER]
        self.just_spoke = np.concatenate([_wearer_microseconds(timeline) for timeline in timelines])

        # The rows of each kind of event.
        self.onsets = self._windows(lambda events: events.onsets)
        self.yields = self._windows(lambda events: events.yields)
        self.exchange_rows = self._rows(lambda events: events.exchanges)
        self.silence_rows = self._rows(lambda events: events.silences)
        self.hold_rows = self._rows(lambda events: events.holds)
        self.pauses, self._pauses_excluded = self._find_pauses()

    def rows_of(self, recording: int) -> slice:
        return slice(self.first_rows[recording], self.first_rows[recording + 1])

    def part(self, recordings: Iterable[int]) -> tuple["Truth", np.ndarray]:
        """The truth of only these recordings, and which rows of the whole they are."""
        chosen = list(recordings)
        rows = np.concatenate([np.r_[self.rows_of(number)] for number in chosen])
        timelines = [self.timelines[number] for number in chosen]
        events = [self.events[number] for number in chosen]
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
        after_wearer = self.pauses["after_wearer"]
        wearer_next = self.pauses["wearer_next"]
        return {
            "pauses_after_others": int((~after_wearer).sum()),
            "wearer_next_after_others": int((~after_wearer & wearer_next).sum()),
            "pauses_after_wearer": int(after_wearer.sum()),
            "wearer_next_after_wearer": int((after_wearer & wearer_next).sum()),
        }

    def excluded(self) -> dict[str, int]:
        of_events = {rule: sum(events.excluded[rule] for events in self.events) for rule in self.events[0].excluded}
        return of_events | self._pauses_excluded

    def _recordings(self) -> Iterator[tuple[int, Timeline, Events]]:
        """Each recording's first row, timeline and events."""
        return zip(self.first_rows[:-1].tolist(), self.timelines, self.events, strict=True)

    def _rows(self, spans: Callable[[Events], list[Span]]) -> np.ndarray:
        rows: list[int] = []
        for first, _, events in self._recordings():
            for span in spans(events):
                rows.extend(first + row for row in span.rows)
        return np.array(rows, int)

    def _in_next_bin(self, edge: Callable[[Span], int]) -> np.ndarray:
        """For each row, whether this edge of one of the wearer's segments lies in the bin after its cutoff."""
        marked = np.zeros(len(self.recording), bool)
        for first, timeline, events in self._recordings():
            segments = events.segments.get(timeline.wearer, [])
            cutoffs = np.array([edge(segment) // STEP_MS for segment in segments], int)
            marked[first + cutoffs[cutoffs > 0] - 1] = True
        return marked

    def _windows(self, boundaries: Callable[[Events], list[Boundary]]) -> HitWindows:
        found = []
        for first_row, _, events in self._recordings():
            for boundary in boundaries(events):
                window = boundary.window.rows
                found.append((first_row, boundary.time, window[0], window[-1]))
        first, time, opens, closes = np.array(found, int).reshape(-1, 4).T[..., None]  # each is [events, 1]
        steps_back = np.arange(PROTOCOL.lead // STEP_MS)[::-1]
        rows = np.maximum(opens, closes - steps_back)
        lags = ((rows + 1) * STEP_MS - time) / 1000
        return HitWindows(first + rows, lags)

    def _find_pauses(self) -> tuple[np.ndarray, dict[str, int]]:
        """The judged pauses of all the recordings, and how many each rule left out."""
        found = []
        excluded = dict.fromkeys(PAUSE_EXCLUSIONS, 0)
        for first, timeline, events in self._recordings():
            pauses, left_out = find_pauses(timeline, events.segments)
            pauses["row"] += first
            found.append(pauses)
            for rule, count in left_out.items():
                excluded[rule] += count
        return np.concatenate(found), excluded


def _wearer_microseconds(timeline: Timeline) -> np.ndarray:
    """How long the wearer speaks in each bin."""
    speech = [said for said in timeline.speech if said.person == timeline.wearer]
    return targets.spoken(speech, timeline.cutoffs)

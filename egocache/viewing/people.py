"""Each person's name and colour, and the lanes that their speech is drawn in."""

from collections import Counter, defaultdict
from typing import NamedTuple

from egocache import plan
from egocache.recordings import UNKNOWN_PERSON
from egocache.store.reader import CachedRecording
from egocache.viewing.canvas import FAINT, SPEAKERS, TRACK, WEARER, Colour
from egocache.viewing.scene import Scene

STEP_MICROSECONDS = plan.MICROSECONDS // plan.STEPS_PER_SECOND

Spans = dict[int, list[tuple[float, float]]]  # of speech, in steps, by person


class Lane(NamedTuple):
    name: str
    colour: Colour
    spans: list[tuple[float, float]]  # of speech, in steps
    person: int | None  # None where several people share the lane

    def speaks_at(self, step: int) -> bool:
        return any(start <= step < stop for start, stop in self.spans)


class Sighting(NamedTuple):
    person: int  # an untied track's number is never a speaker's
    name: str
    colour: Colour
    corners: tuple[float, ...]  # as fractions of the picture


def _speech_in(stored: CachedRecording, steps: range) -> tuple[Spans, Counter[int]]:
    """Each person's speech that touches these steps, and how long they talk in the whole recording."""
    spans: Spans = {}
    talk: Counter[int] = Counter()
    for said in stored.speech():
        start = said.start_us / STEP_MICROSECONDS
        stop = said.end_us / STEP_MICROSECONDS
        talk[said.person] += said.end_us - said.start_us
        if start < steps.stop and stop > steps.start:
            spans.setdefault(said.person, []).append((start, stop))
    return spans, talk


class People:
    """Each speaker has a lane and a colour. If they are too many, those go to the main speakers heard in `steps`."""

    def __init__(self, scene: Scene, steps: range) -> None:
        self._names = scene.names
        self._wearer = scene.stored.wearer
        self.tied = not scene.stored.boxes_by  # whether a box's person is a speaker
        spans, talk = _speech_in(scene.stored, steps)
        others = [person for person, _ in talk.most_common() if person not in (self._wearer, UNKNOWN_PERSON)]
        if len(others) > len(SPEAKERS):
            others = [person for person in others if person in spans][: len(SPEAKERS)]
        self._colours = dict(zip(others, SPEAKERS, strict=False))
        self.lanes = self._lanes(others, spans)
        self.in_view = self._sightings(scene.stored, steps)

    def _lanes(self, others: list[int], spans: Spans) -> list[Lane]:
        """The wearer's lane, one for each of `others`, and one that everybody else shares."""
        people = sorted(others)
        if self._wearer is not None:
            people.insert(0, self._wearer)
        lanes = [Lane(self._name(person), self._colour(person), spans.get(person, []), person) for person in people]
        rest = [person for person in spans if person not in people]
        if rest:
            name = "unknown" if rest == [UNKNOWN_PERSON] else "everyone else"
            lanes.append(Lane(name, FAINT, [span for person in rest for span in spans[person]], None))
        return lanes

    def _sightings(self, stored: CachedRecording, steps: range) -> dict[int, list[Sighting]]:
        """Who is in view, by slot."""
        in_view: dict[int, list[Sighting]] = defaultdict(list)
        seen = stored.sightings()
        if seen is None:
            return in_view
        first_slot, _ = plan.recent_slots(steps.start)
        near = (seen["slot"] >= first_slot) & (seen["slot"] < plan.count_slots(steps.stop))
        columns = (seen[name][near].tolist() for name in ("slot", "person", "x1", "y1", "x2", "y2"))
        for slot, person, *corners in zip(*columns, strict=True):
            name = self._name(person) if self.tied else self._track(person)
            colour = self._colour(person) if self.tied else TRACK
            in_view[slot].append(Sighting(person, name, colour, tuple(corners)))
        return in_view

    def _given(self, person: int) -> str | None:
        return self._names[person] if 0 <= person < len(self._names) else None

    def _name(self, person: int) -> str:
        name = self._given(person)
        noun = "person" if self.tied else "speaker"
        if name is None:
            return f"{noun} #{person}"
        if name.isdigit() or (not self.tied and name.startswith("track")):
            return f"{noun} {name}"
        return name

    def _track(self, person: int) -> str:
        name = self._given(person) or f"#{person}"
        return name if name.startswith("track") else f"track {name}"

    def _colour(self, person: int) -> Colour:
        return WEARER if person == self._wearer else self._colours.get(person, FAINT)

"""Each person's name and colour, and the lanes that their speech is drawn in."""

from collections import Counter, defaultdict
from typing import NamedTuple

from egocache import plan
from egocache.recordings import UNKNOWN_PERSON
from egocache.viewing.canvas import FAINT, SPEAKERS, TRACK, WEARER, Colour
from egocache.viewing.scene import Scene

STEP_MICROSECONDS = plan.MICROSECONDS // plan.STEPS_PER_SECOND


class Lane(NamedTuple):
    name: str
    colour: Colour
    spans: list[tuple[float, float]]  # of speech, in steps
    person: int | None  # None where several people share the lane


class Sighting(NamedTuple):
    person: int  # an untied track's number is never a speaker's
    name: str
    colour: Colour
    corners: tuple[float, ...]  # as fractions of the picture


class People:
    """Each speaker has a lane and a colour. If they are too many, those go to the main speakers heard in `steps`."""

    def __init__(self, scene: Scene, steps: range) -> None:
        stored, self._names = scene.stored, scene.names
        self._wearer, self.tied = stored.wearer, not stored.boxes_by
        spans, talk = defaultdict(list), Counter[int]()
        for said in stored.speech():
            start, stop = said.start_us / STEP_MICROSECONDS, said.end_us / STEP_MICROSECONDS
            talk[said.person] += said.end_us - said.start_us
            if start < steps.stop and stop > steps.start:
                spans[said.person].append((start, stop))
        ranked = [person for person, _ in talk.most_common() if person not in (self._wearer, UNKNOWN_PERSON)]
        own = ranked if len(ranked) <= len(SPEAKERS) else [each for each in ranked if each in spans][: len(SPEAKERS)]
        self._colours = dict(zip(own, SPEAKERS, strict=False))
        own = [*([] if self._wearer is None else [self._wearer]), *sorted(own)]
        self.lanes = [Lane(self._name(each), self._colour(each), spans.pop(each, []), each) for each in own]
        if spans:
            name = "unknown" if spans.keys() == {UNKNOWN_PERSON} else "everyone else"
            self.lanes.append(Lane(name, FAINT, [span for each in spans.values() for span in each], None))

        self.in_view: dict[int, list[Sighting]] = defaultdict(list)  # by slot
        if (seen := stored.sightings()) is not None:
            near = (seen["slot"] >= plan.recent_slots(steps.start)[0]) & (seen["slot"] < plan.count_slots(steps.stop))
            columns = (seen[name][near].tolist() for name in ("slot", "person", "x1", "y1", "x2", "y2"))
            for slot, person, *corners in zip(*columns, strict=True):
                look = (self._name(person), self._colour(person)) if self.tied else (self._track(person), TRACK)
                self.in_view[slot].append(Sighting(person, *look, tuple(corners)))

    def _given(self, person: int) -> str | None:
        return self._names[person] if 0 <= person < len(self._names) else None

    def _name(self, person: int) -> str:
        name = self._given(person)
        if name is None or name.isdigit() or (not self.tied and name.startswith("track")):
            name = f"{'person' if self.tied else 'speaker'} {f'#{person}' if name is None else name}"
        return name

    def _track(self, person: int) -> str:
        name = self._given(person) or f"#{person}"
        return name if name.startswith("track") else f"track {name}"

    def _colour(self, person: int) -> Colour:
        return WEARER if person == self._wearer else self._colours.get(person, FAINT)

"""The people in view and their vectors.

A sighting is one person's box in one slot. A lane is a position on the people axis of a batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from egocache import CachedRecording, mean_over_people, mean_under_box
from egocache.constants import SLOTS_PER_SECOND
from heads.batches.joining import JoinedRecording
from heads.batches.vectors import SLOTS_AT_ONCE, Vectors, lookup, numbered
from heads.labels import targets
from heads.labels.timelines import SIGHTING, box_coverage, read_sightings

EDGES = ("x1", "y1", "x2", "y2")
MAX_LANES = 8
REST_SLOTS = 10 * SLOTS_PER_SECOND  # a cache may give a detected track's number to another after 10 s without a box


@dataclass(frozen=True, eq=False)
class People:
    """Sightings are numbered by slot and then from left to right, so their order says nothing about a person's id."""

    boxes: np.ndarray  # of dtype SIGHTING; its `person` says where the vector is stored and whose speech it is
    track: np.ndarray  # [sightings]: the id by which a head follows a person, which a counterfactual may change
    slots: np.ndarray  # [cutoffs, 2]: the two latest slots at each cutoff
    moved: bool = False  # the boxes have moved, so their vectors must be pooled again from the tokens

    @classmethod
    def sorted(cls, boxes: np.ndarray, slots: np.ndarray, moved: bool = False) -> "People":
        boxes = np.sort(boxes, order=["slot", *EDGES])
        return cls(boxes, boxes["person"].astype(int), slots, moved)

    @cached_property
    def by_slot(self) -> np.ndarray:
        """[slots, places]: each slot's sightings, padded with -1."""
        slot = self.boxes["slot"]
        place = np.arange(len(slot)) - slot.searchsorted(slot)
        table = np.full((self.slots[-1, -1] + 1, place.max(initial=0) + 1), -1, np.int32)
        table[slot, place] = np.arange(len(slot))
        return table

    def latest_slot(self, rows: np.ndarray) -> np.ndarray:
        return lookup(self.slots[:, -1], rows)

    def history(self, rows: np.ndarray, length: int, tracked: bool) -> np.ndarray:
        """Sightings as [rows, slots, lanes], newest slot first. With `tracked`, a person keeps one lane in a row."""
        seen = lookup(self.by_slot, self.latest_slot(rows)[:, None] - np.arange(length))
        return in_lanes(seen, self.track) if tracked else seen[..., :MAX_LANES]

    def ages(self) -> np.ndarray:
        """For each sighting, the number of slots for which its track had been in view without a break."""
        order = np.lexsort((self.boxes["slot"], self.track))
        new_track = np.diff(self.track[order], prepend=-1) != 0
        after_gap = np.diff(self.boxes["slot"][order], prepend=0) != 1
        places = np.arange(len(order))
        latest_break = np.maximum.accumulate(np.where(new_track | after_gap, places, 0))
        ages = np.empty(len(order))
        ages[order] = places - latest_break
        return ages

    def crowds(self) -> np.ndarray:
        """For each sighting, the number of people in view in its slot."""
        return (self.by_slot >= 0).sum(1)[self.boxes["slot"]]


class Speakers:
    """Looks up whether the person of a sighting spoke in the bin that ends at a row's cutoff."""

    def __init__(self, recording: JoinedRecording, people: People, label_rule: str) -> None:
        speech = recording.timeline.speech
        self._person = people.boxes["person"]
        self._spoke = np.zeros((recording.cutoffs, self._person.max(initial=0) + 1), bool)
        for person in np.unique(self._person).tolist():
            as_wearer = targets.activity(speech, person, recording.cutoffs, label_rule)
            self._spoke[:, person] = as_wearer[:, targets.WEARER]

    def __call__(self, rows: np.ndarray, sightings: np.ndarray) -> np.ndarray:
        return self._spoke[rows.clip(0), lookup(self._person, sightings, 0)] & (sightings >= 0)


def people_in(source: CachedRecording | None, cutoffs: int) -> People:
    """`source` is the recording in the cache that has its `person` arrays, or None if it has no boxes."""
    boxes = None if source is None else read_sightings(source)
    if source is None or boxes is None:
        return People.sorted(np.empty(0, SIGHTING), np.zeros((cutoffs, 2), np.int32))
    valid = source.read("person_valid")
    boxes = boxes[boxes["person"] < valid.shape[1]]
    has_vector = valid[boxes["slot"], boxes["person"]]
    return People.sorted(boxes[has_vector], source.read("slots"))


def with_reuse_undone(people: People) -> People:
    """For detected tracks: a number that returns after a rest is taken for a new person, who gets a new track."""
    order = np.lexsort((people.boxes["slot"], people.track))
    begins = np.diff(people.track[order], prepend=-1) != 0
    rested = np.diff(people.boxes["slot"][order], prepend=0) >= REST_SLOTS
    track = np.empty_like(people.track)
    track[order] = (begins | rested).cumsum() - 1
    return replace(people, track=track)


def in_lanes(seen: np.ndarray, track: np.ndarray) -> np.ndarray:
    """Rearrange sightings [rows, steps, places] so that each track has one lane, in order of first appearance."""
    row, step, place = np.nonzero(seen >= 0)
    found = seen[row, step, place]
    keys = row * (track.max(initial=0) + 1) + track[found]  # one key for each track in each row
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    # Count the lanes that are open by each sighting. A track's lane is that count at its first one, within its row.
    opened = np.bincount(first, minlength=len(keys)).cumsum()
    lane = opened[first][which] - opened[row.searchsorted(row)]
    kept = lane < MAX_LANES
    lanes = np.full((*seen.shape[:2], lane[kept].max(initial=0) + 1), -1, np.int32)
    lanes[row[kept], step[kept], lane[kept]] = found[kept]
    return lanes


def person_vectors(people: People, sources: Mapping[str, CachedRecording], shape: tuple[int, ...]) -> Vectors:
    """One vector for each sighting. A row sees those of its latest slot."""

    def read_part(boxes: np.ndarray) -> np.ndarray:
        first = boxes["slot"][0]
        stop = boxes["slot"][-1] + 1
        slots = boxes["slot"] - first
        if not people.moved:
            return sources["person"].read("person", first, stop)[slots, boxes["person"]]
        grids = sources["visual"].read("visual", first, stop)
        coverages = box_coverage(boxes, grids.shape[1:3]).astype(np.float32)
        pairs = zip(slots, coverages, strict=True)
        return np.array([mean_under_box(grids[slot], coverage) for slot, coverage in pairs])

    def read(start: int, stop: int) -> np.ndarray:
        boxes = people.boxes[start:stop]
        parts = boxes["slot"] // SLOTS_AT_ONCE
        found = np.empty((stop - start, *shape), "f2")
        for part in np.unique(parts):
            found[parts == part] = read_part(boxes[parts == part])
        return found

    return Vectors(lambda rows: lookup(people.by_slot, people.latest_slot(rows)), read, shape)


def pooled_again(people: People, sources: Mapping[str, CachedRecording], shape: tuple[int, ...]) -> Vectors:
    """The array `pooled`, computed from these sightings in place of the stored ones."""
    each_person = person_vectors(people, sources, shape)
    # Each cutoff pools the sightings of its two slots, which are those from its start up to its stop.
    starts = people.boxes["slot"].searchsorted(people.slots[:, 0])
    stops = people.boxes["slot"].searchsorted(people.slots[:, 1], "right")
    numbers = numbered(starts < stops)

    def read(start: int, stop: int) -> np.ndarray:
        first = starts[start]
        found = each_person.read(first, max(first, stops[stop - 1]))
        in_view = (found[starts[row] - first : stops[row] - first] for row in range(start, stop))
        return np.array([mean_over_people([seen], *shape) for seen in in_view], "f2")

    return Vectors(lambda rows: lookup(numbers, rows), read, shape)

"""The people in view, slot by slot, and their vectors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from egocache import CachedRecording
from heads.batches.vectors import SLOTS_AT_ONCE, Table, lookup, numbered
from heads.labels.timelines import SIGHTING, coverage, read_sightings

MAX_LANES = 8
SLOTS_PER_SECOND = 2


@dataclass(frozen=True, eq=False)
class People:
    """Sightings are numbered by slot and then from left to right, so no order follows from an id."""

    boxes: np.ndarray  # SIGHTING; its `person` says where the vector is stored and whose speech it is
    track: np.ndarray  # [sightings]: the id that routes state
    slots: np.ndarray  # [cutoffs, 2], as stored
    moved: bool = False  # the boxes are not those that the stored vectors were pooled under

    @classmethod
    def sorted(cls, boxes: np.ndarray, slots: np.ndarray, moved: bool = False) -> "People":
        boxes = np.sort(boxes, order=["slot", "x1", "y1", "x2", "y2"])
        return cls(boxes, boxes["person"].astype(int), slots, moved)

    @cached_property
    def by_slot(self) -> np.ndarray:
        """[slots, places]: each slot's sightings, and then -1."""
        slot = self.boxes["slot"]
        place = np.arange(len(slot)) - slot.searchsorted(slot)
        table = np.full((self.slots[-1, -1] + 1, place.max(initial=0) + 1), -1, np.int32)
        table[slot, place] = np.arange(len(slot))
        return table

    def latest_slot(self, rows: np.ndarray) -> np.ndarray:
        return lookup(self.slots[:, -1], rows)

    def history(self, rows: np.ndarray, length: int, identity: bool) -> np.ndarray:
        """Sightings, [rows, slots, lanes], newest slot first. Without identity a lane is only a place in its slot."""
        seen = lookup(self.by_slot, self.latest_slot(rows)[:, None] - np.arange(length))
        return in_lanes(seen, self.track) if identity else seen[..., :MAX_LANES]

    def ages(self) -> np.ndarray:
        """[sightings]: for how many slots before its track had been in view without a break."""
        order = np.lexsort((self.boxes["slot"], self.track))
        breaks = (np.diff(self.track[order], prepend=-1) != 0) | (np.diff(self.boxes["slot"][order], prepend=0) != 1)
        ages, places = np.empty(len(order)), np.arange(len(order))
        ages[order] = places - np.maximum.accumulate(places * breaks)
        return ages

    def crowds(self) -> np.ndarray:
        """[sightings]: how many are in view in its slot."""
        return (self.by_slot >= 0).sum(1)[self.boxes["slot"]]


def read_people(source: CachedRecording | None, cutoffs: int) -> People:
    """`source` holds the recording's `person` arrays, where anybody has a box."""
    if source is None or (boxes := read_sightings(source)) is None:
        return People.sorted(np.empty(0, SIGHTING), np.zeros((cutoffs, 2), np.int32))
    valid = source.read("person_valid")
    boxes = boxes[boxes["person"] < valid.shape[1]]
    return People.sorted(boxes[valid[boxes["slot"], boxes["person"]]], source.read("slots"))


def in_lanes(seen: np.ndarray, track: np.ndarray) -> np.ndarray:
    """[rows, steps, places] of sightings to a lane for each track, in the order in which a row first lists them."""
    row, step, place = np.nonzero(seen >= 0)
    found = seen[row, step, place]
    keys = row * (track.max(initial=0) + 1) + track[found]
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    opened = np.bincount(first, minlength=len(keys)).cumsum()
    lane = opened[first][which] - opened[row.searchsorted(row)]
    kept = lane < MAX_LANES
    lanes = np.full((*seen.shape[:2], lane[kept].max(initial=0) + 1), -1, np.int32)
    lanes[row[kept], step[kept], lane[kept]] = found[kept]
    return lanes


def read_vectors(
    people: People, sources: Mapping[str, CachedRecording], start: int, stop: int, width: int
) -> np.ndarray:
    """Of the sightings from one number up to another."""
    boxes, found = people.boxes[start:stop], np.empty((stop - start, width), "f2")
    for part in np.unique(boxes["slot"] // SLOTS_AT_ONCE):
        chosen = boxes["slot"] // SLOTS_AT_ONCE == part
        own, first = boxes[chosen], boxes["slot"][chosen][0]
        array = "visual" if people.moved else "person"
        stored = sources[array].read(array, first, own["slot"][-1] + 1)
        if people.moved:
            shares = coverage(own, stored.shape[1:3]).astype(np.float32)
            pairs = zip(shares, own["slot"], strict=True)
            found[chosen] = [np.tensordot(share / share.sum(), stored[slot - first]) for share, slot in pairs]
        else:
            found[chosen] = stored[own["slot"] - first, own["person"]]
    return found


def pooled_again(people: People, sources: Mapping[str, CachedRecording], width: int) -> Table:
    """`pooled`, from these sightings and not the stored ones."""
    slot = people.boxes["slot"]
    starts, stops = slot.searchsorted(people.slots[:, 0]), slot.searchsorted(people.slots[:, 1], "right")
    numbers = numbered(starts < stops)

    def read(start: int, stop: int) -> np.ndarray:
        means, first = np.zeros((stop - start, width), "f2"), starts[start]
        found = read_vectors(people, sources, first, max(first, stops[stop - 1]), width)
        for row in numbers[start:stop][numbers[start:stop] >= 0]:
            means[row - start] = found[starts[row] - first : stops[row] - first].mean(0, np.float32)
        return means

    return Table(lambda rows: lookup(numbers, rows), read, (width,))

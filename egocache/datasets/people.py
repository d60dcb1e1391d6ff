"""Turns the names in labels and boxes into the anonymous numbers that a cache stores."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from egocache.errors import EgocacheError
from egocache.recordings import (
    BOX_FIELDS,
    MAX_TRACKS,
    TRACK_REST_US,
    UNKNOWN_PERSON,
    Annotations,
    Box,
    Speech,
    Utterance,
)


def anonymise(
    utterances: Iterable[Utterance] | None, wearer: str | None, boxes: Iterable[Box] | None, where: object
) -> Annotations:
    """Number people by their first box, then by their first utterance, so that later events never renumber a track."""
    numbers: dict[str, int] = {}

    def number(name: str) -> int:
        return numbers.setdefault(name, len(numbers))

    def track(name: str) -> int:
        person = number(name)
        if person >= MAX_TRACKS:
            raise EgocacheError(f"{where}: too many people have boxes; the limit is {MAX_TRACKS} a recording")
        return person

    def numbered(said: Utterance) -> Speech:
        person = UNKNOWN_PERSON if said.speaker is None else number(said.speaker)
        addressees = None if said.addressees is None else tuple(map(number, said.addressees))
        return Speech(person, max(0, said.start_us), said.end_us, addressees, said.to_group)

    table = None
    if boxes is not None:
        table = np.fromiter(((box.time_us, track(box.person), *box[2:]) for box in boxes), BOX_FIELDS)
        table = table[np.argsort(table["time_us"], kind="stable")]
        # The boxes may have come in any order, so the numbers are given again by time.
        _, first_rows = np.unique(table["person"], return_index=True)
        rank = first_rows.argsort().argsort()
        table["person"] = rank[table["person"]]
        numbers.update({name: int(rank[old]) for name, old in numbers.items()})
    tracks = len(numbers)
    speech = worn_by = None
    if utterances is not None:
        in_order = sorted(utterances, key=lambda said: (said.start_us, said.end_us, said.speaker or ""))
        speech = tuple(numbered(said) for said in in_order if said.end_us > max(0, said.start_us))
        worn_by = None if wearer is None else number(wearer)
    names = tuple(sorted(numbers, key=number))
    return Annotations(speech, worn_by, table, tracks, names)


def number_tracks(boxes: Iterable[Box], where: object) -> Annotations:
    """Number detected tracks. A cache has a column for each number, so a new track takes one that has rested.

    A reader tells the two tracks apart by that rest. No box changes the number of an earlier one.
    """
    last_boxes: list[Box] = []  # by number
    numbers: dict[str, int] = {}

    def free_number(time_us: int) -> int:
        oldest = min(range(len(last_boxes)), key=lambda number: last_boxes[number].time_us, default=None)
        if oldest is None or time_us - last_boxes[oldest].time_us <= TRACK_REST_US:
            return len(last_boxes)
        del numbers[last_boxes[oldest].person]
        return oldest

    def numbered(box: Box) -> Box:
        if box.person not in numbers:
            numbers[box.person] = free_number(box.time_us)
        number = numbers[box.person]
        if number == len(last_boxes):
            last_boxes.append(box)
        last_boxes[number] = box
        return box._replace(person=str(number + 1))

    return anonymise(None, None, map(numbered, sorted(boxes, key=lambda box: box.time_us)), where)


def with_tracks(speakers: Annotations, tracks: Annotations, made_by: str) -> Annotations:
    """Join speech and detected tracks. The speakers are numbered after the tracks, so equal names never tie them."""

    def moved(person: int) -> int:
        return person if person == UNKNOWN_PERSON else person + tracks.tracks

    def renumbered(said: Speech) -> Speech:
        addressees = None if said.addressees is None else tuple(map(moved, said.addressees))
        return replace(said, person=moved(said.person), addressees=addressees)

    speech = None if speakers.speech is None else tuple(map(renumbered, speakers.speech))
    wearer = None if speakers.wearer is None else moved(speakers.wearer)
    names = tracks.names + speakers.names
    return Annotations(speech, wearer, tracks.boxes, tracks.tracks, names, speakers.labels_by, made_by)

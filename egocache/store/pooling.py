"""Visual tokens pooled under each person's box."""

from collections.abc import Sequence

import numpy as np

from egocache import plan
from egocache.recordings import MAX_TRACKS, Recording


def boxes_in_use(times_us: np.ndarray, people: np.ndarray, slots: range) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's latest fresh box of each person: the slots and the boxes' indices, by slot and then person."""
    slot, fresh = plan.slot_of_box(times_us)
    latest_first = np.flatnonzero(fresh & (slots.start <= slot) & (slot < slots.stop))[::-1]
    _, first = np.unique(slot[latest_first] * MAX_TRACKS + people[latest_first], return_index=True)
    return slot[latest_first[first]], latest_first[first]


def sightings(boxes: np.ndarray | dict[str, np.ndarray], picture: Sequence[int], cutoffs: int) -> dict[str, np.ndarray]:
    """The slot, person and corners of each box that a slot uses. Corners are fractions, cut to the picture's edges."""
    slot, used = boxes_in_use(boxes["time_us"], boxes["person"], range(plan.count_slots(cutoffs)))
    sides = {"x1": picture[1], "y1": picture[0], "x2": picture[1], "y2": picture[0]}
    edges = {name: (boxes[name][used].astype(float) / side).clip(0, 1) for name, side in sides.items()}
    inside = (edges["x1"] < edges["x2"]) & (edges["y1"] < edges["y2"])
    columns = {"slot": slot, "person": boxes["person"][used], **edges}
    return {name: values[inside] for name, values in columns.items()}


def pool_people(
    recording: Recording, cutoffs: range, tokens: np.ndarray | None, frame_valid: np.ndarray, width: int
) -> dict[str, np.ndarray]:
    """The rows of `pooled`, `person` and their masks, in float32.

    `tokens` [slots, rows, columns, width] and `frame_valid` cover the slots that the cutoffs use, so they start
    one slot before the first cutoff's block. `pooled` is [cutoffs, width]. `person` is [slots - 1, tracks, width],
    since it leaves that earlier slot out.
    """
    first_slot = plan.recent_slots(cutoffs[0])[0]
    boxes = recording.annotations.boxes
    tracks = 1 if boxes is None else recording.annotations.tracks
    person = np.zeros((len(frame_valid), tracks, width), np.float32)
    visible = np.zeros((len(frame_valid), tracks), bool)
    if tokens is not None and recording.picture is not None:
        picture_height, picture_width = recording.picture
        if boxes is not None:
            slots = range(first_slot, first_slot + len(frame_valid))
            used_by, used = boxes_in_use(boxes["time_us"], boxes["person"], slots)
        for index in np.flatnonzero(frame_valid):
            # Without a box file, the whole frame is one track.
            shown = {0: (0.0, 0.0, float(picture_width), float(picture_height))}
            if boxes is not None:
                in_slot = boxes[used[used_by == first_slot + index]].tolist()
                shown = {box[1]: box[2:] for box in in_slot}  # a box is its time, its person and its corners
            for track, box in shown.items():
                vector = under_box(tokens[index], recording.picture, box)
                if vector is not None:
                    person[index, track] = vector
                    visible[index, track] = True
    recent = np.array([plan.recent_slots(cutoff) for cutoff in cutoffs]) - first_slot  # [cutoffs, 2]
    pooled = np.array([mean_over_people([person[slot, visible[slot]] for slot in two], width) for two in recent])
    anyone = visible[recent].any((1, 2))
    return {"pooled": pooled, "pooled_valid": anyone, "person": person[1:], "person_valid": visible[1:]}


def under_box(tokens: np.ndarray, picture: tuple[int, int], box: Sequence[float]) -> np.ndarray | None:
    """The float32 vector of a box in the picture's pixels. None if the box lies outside the picture."""
    height, width = picture
    corners = np.divide([box], (width, height, width, height))
    (coverage,) = token_coverage(corners, tokens.shape[:2])
    under = coverage > 0
    return mean_under_box(tokens[under], coverage[under]).astype(np.float32) if under.any() else None


def token_coverage(corners: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    """The share of each token of a grid that each box covers, as [boxes, rows, columns].

    `corners` is [boxes, 4]: x1, y1, x2 and y2 as fractions of the picture.
    """

    def along(low: np.ndarray, high: np.ndarray, cells: int) -> np.ndarray:
        starts = np.arange(cells)
        return (np.minimum(high[:, None] * cells, starts + 1) - np.maximum(low[:, None] * cells, starts)).clip(0)

    x1, y1, x2, y2 = corners.T
    return along(y1, y2, grid[0])[:, :, None] * along(x1, x2, grid[1])[:, None]


def mean_under_box(tokens: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """The mean of tokens [rows, columns, width], weighted by one box's coverage and computed in its dtype."""
    return np.tensordot(coverage / coverage.sum(), tokens, coverage.ndim)


def mean_over_people(slots: Sequence[Sequence[np.ndarray] | np.ndarray], width: int) -> np.ndarray:
    """A row of `pooled` in float32, from the vectors of the people in each recent slot. It is zero without any."""
    zero = np.zeros(width, np.float32)
    total = sum((sum(vectors, zero) for vectors in slots), zero)
    count = sum(map(len, slots))
    return total / np.float32(max(1, count))

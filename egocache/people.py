"""Visual tokens pooled under each person's box."""

from collections.abc import Sequence

import numpy as np

from egocache import plan
from egocache.recordings import MAX_TRACKS, Recording


def boxes_in_use(times_us: np.ndarray, people: np.ndarray, slots: range) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's latest fresh box of each person: the slots and the boxes' indices, by slot and then person."""
    slot = -(-times_us // plan.SLOT_MICROSECONDS)
    fresh = slot * plan.SLOT_MICROSECONDS - times_us <= plan.MAX_BOX_AGE_MICROSECONDS
    latest_first = np.flatnonzero(fresh & (slots.start <= slot) & (slot < slots.stop))[::-1]
    _, first = np.unique(slot[latest_first] * MAX_TRACKS + people[latest_first], return_index=True)
    return slot[latest_first[first]], latest_first[first]


def sightings(boxes: np.ndarray | dict[str, np.ndarray], picture: Sequence[int], cutoffs: int) -> dict[str, np.ndarray]:
    """The slot, person and corners of each box that a slot uses. Corners are fractions, cut to the picture's edges."""
    slot, used = boxes_in_use(boxes["time_us"], boxes["person"], range(plan.count_slots(cutoffs)))
    sides = {"x1": picture[1], "y1": picture[0], "x2": picture[1], "y2": picture[0]}
    edges = {name: (boxes[name][used].astype(float) / side).clip(0, 1) for name, side in sides.items()}
    inside = (edges["x1"] < edges["x2"]) & (edges["y1"] < edges["y2"])
    return {name: values[inside] for name, values in {"slot": slot, "person": boxes["person"][used], **edges}.items()}


def pool_people(
    recording: Recording, cutoffs: range, tokens: np.ndarray | None, frame_valid: np.ndarray, width: int
) -> dict[str, np.ndarray]:
    """The rows of `pooled`, `person` and their masks, in float32.

    `tokens` [slots, rows, columns, width] and `frame_valid` cover the slots that the cutoffs use, so they start
    one slot before the first cutoff's block.
    """
    first_slot = plan.recent_slots(cutoffs[0])[0]
    boxes = recording.annotations.boxes
    tracks = 1 if boxes is None else recording.annotations.tracks
    person = np.zeros((len(frame_valid), tracks, width), np.float32)
    visible = np.zeros((len(frame_valid), tracks), bool)
    totals = np.zeros((len(frame_valid), width), np.float32)
    if tokens is not None and recording.picture is not None:
        picture_height, picture_width = recording.picture
        if boxes is not None:
            slots = range(first_slot, first_slot + len(frame_valid))
            used_by, used = boxes_in_use(boxes["time_us"], boxes["person"], slots)
        for index in np.flatnonzero(frame_valid):
            shown = {0: (0.0, 0.0, float(picture_width), float(picture_height))}
            if boxes is not None:
                shown = {box[1]: box[2:] for box in boxes[used[used_by == first_slot + index]].tolist()}
            for track, box in shown.items():
                if (vector := under_box(tokens[index], recording.picture, box)) is not None:
                    person[index, track], visible[index, track] = vector, True
                    totals[index] += vector
    recent = np.array([plan.recent_slots(cutoff) for cutoff in cutoffs]) - first_slot
    counts = visible.sum(1)[recent].sum(1)
    pooled = totals[recent].sum(1) / np.maximum(counts, 1).astype(np.float32)[:, None]
    return {"pooled": pooled, "pooled_valid": counts > 0, "person": person[1:], "person_valid": visible[1:]}


def under_box(tokens: np.ndarray, picture: tuple[int, int], box: Sequence[float]) -> np.ndarray | None:
    """The mean of [rows, columns, width], weighted by overlap. None if the box lies outside the picture."""
    rows, row_weights = _overlap(box[1], box[3], picture[0], tokens.shape[0])
    columns, column_weights = _overlap(box[0], box[2], picture[1], tokens.shape[1])
    if not (row_weights.size and column_weights.size):
        return None
    weights = np.outer(row_weights / row_weights.sum(), column_weights / column_weights.sum())
    return np.einsum("rc,rcd->d", weights, tokens[rows, columns].astype("f8")).astype(np.float32)


def _overlap(low: float, high: float, pixels: int, cells: int) -> tuple[slice, np.ndarray]:
    """The cells under a span of pixels, and how much of each it covers."""
    edges = np.arange(cells + 1) * pixels / cells
    covered = np.minimum(high, edges[1:]) - np.maximum(low, edges[:-1])
    under = np.flatnonzero(covered > 0)
    return (slice(under[0], under[-1] + 1) if under.size else slice(0)), covered[under]

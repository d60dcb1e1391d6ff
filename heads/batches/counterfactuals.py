"""Changes to the vision that a trained head sees. Random numbers are drawn in time order, so that all stay causal."""

import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from egocache import EgocacheError
from egocache.constants import MAX_TRACKS, SLOTS_PER_SECOND
from heads.batches.people import People
from heads.fusions import VISION_ARRAYS, split_added
from heads.settings import STEP_SECONDS, Settings, require_multiple


class CounterfactualKind(NamedTuple):
    summary: str
    unit: str | None = None  # what its amount means, if it takes one
    default: float | None = None
    step: float | None = None  # an amount in seconds is a multiple of this. Other amounts lie between 0 and 1.
    lowest: float = 0
    needs_boxes: bool = True
    arrays: tuple[str, ...] = ()  # what it reads besides the fusion's arrays


KINDS = {
    "rename": CounterfactualKind("Gives every person another id."),
    "break": CounterfactualKind("Shuffles the ids of those in view.", "seconds between remappings", 1, 0.5, lowest=0.5),
    "shift": CounterfactualKind("Shows earlier vision.", "seconds into the past", 2, STEP_SECONDS, needs_boxes=False),
    "remove": CounterfactualKind("Masks all vision.", needs_boxes=False),
    "jitter": CounterfactualKind("Moves the boxes.", "SD of each edge, in box sizes", 0.1, arrays=("person", "visual")),
    "dropout": CounterfactualKind("Loses some boxes.", "share of boxes lost", 0.2, arrays=("person",)),
    "fragment": CounterfactualKind("Cuts tracks into pieces.", "chance of a new id at each slot", 0.1),
    "switch": CounterfactualKind("Swaps the ids of two people.", "chance of a swap at each slot", 0.1),
}


class Counterfactual(NamedTuple):
    kind: str
    amount: float | None

    def __str__(self) -> str:
        return self.kind if self.amount is None else f"{self.kind} {self.amount:g}"


def choose_counterfactual(kind: str | None, amount: float | None, settings: Settings) -> Counterfactual | None:
    if kind is None:
        if amount is not None:
            raise EgocacheError("--amount goes with --counterfactual")
        return None
    if kind not in KINDS:
        raise EgocacheError(f"--counterfactual {kind}: choose from {', '.join(KINDS)}")
    seen, row = VISION_ARRAYS & {split_added(array)[0] for array in settings.arrays}, KINDS[kind]
    if not seen or settings.row.reads_labels:
        raise EgocacheError(f"--counterfactual changes local vision, which {settings.fusion} doesn't read")
    if seen == {"visual"} and row.needs_boxes:
        raise EgocacheError(f"--counterfactual {kind}: {settings.fusion} reads no boxes; choose shift or remove")
    if row.needs_boxes and any(split_added(array)[0] == "pooled" for array in settings.row.added):
        raise EgocacheError(f"--counterfactual {kind}: can't change a --with cache's boxes; choose shift or remove")
    if amount is None:
        return Counterfactual(kind, row.default)
    if row.unit is None:
        raise EgocacheError(f"--counterfactual {kind} takes no --amount")
    if row.step:
        require_multiple("amount", amount, row.step, row.lowest)
    elif not 0 <= amount <= 1:
        raise EgocacheError(f"--amount {amount:g}: give the {row.unit}, from 0 to 1")
    return Counterfactual(kind, amount)


def arrays_for(counterfactual: Counterfactual | None) -> tuple[str, ...]:
    return KINDS[counterfactual.kind].arrays if counterfactual else ()


def random_for(recording: str) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(recording.encode()), 1])


def changed(people: People, counterfactual: Counterfactual, recording: str) -> People:
    """Apply a counterfactual. Every amount uses the same random numbers, so that a curve over amounts is smooth."""
    random, kind, amount = random_for(recording), counterfactual.kind, counterfactual.amount or 0
    boxes, track = people.boxes, people.track
    if kind == "jitter":
        return People.sorted(_jittered(boxes, amount * random.standard_normal((len(boxes), 4))), people.slots, True)
    if kind == "dropout":
        return People.sorted(boxes[random.random(len(boxes)) >= amount], people.slots)
    if kind == "rename":
        track = random.permutation(MAX_TRACKS)[track]
    elif kind == "break":
        # Ids are shuffled only among those in view, so every track stays visible in the same slots.
        period = boxes["slot"] // round(amount * SLOTS_PER_SECOND)
        priority = random.random((period.max(initial=0) + 1, MAX_TRACKS))[period, track]
        track = np.empty_like(track)
        track[np.lexsort((priority, boxes["slot"]))] = people.track[np.lexsort((people.track, boxes["slot"]))]
    elif kind == "fragment":
        breaks, track = random.random(len(boxes)) < amount, track.copy()
        for person in np.unique(people.track):
            track[people.track == person] += MAX_TRACKS * breaks[people.track == person].cumsum()
    elif kind == "switch":
        track = _switched(people, amount, random)
    return replace(people, track=track)


def _jittered(boxes: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """A box that leaves the picture or turns inside out is lost."""
    moved = boxes.copy()
    for edge, own in zip(("x1", "y1", "x2", "y2"), noise.T, strict=True):
        moved[edge] = (boxes[edge] + own * (boxes[f"{edge[0]}2"] - boxes[f"{edge[0]}1"])).clip(0, 1)
    return moved[(moved["x1"] < moved["x2"]) & (moved["y1"] < moved["y2"])]


def _switched(people: People, chance: float, random: np.random.Generator) -> np.ndarray:
    """At each slot, with this chance, two people in view swap ids for the rest of the recording."""
    ids, track = np.arange(MAX_TRACKS), people.track.copy()
    for places, (toss, *picks) in zip(people.by_slot, random.random((len(people.by_slot), 3)), strict=True):
        shown = people.track[places[places >= 0]].tolist()
        if toss < chance and len(shown) > 1:
            pair = [shown.pop(int(pick * len(shown))) for pick in picks]
            ids[pair] = ids[pair[::-1]]
        track[places[places >= 0]] = ids[people.track[places[places >= 0]]]
    return track

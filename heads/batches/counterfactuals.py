"""Changes to what a frozen run sees. Each draws its randomness in time order, so none depends on the future."""

import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from egocache import EgocacheError
from heads.batches.people import SLOTS_PER_SECOND, People
from heads.fusions import SIGHT
from heads.settings import Settings, arrays_of, fusion_of, require_multiple

MAX_IDS = 256  # in a cache


class Kind(NamedTuple):
    unit: str | None = None  # of its amount, where it has one
    default: float | None = None
    step: float | None = None  # for seconds; the other amounts lie between 0 and 1


KINDS = {
    "rename": Kind(),
    "break": Kind("seconds between remappings", 1, 0.5),
    "shift": Kind("seconds into the past", 2, 0.2),
    "remove": Kind(),
    "jitter": Kind("SD of each edge, in box sizes", 0.1),
    "dropout": Kind("share of boxes lost", 0.2),
    "fragment": Kind("chance of a new id at each slot", 0.1),
    "switch": Kind("chance of a swap at each slot", 0.1),
}
OF_ALL_VISION = ("shift", "remove")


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
    seen, (unit, default, step) = SIGHT.intersection(arrays_of(settings)), KINDS[kind]
    if not seen or fusion_of(settings).reads_labels:
        raise EgocacheError(f"--counterfactual changes local vision, which {settings.fusion} doesn't read")
    if seen == {"visual"} and kind not in OF_ALL_VISION:
        raise EgocacheError(f"--counterfactual {kind}: {settings.fusion} reads no boxes; choose shift or remove")
    if amount is not None and unit is None:
        raise EgocacheError(f"--counterfactual {kind} takes no --amount")
    if amount is not None and step:
        require_multiple("amount", amount, step, lowest=step if kind == "break" else 0)
    elif amount is not None and not 0 <= amount <= 1:
        raise EgocacheError(f"--amount {amount:g}: give the {unit}, from 0 to 1")
    return Counterfactual(kind, default if amount is None else amount)


def arrays_for(counterfactual: Counterfactual | None) -> tuple[str, ...]:
    """What it needs besides the fusion's own."""
    return (
        {"jitter": ("person", "visual"), "dropout": ("person",)}.get(counterfactual.kind, ()) if counterfactual else ()
    )


def random_for(recording: str) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(recording.encode()), 1])


def changed(people: People, counterfactual: Counterfactual, recording: str) -> People:
    """A larger amount uses the same draws, so that a curve is smooth."""
    random, kind, amount = random_for(recording), counterfactual.kind, counterfactual.amount or 0
    boxes, track = people.boxes, people.track
    if kind == "jitter":
        return People.sorted(_jittered(boxes, amount * random.standard_normal((len(boxes), 4))), people.slots, True)
    if kind == "dropout":
        return People.sorted(boxes[random.random(len(boxes)) >= amount], people.slots)
    if kind == "rename":
        track = random.permutation(MAX_IDS)[track]
    elif kind == "break":
        # Ids are dealt anew among those in view, so every track is visible exactly when it was.
        period = boxes["slot"] // round(amount * SLOTS_PER_SECOND)
        priority = random.random((period.max(initial=0) + 1, MAX_IDS))[period, track]
        track = np.empty_like(track)
        track[np.lexsort((priority, boxes["slot"]))] = people.track[np.lexsort((people.track, boxes["slot"]))]
    elif kind == "fragment":
        breaks, track = random.random(len(boxes)) < amount, track.copy()
        for person in np.unique(people.track):
            track[people.track == person] += MAX_IDS * breaks[people.track == person].cumsum()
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
    """Two who are in view swap ids, for good."""
    ids, track = np.arange(MAX_IDS), people.track.copy()
    for places, (toss, *picks) in zip(people.by_slot, random.random((len(people.by_slot), 3)), strict=True):
        shown = people.track[places[places >= 0]].tolist()
        if toss < chance and len(shown) > 1:
            pair = [shown.pop(int(pick * len(shown))) for pick in picks]
            ids[pair] = ids[pair[::-1]]
        track[places[places >= 0]] = ids[people.track[places[places >= 0]]]
    return track

"""The table of counterfactuals, which change the vision that a trained head sees.

To add one, write its function and add a row. Draw random numbers in time order, so that it stays causal, and draw the
same ones at every amount, so that a curve over amounts is smooth.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from egocache import EgocacheError
from egocache.constants import MAX_TRACKS, SLOTS_PER_SECOND
from heads.batches.people import EDGES, People
from heads.batches.vectors import steps_in
from heads.fusions import MAX_SECONDS, VISION_ARRAYS, split_added
from heads.settings import STEP_SECONDS, Settings, require_multiple


@dataclass(frozen=True)
class CounterfactualKind:
    summary: str
    # Takes a recording's people, the amount and its random numbers. Gives the people that the head is shown.
    change_people: Callable[[People, float, np.random.Generator], People] | None = None
    # Takes rows and the amount. Gives the rows whose vision they are shown, with a negative row for none.
    change_rows: Callable[[np.ndarray, float], np.ndarray] | None = None
    arrays: tuple[str, ...] = ()  # what it reads besides the fusion's arrays
    unit: str | None = None  # what its amount means, if it takes one
    default: float | None = None
    lowest: float = 0
    highest: float = 1
    step: float | None = None  # an amount in seconds is a multiple of this

    @property
    def needs_boxes(self) -> bool:
        return self.change_people is not None


def _rename(people: People, amount: float, random: np.random.Generator) -> People:
    return replace(people, track=random.permutation(MAX_TRACKS)[people.track])


def _break(people: People, seconds: float, random: np.random.Generator) -> People:
    """Ids are shuffled only among those in view, so every track stays visible in the same slots."""
    slot = people.boxes["slot"]
    period = slot // round(seconds * SLOTS_PER_SECOND)
    priorities = random.random((period.max(initial=0) + 1, MAX_TRACKS))
    shuffled = np.lexsort((priorities[period, people.track], slot))
    in_order = np.lexsort((people.track, slot))
    track = np.empty_like(people.track)
    track[shuffled] = people.track[in_order]
    return replace(people, track=track)


def _shift(rows: np.ndarray, seconds: float) -> np.ndarray:
    return rows - steps_in(seconds)


def _remove(rows: np.ndarray, amount: float) -> np.ndarray:
    return np.full_like(rows, -1)


def _jitter(people: People, deviation: float, random: np.random.Generator) -> People:
    """A box that leaves the picture or turns inside out is lost."""
    boxes = people.boxes
    width = boxes["x2"] - boxes["x1"]
    height = boxes["y2"] - boxes["y1"]
    noise = deviation * random.standard_normal((len(boxes), len(EDGES)))
    moved = boxes.copy()
    for edge, size, offset in zip(EDGES, (width, height, width, height), noise.T, strict=True):
        moved[edge] = (boxes[edge] + offset * size).clip(0, 1)
    kept = (moved["x1"] < moved["x2"]) & (moved["y1"] < moved["y2"])
    return People.sorted(moved[kept], people.slots, moved=True)


def _dropout(people: People, share: float, random: np.random.Generator) -> People:
    kept = random.random(len(people.boxes)) >= share
    return People.sorted(people.boxes[kept], people.slots)


def _fragment(people: People, chance: float, random: np.random.Generator) -> People:
    breaks = random.random(len(people.boxes)) < chance
    track = people.track.copy()
    for person in np.unique(people.track):
        theirs = people.track == person
        track[theirs] += MAX_TRACKS * breaks[theirs].cumsum()
    return replace(people, track=track)


def _switch(people: People, chance: float, random: np.random.Generator) -> People:
    """At each slot, with this chance, two people in view swap ids for the rest of the recording."""
    ids = np.arange(MAX_TRACKS)
    track = people.track.copy()
    draws = random.random((len(people.by_slot), 3))
    for places, (toss, *picks) in zip(people.by_slot, draws, strict=True):
        sightings = places[places >= 0]
        shown = people.track[sightings].tolist()
        if toss < chance and len(shown) > 1:
            pair = [shown.pop(int(pick * len(shown))) for pick in picks]
            ids[pair] = ids[pair[::-1]]
        track[sightings] = ids[people.track[sightings]]
    return replace(people, track=track)


COUNTERFACTUALS = {
    "rename": CounterfactualKind("Gives every person another id.", change_people=_rename),
    "break": CounterfactualKind(
        "Shuffles the ids of those in view.",
        change_people=_break,
        unit="seconds between remappings",
        default=1,
        lowest=0.5,
        highest=MAX_SECONDS,
        step=0.5,
    ),
    "shift": CounterfactualKind(
        "Shows earlier vision.",
        change_rows=_shift,
        unit="seconds into the past",
        default=2,
        highest=MAX_SECONDS,
        step=STEP_SECONDS,
    ),
    "remove": CounterfactualKind("Masks all vision.", change_rows=_remove),
    "jitter": CounterfactualKind(
        "Moves the boxes.",
        change_people=_jitter,
        arrays=("person", "visual"),
        unit="SD of each edge, in box sizes",
        default=0.1,
    ),
    "dropout": CounterfactualKind(
        "Loses some boxes.",
        change_people=_dropout,
        arrays=("person",),
        unit="share of boxes lost",
        default=0.2,
    ),
    "fragment": CounterfactualKind(
        "Cuts tracks into pieces.",
        change_people=_fragment,
        unit="chance of a new id at each slot",
        default=0.1,
    ),
    "switch": CounterfactualKind(
        "Swaps the ids of two people.",
        change_people=_switch,
        unit="chance of a swap at each slot",
        default=0.1,
    ),
}


class Counterfactual(NamedTuple):
    """A row of the table, at one amount."""

    kind: str
    amount: float | None

    def __str__(self) -> str:
        return self.kind if self.amount is None else f"{self.kind} {self.amount:g}"

    def changed_people(self, people: People, recording: str) -> People:
        change = COUNTERFACTUALS[self.kind].change_people
        return change(people, self.amount or 0, random_for(recording)) if change else people

    def changed_rows(self, rows: np.ndarray) -> np.ndarray:
        change = COUNTERFACTUALS[self.kind].change_rows
        return change(rows, self.amount or 0) if change else rows


def choose_counterfactual(kind: str | None, amount: float | None, settings: Settings) -> Counterfactual | None:
    """Check `--counterfactual` and `--amount` against the table, and against what the run's head reads."""
    if kind is None:
        if amount is not None:
            raise EgocacheError("--amount goes with --counterfactual")
        return None
    if kind not in COUNTERFACTUALS:
        raise EgocacheError(f"--counterfactual {kind}: choose from {', '.join(COUNTERFACTUALS)}")
    _require_something_to_change(kind, settings)
    row = COUNTERFACTUALS[kind]
    if amount is None:
        return Counterfactual(kind, row.default)
    if row.unit is None:
        raise EgocacheError(f"--counterfactual {kind} takes no --amount")
    if row.step:
        require_multiple("amount", amount, row.step, row.lowest, row.highest)
    elif not row.lowest <= amount <= row.highest:
        raise EgocacheError(f"--amount {amount:g}: give the {row.unit}, from {row.lowest:g} to {row.highest:g}")
    return Counterfactual(kind, amount)


def _require_something_to_change(kind: str, settings: Settings) -> None:
    seen = VISION_ARRAYS & {split_added(array)[0] for array in settings.arrays}
    if not seen or settings.row.is_probe:
        raise EgocacheError(f"--counterfactual changes local vision, which {settings.fusion} doesn't read")
    if not COUNTERFACTUALS[kind].needs_boxes:
        return
    others = " or ".join(name for name, row in COUNTERFACTUALS.items() if not row.needs_boxes)
    if seen == {"visual"}:
        raise EgocacheError(f"--counterfactual {kind}: {settings.fusion} reads no boxes; choose {others}")
    if any(split_added(array)[0] == "pooled" for array in settings.row.added):
        raise EgocacheError(f"--counterfactual {kind}: can't change a --with cache's boxes; choose {others}")


def arrays_for(counterfactual: Counterfactual | None) -> tuple[str, ...]:
    return COUNTERFACTUALS[counterfactual.kind].arrays if counterfactual else ()


def random_for(recording: str) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(recording.encode()), 1])

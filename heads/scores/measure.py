"""What defines a measure. The measures themselves are the rows of the table in measures.py."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from heads.labels.truth import Truth
from heads.scores.forecast import Forecast

PERCENT = "%"
SECONDS = "s"
PER_MINUTE = "a minute"
COUNT = "count"


class Kind(Enum):
    """What a measure reads. The value is its part of metrics.json."""

    DENSE = "dense"  # every class and horizon, which the controls don't forecast
    EVENTS = "events"  # the wearer's score for the next 0.2 s
    PAUSES = "pauses"  # the score at each mutual pause


class Place(Enum):
    """The tables and figures that show measures."""

    SUMMARY = auto()  # what `heads fit` and `heads info` print
    AP = auto()  # the first half of the main table, and "Main AP scores" in `heads eval`
    HEADLINE = auto()  # the second half of the main table
    ENTRIES = auto()  # has a row for each aim
    YIELDS = auto()
    PAUSES = auto()
    CONVERSATIONS = auto()
    FURTHER = auto()  # "Further measures", in `heads eval` and the report
    COMPARISON = auto()  # `heads compare`, and the report's differences
    FINDINGS = auto()  # the report's first table
    CURVES = auto()  # against the amount of a counterfactual
    PUBLISHED = auto()  # beside a paper's figures

    def at(self, rank: float = math.inf, label: str | None = None) -> "Spot":
        return Spot(self, rank, label)


# The other places say in a note what is in percent.
MARKS_PERCENT = (Place.SUMMARY, Place.FURTHER, Place.CURVES)


class Spot(NamedTuple):
    place: Place
    rank: float  # the lowest comes first, and equal ones keep the order of the table
    label: str | None  # replaces the title


class Cost(NamedTuple):
    """How a verdict names a change for the worse, which is a way of paying for fewer false entries."""

    words: str
    notable: float  # a change this large is named beside a gain even if its interval holds zero


@dataclass(frozen=True, kw_only=True)
class Measure:
    name: str  # its key in JSON
    title: str
    unit: str
    range: tuple[float, float]
    digits: int
    higher_is_better: bool
    kind: Kind
    rests_on: Callable[[Truth], np.ndarray]  # the rows of the events or cutoffs that it is computed from
    compute: Callable[[Forecast], np.ndarray]  # gives [resamples], or [ways, resamples] at a threshold
    shown: Sequence[Spot] = (Place.FURTHER.at(), Place.COMPARISON.at())
    cost: Cost | None = None
    aim: int | None = None  # the onset recall that its threshold was set for, in percent
    rate_over: str | None = None  # for a rate, the count of minutes that it is measured over
    in_ap_curves: tuple[str | int, ...] = ()  # its path in metrics.json, if it is part of the AP by horizon
    required: bool = False  # in metrics.json. Never set this on a new measure, since stored runs lack it.

    @property
    def width(self) -> float:
        lowest, highest = self.range
        return highest - lowest

    @property
    def worse(self) -> int:
        """The sign of a change for the worse."""
        return -1 if self.higher_is_better else 1

    @property
    def in_a_sentence(self) -> str:
        return self.title[0].lower() + self.title[1:]

    def spot(self, place: Place) -> Spot | None:
        return next((spot for spot in self.shown if spot.place is place), None)

    def heading(self, place: Place) -> str:
        """What it is called in this place, with its unit."""
        spot = self.spot(place)
        heading = spot.label if spot and spot.label else self.title
        goes_without_saying = self.unit == PERCENT and place not in MARKS_PERCENT
        is_in_the_title = self.unit in (PER_MINUTE, COUNT, "")
        if not (goes_without_saying or is_in_the_title):
            heading += f" ({self.unit})"
        if self.aim and place is Place.COMPARISON:
            heading += f", aiming at {self.aim}%"
        return heading

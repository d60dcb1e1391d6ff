"""The table of measures. Add a row to MEASURES, and `heads eval`, `heads compare` and the report show it."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter

import numpy as np

from egocache.constants import STEPS_PER_SECOND
from heads.labels.events import DEFAULT_RECALL, PROTOCOL
from heads.labels.pauses import SIDES
from heads.labels.targets import CLASSES, HORIZONS, ROWS_PER_MINUTE, WEARER
from heads.labels.truth import Truth
from heads.scores.average_precision import offset_ap, onset_ap
from heads.scores.forecast import Forecast, Judge
from heads.scores.measure import COUNT, PER_MINUTE, PERCENT, SECONDS, Cost, Kind, Measure, Place, Spot
from heads.scores.next_speaker import pause_auc
from heads.scores.thresholds import YIELD_KEY, at_entry_threshold, at_yield_threshold, entry_key

LEAD_SECONDS = PROTOCOL.lead / 1000

# What several of the measures that every stored run has share.
_percent = partial(Measure, unit=PERCENT, range=(0, 100), digits=1, higher_is_better=True, required=True)
_ap = partial(_percent, digits=2)
_dense_ap = partial(_ap, kind=Kind.DENSE, rests_on=lambda truth: np.flatnonzero(truth.has_next_bin))
_less_is_better = partial(Measure, kind=Kind.EVENTS, digits=2, higher_is_better=False, required=True)
_rate = partial(_less_is_better, unit=PER_MINUTE, range=(0, ROWS_PER_MINUTE))
_latency = partial(_less_is_better, unit=SECONDS, range=(-LEAD_SECONDS, 0))


def at_threshold(key: str, judge: Judge, field: str) -> Callable[[Forecast], np.ndarray]:
    """Computes a measure that is one field of what `judge` finds at a held-out threshold."""
    return lambda forecast: np.stack([getattr(found, field) for found in forecast.at_threshold(key, judge)])


def _map_at(horizon: int) -> Measure:
    seconds = (horizon + 1) / STEPS_PER_SECOND
    shown = []
    if horizon == 0:
        label = "mAP at 0.2 s"
        shown = [Place.SUMMARY.at(1, label), Place.CURVES.at(1, label), *_among_the_main_aps(1)]
    elif seconds.is_integer():
        shown = [Place.PUBLISHED.at()]
    return _dense_ap(
        name=f"map_{seconds}",
        title=f"mAP, {seconds:g} s",
        compute=lambda forecast: forecast.ap.by_horizon[horizon],
        in_ap_curves=("map", horizon),
        shown=shown,
    )


def _mean_ap_of(class_name: str) -> Measure:
    return _dense_ap(
        name=f"mean_{class_name}_ap",
        title=f"Mean {class_name} AP",
        compute=lambda forecast: forecast.ap.by_class[CLASSES.index(class_name)],
        shown=[],
    )


def _among_the_main_aps(rank: int) -> list[Spot]:
    return [Place.AP.at(rank), Place.COMPARISON.at(rank), Place.PUBLISHED.at(rank)]


def _in_the_headline(rank: int, label: str | None = None) -> list[Spot]:
    return [Place.HEADLINE.at(rank, label), Place.CONVERSATIONS.at(rank, label)]


def _at_entry(aim: int) -> list[Measure]:
    """The measures at the threshold for this onset recall. Most places show only those of the default aim."""
    found = partial(at_threshold, entry_key(aim), at_entry_threshold)
    is_default = aim == DEFAULT_RECALL

    def if_default(*spots: Spot) -> tuple[Spot, ...]:
        return spots if is_default else ()

    return [
        _rate(
            name=f"false_entries_{aim}",
            title="False entries a minute",
            aim=aim,
            rests_on=attrgetter("exchange_rows"),
            rate_over="exchange_minutes",
            compute=found("false_entries"),
            shown=[
                Place.ENTRIES.at(1, "False entries/min"),
                Place.COMPARISON.at(7),
                *if_default(Place.SUMMARY.at(5), Place.HEADLINE.at(1), Place.FINDINGS.at(2)),
                *if_default(Place.CONVERSATIONS.at(1, "False entries/min")),
                *if_default(Place.CURVES.at(3, "false entries a minute")),
            ],
        ),
        _less_is_better(
            name=f"false_entry_count_{aim}",
            title="False entries",
            unit=COUNT,
            range=(0, math.inf),
            digits=0,
            aim=aim,
            rests_on=attrgetter("exchange_rows"),
            compute=found("false_entry_count"),
            shown=[Place.ENTRIES.at(2, "Count")],
        ),
        _percent(
            name=f"onset_recall_{aim}",
            title="Onset recall",
            kind=Kind.EVENTS,
            aim=aim,
            rests_on=attrgetter("onsets.last"),
            compute=found("onset_recall"),
            cost=Cost("lower onset recall", 2) if is_default else None,
            shown=[
                Place.ENTRIES.at(4),
                Place.COMPARISON.at(7),
                *if_default(Place.SUMMARY.at(7), Place.FINDINGS.at(3), *_in_the_headline(3)),
                *if_default(Place.CURVES.at(4, "onset recall")),
            ],
        ),
        _latency(
            name=f"onset_latency_{aim}",
            title="Onset latency",
            aim=aim,
            rests_on=attrgetter("onsets.last"),
            compute=found("onset_latency"),
            cost=Cost("later onsets", 0.1) if is_default else None,
            shown=[Place.ENTRIES.at(5, "Latency"), *if_default(Place.COMPARISON.at(9), *_in_the_headline(4))],
        ),
        _rate(
            name=f"false_entries_in_silence_{aim}",
            title="Entries a minute in any silence",
            aim=aim,
            rests_on=attrgetter("silence_rows"),
            rate_over="silence_minutes",
            compute=found("false_entries_in_silence"),
            cost=Cost("more entries in any silence", 1) if is_default else None,
            shown=[
                Place.ENTRIES.at(3, "In any silence/min"),
                *if_default(Place.SUMMARY.at(6), Place.COMPARISON.at(8)),
                *if_default(*_in_the_headline(2, "In any silence/min")),
            ],
        ),
    ]


def _pause_auc_after(side: str) -> Measure:
    def judged(truth: Truth) -> np.ndarray:
        return truth.pauses["after_wearer"] == (side == "wearer")

    def compute(forecast: Forecast) -> np.ndarray:
        chosen = judged(forecast.truth)
        return pause_auc(forecast.at_pauses[chosen], forecast.truth.pauses[chosen], forecast.resamples)

    return _percent(
        name=f"pause_auc_after_{side}",
        title=f"Pause AUC after {SIDES[side]}",
        kind=Kind.PAUSES,
        rests_on=lambda truth: truth.pauses["row"][judged(truth)],
        compute=compute,
        shown=[
            Place.PAUSES.at(),
            Place.SUMMARY.at(8),
            Place.COMPARISON.at(6),
            Place.FINDINGS.at(2),
            *_in_the_headline(1),
        ],
    )


# The verdicts are about these, so they have names in the code.
MEAN_MAP = _dense_ap(
    name="mean_map",
    title="Mean mAP",
    compute=lambda forecast: forecast.ap.mean,
    in_ap_curves=("mean_map",),
    shown=[
        Place.SUMMARY.at(3, "Mean mAP, 0.2 to 2 s"),
        Place.CURVES.at(2, "mean mAP"),
        Place.FINDINGS.at(1),
        Place.CONVERSATIONS.at(0),
        *_among_the_main_aps(3),
    ],
)
ONSET_AP = _ap(
    name="onset_ap",
    title="Onset AP",
    kind=Kind.EVENTS,
    rests_on=lambda truth: np.flatnonzero(truth.starts_next),
    compute=lambda forecast: onset_ap(forecast.truth, forecast.q, forecast.resamples),
    shown=[Place.SUMMARY.at(4), *_among_the_main_aps(4)],
)
PAUSE_AUC = {side: _pause_auc_after(side) for side in SIDES}

MEASURES: list[Measure] = [
    MEAN_MAP,
    *(_map_at(horizon) for horizon in range(HORIZONS)),
    _dense_ap(
        name="wearer_ap_0.2",
        title="Wearer AP, 0.2 s",
        compute=lambda forecast: forecast.ap.table[WEARER, 0],
        in_ap_curves=("ap", "wearer", 0),
        shown=[Place.SUMMARY.at(2, "Wearer AP at 0.2 s"), *_among_the_main_aps(2)],
    ),
    *(_mean_ap_of(class_name) for class_name in CLASSES),
    ONSET_AP,
    _ap(
        name="offset_ap",
        title="Offset AP",
        kind=Kind.EVENTS,
        rests_on=lambda truth: np.flatnonzero(truth.stops_next),
        compute=lambda forecast: offset_ap(forecast.truth, forecast.q, forecast.resamples),
        shown=_among_the_main_aps(5),
    ),
    *(measure for aim in PROTOCOL.recalls for measure in _at_entry(aim)),
    _percent(
        name="yield_recall",
        title="Yield recall",
        kind=Kind.EVENTS,
        rests_on=attrgetter("yields.last"),
        compute=at_threshold(YIELD_KEY, at_yield_threshold, "yield_recall"),
        cost=Cost("lower yield recall", 2),
        shown=[Place.YIELDS.at(1), Place.COMPARISON.at(10), *_in_the_headline(5)],
    ),
    _latency(
        name="yield_latency",
        title="Yield latency",
        rests_on=attrgetter("yields.last"),
        compute=at_threshold(YIELD_KEY, at_yield_threshold, "yield_latency"),
        shown=[Place.YIELDS.at(2, "Latency"), Place.COMPARISON.at(12)],
    ),
    _percent(
        name="false_yields",
        title="False yields",
        kind=Kind.EVENTS,
        higher_is_better=False,
        rests_on=attrgetter("hold_rows"),
        compute=at_threshold(YIELD_KEY, at_yield_threshold, "false_yields"),
        cost=Cost("more false yields", 2),
        shown=[Place.YIELDS.at(3), Place.COMPARISON.at(11), *_in_the_headline(6)],
    ),
    *PAUSE_AUC.values(),
]


def measure_named(name: str) -> Measure:
    return {measure.name: measure for measure in MEASURES}[name]


FALSE_ENTRIES = measure_named(f"false_entries_{DEFAULT_RECALL}")


def of_kind(*kinds: Kind) -> list[Measure]:
    return [measure for measure in MEASURES if measure.kind in kinds]


def shown_in(place: Place) -> list[Measure]:
    """The measures of one table or figure, in its order."""
    ranked = [(spot.rank, measure) for measure in MEASURES for spot in measure.shown if spot.place is place]
    return [measure for _, measure in sorted(ranked, key=lambda pair: pair[0])]


def headings(place: Place) -> dict[str, str]:
    """What each measure of one table or figure is called there, by its name."""
    return {measure.name: measure.heading(place) for measure in shown_in(place)}


def in_verdicts() -> list[Measure]:
    """The measures by which a run's own verdict sets it against the controls."""
    costs = [measure for measure in of_kind(Kind.EVENTS, Kind.PAUSES) if measure.cost]
    return [ONSET_AP, FALSE_ENTRIES, *costs, *PAUSE_AUC.values()]


def required_names(kind: Kind) -> list[str]:
    """The measures without which this part of metrics.json is damaged."""
    return [measure.name for measure in of_kind(kind) if measure.required]


def required_against_controls() -> list[str]:
    return [measure.name for measure in in_verdicts() if measure.required]


def compute(measures: Iterable[Measure], forecast: Forecast) -> dict[str, np.ndarray]:
    return {measure.name: measure.compute(forecast) for measure in measures}

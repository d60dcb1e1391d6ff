"""What metrics.json must hold. It is checked once, as it is read, and trusted after that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from egocache.files.validation import Malformed, typed
from heads.labels.controls import CONTROLS
from heads.labels.events import EXCLUSIONS
from heads.labels.pauses import PAUSE_EXCLUSIONS
from heads.labels.targets import CLASSES, HORIZONS
from heads.runs.consistency import checking, require_keys
from heads.runs.record import Record, Scores
from heads.scores.intervals import Difference
from heads.scores.measures import Kind, required_against_controls, required_names
from heads.scores.metrics import CONSTANT

Curve = Annotated[list[float | None], Meta(min_length=HORIZONS, max_length=HORIZONS)]
ByClass: Any = msgspec.defstruct("ByClass", [(name, Curve) for name in CLASSES])
Excluded: Any = msgspec.defstruct("Excluded", [(name, int) for name in (*EXCLUSIONS, *PAUSE_EXCLUSIONS)])


class PauseCounts(TypedDict):
    pauses_after_others: int
    wearer_next_after_others: int
    pauses_after_wearer: int
    wearer_next_after_wearer: int


class Counts(PauseCounts):
    minutes: float
    onsets: int
    yields: int
    exchanges: int
    exchange_minutes: float
    silence_minutes: float
    hold_minutes: float


class Summary(TypedDict):
    mean: Scores
    std: Scores


class OverSeeds(Summary):
    counts: Counts


class EventScores(OverSeeds):
    thresholds_from: Literal["dev", "other conversations"] | None
    excluded: Excluded
    controls: dict[str, Scores]


class PauseSummary(TypedDict):
    mean: Scores
    std: Scores
    interval: dict[str, tuple[float, float] | None]


class PauseScores(PauseSummary):
    counts: PauseCounts
    clusters: int
    controls: dict[str, PauseSummary]


class DenseMetrics(TypedDict):
    """All that is read from a metrics.json whose event scores follow other rules."""

    horizons: Curve
    pairs: Annotated[list[int], Meta(min_length=HORIZONS)]
    mean_map: float | None
    mean_map_std: float | None
    map: Curve
    map_std: Curve
    ap: ByClass
    ap_std: ByClass
    share: ByClass


class Metrics(DenseMetrics):
    dense: NotRequired[Summary]  # any dense measure that the curves above don't give
    events: EventScores
    pauses: PauseScores
    against: dict[str, dict[str, Difference]]
    conversations: dict[str, OverSeeds]


def check_metrics(path: Path, metrics: Mapping[str, Any], record: Record) -> None:
    with checking(path):
        if not record.holds.event_scores:
            typed(metrics, DenseMetrics)
            return
        typed(metrics, Metrics)
        events = metrics["events"]
        pauses = metrics["pauses"]
        for controls in (events["controls"], pauses["controls"], metrics["against"]):
            require_keys("a table of controls", controls, CONTROLS)
        _check_events(events, metrics["conversations"])
        _check_pauses(pauses)
        _check_differences(metrics["against"])
        if set(metrics["conversations"]) != set(record.conversations().values()):
            raise Malformed("its conversations are not those that the run scored")


def _check_events(events: EventScores, conversations: Mapping[str, OverSeeds]) -> None:
    tables: list[Scores] = []
    for part in (events, *conversations.values()):
        tables += [part["mean"], part["std"]]
    tables += events["controls"].values()
    for scores in tables:
        require_keys("a table of events", scores, required_names(Kind.EVENTS))


def _check_pauses(pauses: PauseScores) -> None:
    for summary in (pauses, *pauses["controls"].values()):
        for scores in (summary["mean"], summary["std"], summary["interval"]):
            require_keys("a table of pauses", scores, required_names(Kind.PAUSES))


def _check_differences(against: Mapping[str, Mapping[str, Difference]]) -> None:
    require_keys(f"against.{CONSTANT}", against.get(CONSTANT, ()), ["mean_map"])
    for name in CONTROLS:
        require_keys(f"against.{name}", against[name], required_against_controls())

"""What metrics.json must hold. It is checked once, as it is read, and trusted after that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta

from heads.labels.controls import CONTROLS
from heads.labels.events import EXCLUSIONS
from heads.labels.pauses import PAUSE_EXCLUSIONS, PAUSE_MEASURES
from heads.labels.targets import CLASSES, HORIZONS
from heads.runs.checks import Scores, damaged, require_keys, typed
from heads.runs.judging import conversations_of
from heads.scores.intervals import Difference
from heads.scores.metrics import AGAINST_CONTROLS, CONSTANT, EVENT_MEASURES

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


class OverSeeds(TypedDict):
    counts: Counts
    mean: Scores
    std: Scores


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
    """All that is read from the metrics.json of formats 1 to 3."""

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
    events: EventScores
    pauses: PauseScores
    against: dict[str, dict[str, Difference]]
    conversations: dict[str, OverSeeds]


def check_metrics(path: Path, metrics: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    if record["format_version"] < 4:
        typed(path, metrics, DenseMetrics)
        return
    typed(path, metrics, Metrics)
    events, pauses, conversations = metrics["events"], metrics["pauses"], metrics["conversations"]
    for controls in (events["controls"], pauses["controls"], metrics["against"]):
        require_keys(path, "a table of controls", controls, CONTROLS)
    summaries = (part[kind] for part in (events, *conversations.values()) for kind in ("mean", "std"))
    for scores in (*summaries, *events["controls"].values()):
        require_keys(path, "a table of events", scores, EVENT_MEASURES)
    for summary in (pauses, *pauses["controls"].values()):
        for kind in ("mean", "std", "interval"):
            require_keys(path, "a table of pauses", summary[kind], PAUSE_MEASURES)
    require_keys(path, f"against.{CONSTANT}", metrics["against"].get(CONSTANT, ()), ["mean_map"])
    for name in CONTROLS:
        require_keys(path, f"against.{name}", metrics["against"][name], AGAINST_CONTROLS)
    if set(conversations) != set(conversations_of(record).values()):
        raise damaged(path, "its conversations are not those that the run scored")

"""What metrics.json must hold. It is checked once, as it is read, and trusted after that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from heads.labels.events import EXCLUSIONS, PROTOCOL
from heads.labels.pauses import PAUSE_EXCLUSIONS, PAUSE_MEASURES
from heads.labels.targets import CLASSES, HORIZONS
from heads.runs.checks import Scores, damaged, require_keys, typed

AT_AN_ENTRY = ("false_entries", "false_entry_count", "false_entries_in_silence", "onset_recall", "onset_latency")
AT_A_THRESHOLD = [
    *(f"{name}_{recall}" for name in AT_AN_ENTRY for recall in PROTOCOL.recalls),
    *("yield_recall", "yield_latency", "false_yields"),
]

Curve = Annotated[list[float | None], Meta(min_length=HORIZONS, max_length=HORIZONS)]
ByClass: Any = msgspec.defstruct("ByClass", [(name, Curve) for name in CLASSES])
Excluded: Any = msgspec.defstruct(
    "Excluded", [*((name, int) for name in EXCLUSIONS), *((name, int, 0) for name in PAUSE_EXCLUSIONS)]
)


class Counts(TypedDict):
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
    excluded: Excluded
    controls: dict[str, Scores]


class PauseCounts(TypedDict):
    pauses_after_others: int
    wearer_next_after_others: int
    pauses_after_wearer: int
    wearer_next_after_wearer: int


class PauseSummary(TypedDict):
    mean: Scores
    std: Scores
    interval: dict[str, tuple[float, float] | None]


class PauseScores(PauseSummary):
    counts: PauseCounts
    clusters: int
    clustered_by: Literal["groups", "blocks"]
    controls: dict[str, PauseSummary]


class MetricsOfFormat1(TypedDict):
    horizons: Curve
    pairs: Annotated[list[int], Meta(min_length=HORIZONS)]
    mean_map: float | None
    mean_map_std: float | None
    map: Curve
    map_std: Curve
    ap: ByClass
    ap_std: ByClass
    share: ByClass


class Metrics(MetricsOfFormat1):
    events: EventScores
    pauses: NotRequired[PauseScores]
    conversations: dict[str, OverSeeds]


def check_metrics(path: Path, metrics: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    if record["format_version"] == 1:
        typed(path, metrics, MetricsOfFormat1)
        return
    typed(path, metrics, Metrics)
    prefixes = ["descriptive_", *[""] * bool(record.get("calibration"))]
    needed = ["onset_ap", "offset_ap", *(prefix + name for prefix in prefixes for name in AT_A_THRESHOLD)]
    events, conversations = metrics["events"], metrics["conversations"]
    summaries = (each[kind] for each in (events, *conversations.values()) for kind in ("mean", "std"))
    for scores in (*summaries, *events["controls"].values()):
        require_keys(path, "a table of events", scores, needed)
    if pauses := metrics.get("pauses"):
        for summary in (pauses, *pauses["controls"].values()):
            for kind in ("mean", "std", "interval"):
                require_keys(path, "a table of pauses", summary[kind], PAUSE_MEASURES)
    if set(conversations) != {record["recordings"][name]["group"] for name in record["scored_on"]}:
        raise damaged(path, "its conversations are not those that the run scored")

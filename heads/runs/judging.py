"""What a run's record says about how its forecasts may be judged."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.runs.record import Record
from heads.scores.metrics import FrozenThresholds, score_run


def frozen_thresholds(record: Mapping[str, Any]) -> FrozenThresholds | None:
    """The thresholds of its calibration, unless a recording that chose them is also scored."""
    seen = (record.get("evaluation") or {}).get("seen", {})
    if seen.get("calibrated_on") or set(record["calibrated_on"]) & set(record["scored_on"]):
        return None
    return (record.get("calibration") or {}).get("thresholds")


def is_trained(record: Mapping[str, Any]) -> bool:
    """Whether another seed would give other forecasts. Another program's count as trained, unless marked as fixed."""
    if outside := record.get("predictions"):
        return not outside.get("fixed")
    return record["parameters"] > 0


def in_conversations(record: Record, timelines: Sequence[Timeline]) -> list[Timeline]:
    """The timelines, each with its whole conversation as its group."""
    conversations = record.conversations()
    return [replace(timeline, group=conversations[timeline.id]) for timeline in timelines]


def judge(record: Record, truth: Truth, probabilities: np.ndarray) -> dict[str, Any]:
    """The scores of metrics.json, from forecasts of [seeds, rows, horizons, classes]."""
    return score_run(truth, record.seeds, probabilities, record.frozen_thresholds, record.is_trained)

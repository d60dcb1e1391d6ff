"""What a run's record says about how its forecasts may be judged."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from heads.batches.leaks import independent_sets
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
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


def conversations_of(record: Mapping[str, Any]) -> dict[str, str]:
    """The conversation of each scored recording. It is its group, joined with any group that shares a file."""
    return independent_sets({name: record["recordings"][name] for name in record["scored_on"]})


def in_conversations(record: Mapping[str, Any], timelines: Sequence[Timeline]) -> list[Timeline]:
    conversations = conversations_of(record)
    return [replace(timeline, group=conversations[timeline.id]) for timeline in timelines]


def judge(record: Mapping[str, Any], truth: Truth, probabilities: np.ndarray) -> dict[str, Any]:
    """The scores of metrics.json, from forecasts of [seeds, rows, horizons, classes]."""
    return score_run(truth, record["settings"]["seeds"], probabilities, frozen_thresholds(record), is_trained(record))

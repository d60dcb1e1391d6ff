"""Scores a run's forecasts by what its record says, both when it is written and when it is read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.runs.record import Record
from heads.scores.metrics import score_run


def in_conversations(record: Record, timelines: Sequence[Timeline]) -> list[Timeline]:
    """The timelines, each with its whole conversation as its group."""
    conversations = record.conversations()
    return [replace(timeline, group=conversations[timeline.id]) for timeline in timelines]


def judge(record: Record, truth: Truth, probabilities: np.ndarray) -> dict[str, Any]:
    """The scores of metrics.json, from forecasts of [seeds, rows, horizons, classes]."""
    return score_run(truth, record.seeds, probabilities, record.frozen_thresholds, record.is_trained)

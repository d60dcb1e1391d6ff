"""A finished run, as users and the reports see it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from heads.labels.truth import Truth
from heads.runs.folder import (
    PREDICTION_COLUMNS,
    PREDICTIONS_FILE,
    RunFolder,
    open_folder,
    read_table,
    record_of,
    seed_folder,
)
from heads.runs.forecasts import read_probabilities, read_timelines
from heads.runs.judging import judge

JUDGED_AGAIN = (2, 3)  # the formats whose stored events and intervals follow other rules. Format 1 has neither.


@dataclass(frozen=True)
class Run(RunFolder):
    """A finished run. Get one from `fit`, `evaluate` or `open_run`."""

    streams: Mapping[str, str]  # the id of each stream that it read, by name
    labels_digest: str  # a hash of the speech, wearers and splits of the recordings that it read
    parameters: int  # the number of trainable parameters in one head
    random_weights: bool  # with this or `synthetic`, the scores are not accuracy
    synthetic: bool

    @cached_property
    def metrics(self) -> Mapping[str, Any]:
        """Its scores, as in metrics.json. A run in format 2 or 3 is judged again, from its stored predictions."""
        if self._record["format_version"] not in JUDGED_AGAIN:
            return self._metrics
        truth = Truth(read_timelines(self), self.settings.label_rule)
        scores = judge(self._record, truth, read_probabilities(self, truth))
        return {**self._metrics, **json.loads(json.dumps(scores))}

    @property
    def thresholds(self) -> Mapping[str, Mapping[str, float | None]] | None:
        """The thresholds chosen on dev, by seed (as text) or control. None if the run was not calibrated."""
        return (self._record.get("calibration") or {}).get("thresholds")

    @property
    def deployable(self) -> bool:
        """False if the head is given speech labels, which a live system would not have."""
        return not self.settings.row.reads_labels

    @property
    def labels_by(self) -> tuple[str, ...]:
        """What made the speech labels that it was trained or scored on. It is empty unless a machine did."""
        return tuple(self._record.get("labels_by", ()))

    @property
    def learning_curve(self) -> list[dict[str, Any]]:
        """For each epoch of each head: its `seed`, `fold`, `epoch`, training `loss` and `dev_mean_map`."""
        return list(map(dict, self._record.get("learning_curve", ())))

    def predictions(self, seed: int) -> pa.Table:
        """One seed's forecasts and targets, with a row for each scored pair of cutoff and horizon."""
        return read_table(self, seed_folder(self.path, seed) / PREDICTIONS_FILE, PREDICTION_COLUMNS)


def open_run(path: str | Path) -> Run:
    """Open a run for reading. It needs no cache. Each file is checked against its recorded hash."""
    folder = open_folder(Path(path))
    record = record_of(folder)
    facts = {name: record[name] for name in ("streams", "labels_digest", "parameters", "random_weights", "synthetic")}
    return Run(**vars(folder), **facts)


def as_run(run: Run | str | Path) -> Run:
    return run if isinstance(run, Run) else open_run(run)

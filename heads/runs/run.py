"""A finished run, as users and the reports see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from egocache import EgocacheError
from heads.labels.truth import Truth
from heads.runs import folder
from heads.runs.folder import RunFolder
from heads.runs.forecasts import read_probabilities, read_timelines
from heads.runs.judging import judge
from heads.runs.record import as_json
from heads.scores.metrics import lacks_a_measure

if TYPE_CHECKING:
    from torch.nn import Module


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
        """Its scores, as in metrics.json.

        They are computed again if they follow earlier rules, or lack a measure that is newer.
        """
        holds = self.record.holds
        is_current = holds.event_scores and not lacks_a_measure(self.stored_metrics)
        if is_current or not holds.timelines:
            return self.stored_metrics
        truth = Truth(read_timelines(self), self.settings.label_rule)
        probabilities = read_probabilities(self, truth)
        scores = judge(self.record, truth, probabilities)
        return {**self.stored_metrics, **as_json(scores)}

    @property
    def thresholds(self) -> Mapping[str, Mapping[str, float | None]] | None:
        """The thresholds chosen on dev, by seed (as text) or control. None if it has none."""
        calibration = self.record.calibration
        return calibration.thresholds if calibration else None

    @property
    def deployable(self) -> bool:
        """False if the head is given speech labels, which a live system would not have."""
        return not self.settings.row.reads_labels

    @property
    def labels_by(self) -> tuple[str, ...]:
        """What made the speech labels that it read. It is empty unless a machine did."""
        return tuple(self.record.labels_by)

    @property
    def learning_curve(self) -> list[dict[str, Any]]:
        """For each epoch of each head: its `seed`, `fold`, `epoch`, `loss` and `dev_mean_map`."""
        return as_json(self.record.learning_curve)

    def head(self, seed: int | None = None, fusion: object = None) -> "Module":
        """One seed's trained module, by default the first's, on the CPU and in evaluation mode.

        A run never imports code. So for your own head, `fusion` names its class again, unless `fit` gave this run.
        """
        from heads.runs.weights import trained_module  # which imports PyTorch

        return trained_module(self, seed, fusion)

    def predictions(self, seed: int) -> pa.Table:
        """One seed's forecasts and targets, with a row for each scored cutoff and horizon."""
        require_predictions(self)
        path = folder.seed_folder(self.path, seed) / folder.PREDICTIONS_FILE
        return folder.read_table(self, path, folder.PREDICTION_COLUMNS)


def open_run(path: str | Path) -> Run:
    """Open a run for reading. It needs no cache. Each file is checked against its recorded hash.

    "timing" names the run that comes with the package, unless there is a folder of that name.
    """
    return run_in(folder.open_folder(folder.find_run(path)))


def require_predictions(run: Run) -> None:
    if run.record.holds.every_hash and not run.record.holds.timelines:
        name = folder.short_name(run.path)
        raise EgocacheError(
            f"{name}: comes without its predictions, which would be too large. "
            f"`heads eval {name} --features CACHE` writes a run that has them, so give that one"
        )


def run_in(opened: RunFolder) -> Run:
    record = opened.record
    return Run(
        **vars(opened),
        streams=record.streams,
        labels_digest=record.labels_digest,
        parameters=record.parameters,
        random_weights=record.random_weights,
        synthetic=record.synthetic,
    )


def as_run(run: Run | str | Path) -> Run:
    return run if isinstance(run, Run) else open_run(run)

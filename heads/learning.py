"""The part of a fit that needs torch: train the heads, forecast with them, and write the results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save

from egocache import EgocacheError, choose_device, each_notice_once
from heads.batches.corpus import Corpus, JoinedRecording
from heads.batches.feed import Feed
from heads.devices import within_memory
from heads.labels.truth import Truth
from heads.models.own import trial_batch
from heads.models.parts import FusionHead
from heads.models.state import state_of
from heads.models.trial import Trial
from heads.notices import log
from heads.runs.folder import HEAD_FILE, seed_folder
from heads.runs.writer import joined, provenance, truth_of, write_results
from heads.scores.average_precision import dense_measures
from heads.scores.bootstrap import Resamples
from heads.scores.metrics import calibrate, nan_to_none
from heads.settings import Callback, Execution, Settings
from heads.training.inference import RecordingForecast, forecast
from heads.training.loop import train, trainable


@dataclass(frozen=True)
class Learner:
    corpus: Corpus
    settings: Settings
    folds: list[list[JoinedRecording]]
    dev: Truth | None  # what the thresholds are chosen on
    callback: Callback | None
    trial: Trial | None  # checks a user's head

    @within_memory()
    @each_notice_once(log)  # and not once for each seed and fold
    def write(
        self, draft: Path, record: dict[str, Any], execution: Execution, trained: list[FusionHead] | None
    ) -> None:
        corpus, settings, device = self.corpus, self.settings, choose_device(execution.device)
        truth = truth_of(corpus.scored, settings)
        forecasts: dict[str, RecordingForecast] = {}
        curve = record.setdefault("learning_curve", [])
        for fold, training, held_out in self._rounds():
            feed = Feed(training, corpus.shapes, settings, device, execution.memory)
            if feed.streamed and not trained:
                log.warning(f"the features don't fit in memory, so they stream within {execution.memory:g} GB")
            watched = held_out[0] if settings.calibrate or settings.eval == "dev" else []
            heads = trained or self._train(feed, execution, Watcher(feed, watched, fold, curve, self.callback))
            feed.free()
            states = list(map(state_of, heads))  # taken now, so that the check below sees what scoring changes
            for recordings in held_out:
                forecasts |= forecast(heads, Feed(recordings, corpus.shapes, settings, device, execution.memory))
            if not all(np.isfinite(each.probabilities).all() for each in forecasts.values()):
                raise EgocacheError(f"the training diverged; give a lower --lr than {settings.lr:g}")
            for seed, head, state in zip(settings.seeds, heads, states, strict=True):
                if self.trial:
                    self.trial.require_saved(head, seed, state, [trial_batch(feed)])
                if self.trial and fold is None:
                    record["behaviour"]["trained"][str(seed)] = self.trial.response(head)
                folder = seed_folder(draft, seed) / ("" if fold is None else f"fold-{fold}")
                folder.mkdir(parents=True)
                (folder / HEAD_FILE).write_bytes(save(state))
        if dev := self.dev:
            record["calibration"] = calibrate(dev, settings.seeds, joined(forecasts, dev))
        record.setdefault("parameters", sum(parameter.numel() for parameter in trainable(heads[0])))
        record["provenance"] = provenance(feed)
        write_results(draft, record, truth, forecasts)

    def _train(self, feed: Feed, execution: Execution, watcher: "Watcher") -> list[FusionHead]:
        def after_epoch(epoch: int, heads: list[FusionHead], losses: list[float]) -> None:
            if self.trial:  # so that a mistake in a user's head doesn't wait for the last epoch
                rows = trial_batch(feed)
                self.trial.require_rows_apart(heads[0], rows)
                self.trial.require_saved(heads[0], self.settings.seeds[0], real=[rows])
            watcher(epoch, heads, losses)

        return train(feed, execution.progress, after_epoch)

    def _rounds(self) -> Iterator[tuple[int | None, list[JoinedRecording], list[list[JoinedRecording]]]]:
        """For each training: its fold, what it learns from, and the sets that it then forecasts."""
        corpus = self.corpus
        for number, fold in enumerate(self.folds):
            yield number, [each for each in corpus.training if each not in fold], [fold]
        if not self.folds:
            calibration = [corpus.calibration] if corpus.calibration not in ([], corpus.scored) else []
            yield None, corpus.training, [*calibration, corpus.scored]


class Watcher:
    """Adds each epoch to the learning curve. `dev` holds the recordings to score, and never any of test."""

    def __init__(
        self, feed: Feed, dev: list[JoinedRecording], fold: int | None, curve: list[Any], callback: Callback | None
    ) -> None:
        self._feed, self._dev, self._fold, self._curve, self._callback = feed, dev, fold, curve, callback

    @cached_property
    def _dev_feed(self) -> Feed:
        """It is made once the training rows are loaded, so that it sees how much memory they leave."""
        return Feed(self._dev, self._feed.shapes, self._feed.settings, self._feed.device, self._feed.memory)

    def __call__(self, epoch: int, heads: list[FusionHead], losses: list[float]) -> None:
        scores = [np.nan] * len(heads)
        if self._dev:
            found = np.concatenate([each.probabilities for each in forecast(heads, self._dev_feed).values()], axis=1)
            targets = np.concatenate([each.targets for each in self._dev])
            scores = [dense_measures(own, targets, Resamples.plain(len(own)))["mean_map"][0] for own in found]
        for seed, loss, score in zip(self._feed.settings.seeds, losses, scores, strict=True):
            entry = {"seed": seed, "fold": self._fold, "epoch": epoch}
            self._curve.append(entry | {"loss": nan_to_none(loss), "dev_mean_map": nan_to_none(score)})
            if self._callback:
                self._callback(dict(self._curve[-1]))

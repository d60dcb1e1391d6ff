"""The learning curve: each head's loss after each epoch, and its score on dev."""

from functools import cached_property
from typing import Any

import numpy as np

from heads.batches.feed import Feed
from heads.batches.joining import JoinedRecording
from heads.models.parts import FusionHead
from heads.scores.average_precision import mean_map
from heads.scores.bootstrap import nan_to_none
from heads.settings import Callback
from heads.training.inference import forecast


class LearningCurve:
    """The curve of one training. `dev` holds the recordings to score, and never any of test."""

    def __init__(self, feed: Feed, dev: list[JoinedRecording], fold: int | None, callback: Callback | None) -> None:
        self.entries: list[dict[str, Any]] = []
        self._feed = feed
        self._dev = dev
        self._fold = fold
        self._callback = callback

    def add_epoch(self, epoch: int, heads: list[FusionHead], losses: list[float]) -> None:
        scores = self._score_dev(heads) if self._dev else [np.nan] * len(heads)
        for seed, loss, score in zip(self._feed.settings.seeds, losses, scores, strict=True):
            entry = {
                "seed": seed,
                "fold": self._fold,
                "epoch": epoch,
                "loss": nan_to_none(loss),
                "dev_mean_map": nan_to_none(score),
            }
            self.entries.append(entry)
            if self._callback:
                self._callback(dict(entry))

    def _score_dev(self, heads: list[FusionHead]) -> list[float]:
        forecasts = forecast(heads, self._dev_feed).values()
        by_head = np.concatenate([found.probabilities for found in forecasts], axis=1)
        targets = np.concatenate([recording.targets for recording in self._dev])
        return [mean_map(of_head, targets) for of_head in by_head]

    @cached_property
    def _dev_feed(self) -> Feed:
        """It is made after the training rows are loaded, so that it sees how much memory is left."""
        return feed_like(self._feed, self._dev)


def feed_like(feed: Feed, recordings: list[JoinedRecording]) -> Feed:
    """A feed of other recordings, with the same shapes, device and memory."""
    return Feed(recordings, feed.shapes, feed.settings, feed.device, feed.memory)

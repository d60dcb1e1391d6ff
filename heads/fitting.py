"""`fit`: check the caches, train, calibrate, score, and write the run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from egocache import EgocacheError, Stream, choose_device, counted
from heads.batches.corpus import CachePaths, Corpus, JoinedRecording, added_arrays, open_corpus, verify
from heads.batches.feed import Feed
from heads.devices import within_memory
from heads.fusions import stream_of
from heads.models.own import with_head_loaded
from heads.models.parts import FusionHead
from heads.runs.destination import commit_run, reserve_run
from heads.runs.folder import HEAD_FILE, Run, seed_folder
from heads.runs.outputs import Reservation
from heads.runs.weights import as_bytes
from heads.runs.writer import describe, joined, provenance, truth_of, write_results
from heads.scores.average_precision import dense_measures
from heads.scores.bootstrap import Resamples
from heads.scores.metrics import calibrate, nan_to_none, require_onsets
from heads.settings import Execution, Settings
from heads.training.inference import RecordingForecast, forecast
from heads.training.loop import train, trainable
from heads.wording import log

Callback = Callable[[dict[str, Any]], object]


def fit(
    features: str | Path,
    settings: Settings,
    out: str | Path | None = None,
    *,
    audio_from: str | Path | None = None,
    visual_from: str | Path | None = None,
    with_: str | Path | Iterable[str | Path] = (),
    callback: Callback | None = None,
    execution: Execution | None = None,
) -> Run:
    """Train a head for each seed and score it.

    `features` is the cache that gives the labels. `audio_from` and `visual_from` take those streams from other caches
    of the same media, and `with_` adds other caches' local streams. After each epoch of each head, `callback` gets
    that entry of `Run.learning_curve`. The run is written to `out`, by default `runs/<cache>-<fusion>`.
    """
    paths = CachePaths.given(features, audio_from, visual_from, with_)
    planned = PlannedFit(paths, settings, callback)
    main, *added = (Path(each).resolve().name for each in (features, *paths.added))
    name = "-with-".join([f"{main}-{str(planned.settings.fusion).rpartition(':')[2]}", *added])
    with reserve_run(out, Path("runs", name[:200]), planned.record) as reservation:
        return planned.run(reservation, execution or Execution())


class PlannedFit:
    """A fit whose caches are checked. Its `record` describes the run, which decides where that may be written."""

    def __init__(self, paths: CachePaths, settings: Settings, callback: Callback | None = None) -> None:
        settings = with_head_loaded(settings).with_row(added=added_arrays(paths))
        if paths.added and not settings.row.arrays:
            raise EgocacheError(f"--with: {settings.fusion} reads no features, so there is nothing to add to")
        self._corpus = corpus = open_corpus(paths, settings, settings.splits)
        if not settings.row.source:  # a user's head gets the values as they are stored
            arrays = (array for array in settings.arrays if array != "person_valid")
            by_hand = tuple(array for array in arrays if made_by_code(corpus.streams[stream_of(array)]))
            settings = settings.with_row(standardised=by_hand)
        if "global" in corpus.shapes:
            settings = replace(settings, layers=corpus.shapes["global"][0])
        self.settings, self._cache, self._callback = settings, paths.main, callback
        _require_unseen(corpus, paths.main)
        self._folds = make_folds(corpus.training, settings.folds, paths.main) if settings.folds else []
        self.record = describe(corpus, settings) | {"folds": [[each.id for each in fold] for fold in self._folds]}

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        self.write(reservation.draft, execution)
        run = commit_run(reservation)
        return replace(run, settings=run.settings.with_row(code=self.settings.row.code))

    @within_memory()
    def write(self, draft: Path, execution: Execution, trained: list[FusionHead] | None = None) -> None:
        """Write the run into the folder `draft`. If heads are given as `trained`, they are scored as they are."""
        corpus, settings, device = self._corpus, self.settings, choose_device(execution.device)
        record: dict[str, Any] = dict(self.record)
        dev = truth_of(corpus.calibration, settings) if corpus.calibration else None
        if dev and not trained:  # a tuning has checked this before it trained
            require_onsets(dev, self._cache)
        truth = truth_of(corpus.scored, settings)
        verify(corpus)
        forecasts: dict[str, RecordingForecast] = {}
        curve = record.setdefault("learning_curve", [])
        for fold, training, held_out in self._rounds():
            feed = Feed(training, corpus.shapes, settings, device, execution.memory)
            if feed.streamed and not trained:
                log.warning(f"the features don't fit in memory, so they stream within {execution.memory:g} GB")
            watched = held_out[0] if settings.calibrate or settings.eval == "dev" else []
            heads = trained or train(feed, execution.progress, Watcher(feed, watched, fold, curve, self._callback))
            feed.free()
            for recordings in held_out:
                forecasts |= forecast(heads, Feed(recordings, corpus.shapes, settings, device, execution.memory))
            if not all(np.isfinite(each.probabilities).all() for each in forecasts.values()):
                raise EgocacheError(f"the training diverged; give a lower --lr than {settings.lr:g}")
            for seed, head in zip(settings.seeds, heads, strict=True):
                (own := seed_folder(draft, seed) / ("" if fold is None else f"fold-{fold}")).mkdir(parents=True)
                (own / HEAD_FILE).write_bytes(as_bytes(head))
        if dev:
            record["calibration"] = calibrate(dev, settings.seeds, joined(forecasts, dev))
        record.setdefault("parameters", sum(parameter.numel() for parameter in trainable(heads[0])))
        record["provenance"] = provenance(feed)
        write_results(draft, record, truth, forecasts)

    def _rounds(self) -> Iterator[tuple[int | None, list[JoinedRecording], list[list[JoinedRecording]]]]:
        """For each training: its fold, what it learns from, and the sets that it then forecasts."""
        corpus = self._corpus
        for number, fold in enumerate(self._folds):
            yield number, [each for each in corpus.training if each not in fold], [fold]
        if not self._folds:
            calibration = [corpus.calibration] if corpus.calibration not in ([], corpus.scored) else []
            yield None, corpus.training, [*calibration, corpus.scored]


def made_by_code(stream: Stream) -> bool:
    return "code" in stream.settings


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


def _require_unseen(corpus: Corpus, cache: object) -> None:
    """Refuse held-out recordings that a LoRA adapter was trained on, since their labels are in its features."""
    if (stream := corpus.streams.get("global")) is None:
        return
    for use, recordings in (("calibrate on", corpus.calibration), ("be scored on", corpus.scored)):
        seen = {each.id: stream.adapter_saw(each.main.media_id) for each in recordings}
        if names := [name for name in seen if seen[name]]:
            raise EgocacheError(
                f"{cache}: its adapter was trained on {names[0]}, so a head can't {use} that; tune with --calibrate"
            )
        if None in seen.values():
            log.warning(f"the adapter doesn't list its training data; make sure that a head may {use} these recordings")


def require_groups(groups: int, folds: int, cache: object) -> None:
    if groups < folds:
        raise EgocacheError(f"--folds {folds}: {cache} has only {counted(groups, 'group')} in train and dev")


def make_folds(recordings: Sequence[JoinedRecording], count: int, cache: object) -> list[list[JoinedRecording]]:
    """Give each whole group, longest first, to the shortest fold so far. Every seed and fusion gets the same folds."""
    lengths: Counter[str] = Counter()
    for each in recordings:
        lengths[each.main.group] += each.cutoffs
    require_groups(len(lengths), count, cache)
    sizes, fold_of = [0] * count, {}
    for group in sorted(lengths, key=lambda group: (-lengths[group], group)):
        fold_of[group] = sizes.index(min(sizes))
        sizes[fold_of[group]] += lengths[group]
    return [[each for each in recordings if fold_of[each.main.group] == fold] for fold in range(count)]

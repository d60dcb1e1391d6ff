"""`fit`: check the caches, train, calibrate, score, and write the run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save

from egocache import EgocacheError, choose_device, counted
from heads.batches.corpus import CachePaths, Corpus, JoinedRecording, open_corpus, verify
from heads.batches.feed import Feed
from heads.devices import within_memory
from heads.models.parts import Head
from heads.runs.destination import commit_run, reserve_run
from heads.runs.folder import HEAD_FILE, Run, seed_folder
from heads.runs.outputs import Reservation
from heads.runs.writer import describe, joined, provenance, truth_of, write_results
from heads.scores.metrics import calibrate, require_onsets
from heads.settings import Execution, Settings
from heads.training.inference import RecordingForecast, forecast
from heads.training.loop import train
from heads.wording import log


def fit(
    features: str | Path,
    settings: Settings,
    out: str | Path | None = None,
    *,
    audio_from: str | Path | None = None,
    visual_from: str | Path | None = None,
    execution: Execution | None = None,
) -> Run:
    """Train a head for each seed and score it.

    `features` is the cache that gives the labels. `audio_from` and `visual_from` take those streams from other caches
    of the same media. The run is written to `out`, by default `runs/<cache>-<fusion>`.
    """
    planned = PlannedFit(CachePaths(features, audio_from, visual_from), settings)
    default = Path("runs", f"{Path(features).resolve().name}-{settings.fusion}")
    with reserve_run(out, default, planned.record) as reservation:
        return planned.run(reservation, execution or Execution())


class PlannedFit:
    """A fit whose caches are checked. Its `record` describes the run, which decides where that may be written."""

    def __init__(self, paths: CachePaths, settings: Settings) -> None:
        self._corpus = corpus = open_corpus(paths, settings, settings.splits)
        if "global" in corpus.shapes:
            settings = replace(settings, layers=corpus.shapes["global"][0])
        self._settings, self._cache = settings, paths.main
        _require_unseen(corpus, paths.main)
        self._folds = make_folds(corpus.training, settings.folds, paths.main) if settings.folds else []
        self.record = describe(corpus, settings) | {"folds": [[each.id for each in fold] for fold in self._folds]}

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        self.write(reservation.draft, execution)
        return commit_run(reservation)

    @within_memory()
    def write(self, draft: Path, execution: Execution, trained: list[Head] | None = None) -> None:
        """Write the run into the folder `draft`. If heads are given as `trained`, they are scored as they are."""
        corpus, settings, device = self._corpus, self._settings, choose_device(execution.device)
        record: dict[str, Any] = dict(self.record)
        dev = truth_of(corpus.calibration, settings) if corpus.calibration else None
        if dev and not trained:  # a tuning has checked this before it trained
            require_onsets(dev, self._cache)
        truth = truth_of(corpus.scored, settings)
        verify(corpus)
        forecasts: dict[str, RecordingForecast] = {}
        for subfolder, training, held_out in self._rounds():
            feed = Feed(training, corpus.shapes, settings, device, execution.memory)
            if feed.streamed and not trained:
                log.warning(f"the features don't fit in memory, so they stream within {execution.memory:g} GB")
            heads = trained or train(feed, execution.progress)
            for recordings in held_out:
                forecasts |= forecast(heads, Feed(recordings, corpus.shapes, settings, device, execution.memory))
            if not all(np.isfinite(each.probabilities).all() for each in forecasts.values()):
                raise EgocacheError(f"the training diverged; give a lower --lr than {settings.lr:g}")
            for seed, head in zip(settings.seeds, heads, strict=True):
                (own := seed_folder(draft, seed) / subfolder).mkdir(parents=True)
                (own / HEAD_FILE).write_bytes(save(head.cpu().state_dict()))
        if dev:
            record["calibration"] = calibrate(dev, settings.seeds, joined(forecasts, dev))
        record.setdefault("parameters", sum(parameter.numel() for parameter in heads[0].parameters()))
        record["provenance"] = provenance(feed)
        write_results(draft, record, truth, forecasts)

    def _rounds(self) -> Iterator[tuple[str, list[JoinedRecording], list[list[JoinedRecording]]]]:
        """For each training: the subfolder of its heads, what it learns from, and the sets that it then forecasts."""
        corpus = self._corpus
        for number, fold in enumerate(self._folds):
            yield f"fold-{number}", [each for each in corpus.training if each not in fold], [fold]
        if not self._folds:
            calibration = [corpus.calibration] if corpus.calibration not in ([], corpus.scored) else []
            yield "", corpus.training, [*calibration, corpus.scored]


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

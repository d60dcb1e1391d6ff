"""A fit from start to end: check the caches, train, calibrate, score, and write the run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save

from egocache import EgocacheError, choose_device
from heads.batches.corpus import Corpus, Example, Features, log, open_corpus, verify
from heads.batches.feed import Feed
from heads.models.parts import Head
from heads.runs import folder
from heads.runs.destination import commit_run, reserve_run
from heads.runs.folder import Run
from heads.runs.outputs import Reservation
from heads.runs.writer import describe, joined, provenance, truth_of, write_results
from heads.scores.metrics import calibrate, require_onsets
from heads.settings import Execution, Settings, splits_of
from heads.training.inference import Forecast, predict, within_memory
from heads.training.loop import train


def fit(
    features: str | Path,
    settings: Settings,
    out: str | Path | None = None,
    *,
    audio_from: str | Path | None = None,
    visual_from: str | Path | None = None,
    execution: Execution | None = None,
) -> Run:
    """Train a head for each seed and score it. Labels come from `features`; the other caches lend it streams."""
    planned = Fit(Features(features, audio_from, visual_from), settings)
    default = Path("runs", f"{Path(features).resolve().name}-{settings.fusion}")
    with reserve_run(out, default, planned.record) as reservation:
        return planned.run(reservation, execution or Execution())


class Fit:
    """Checked and described, but not yet run."""

    def __init__(self, features: Features, settings: Settings) -> None:
        self._corpus = corpus = open_corpus(features, settings, splits_of(settings))
        if "global" in corpus.shapes:
            settings = replace(settings, layers=corpus.shapes["global"][0])
        self._settings, self._cache = settings, features.main
        _require_unseen(corpus, features.main)
        self._folds = make_folds(corpus.training, settings.folds, features.main) if settings.folds else []
        self.record = describe(corpus, settings) | {"folds": [[each.id for each in fold] for fold in self._folds]}

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        with within_memory():
            self.write(reservation.draft, execution)
        return commit_run(reservation)

    def write(self, scratch: Path, execution: Execution, trained: list[Head] | None = None) -> None:
        """With `trained`, those heads are calibrated and scored as they are."""
        corpus, settings, device = self._corpus, self._settings, choose_device(execution.device)
        record: dict[str, Any] = dict(self.record)
        if dev := truth_of(corpus.calibration, settings) if corpus.calibration else None:
            require_onsets(dev, self._cache)
        truth = truth_of(corpus.scored, settings)
        verify(corpus)
        forecasts: dict[str, Forecast] = {}
        for subfolder, (training, held_out) in _rounds(corpus, self._folds).items():
            feed = Feed(training, corpus.shapes, settings, device, execution.memory)
            if feed.streamed and not trained:
                log.warning(f"the features don't fit in memory, so they stream within {execution.memory:g} GB")
            heads = trained or train(corpus.shapes, feed, settings, device, execution.progress)
            for examples in held_out:
                unseen = Feed(examples, corpus.shapes, settings, device, execution.memory)
                forecasts |= predict(heads, unseen, settings, device)
            if not all(np.isfinite(each.probabilities).all() for each in forecasts.values()):
                raise EgocacheError(f"the training diverged; give a lower --lr than {settings.lr:g}")
            for seed, head in zip(settings.seeds, heads, strict=True):
                (own := folder.seed_folder(scratch, seed) / subfolder).mkdir(parents=True)
                (own / folder.HEAD_FILE).write_bytes(save(head.cpu().state_dict()))
        if dev:
            record["calibration"] = calibrate(dev, settings.seeds, joined(forecasts, dev))
        record.setdefault("parameters", sum(parameter.numel() for parameter in heads[0].parameters()))
        record["provenance"] = provenance(device, execution.memory if feed.streamed else None)
        write_results(scratch, record, corpus.scored, truth, forecasts)


def _require_unseen(corpus: Corpus, cache: object) -> None:
    """An adapter that was trained on a recording has put its labels into the features."""
    if (stream := corpus.streams.get("global")) is None:
        return
    for use, examples in (("calibrate on", corpus.calibration), ("be scored on", corpus.scored)):
        seen = {each.id: stream.adapter_saw(each.recording.media_id) for each in examples}
        if names := [name for name in seen if seen[name]]:
            raise EgocacheError(
                f"{cache}: its adapter was trained on {names[0]}, so a head can't {use} that; tune with --calibrate"
            )
        if None in seen.values():
            log.warning(
                f"the adapter doesn't say what it was trained on; make sure that a head may {use} these recordings"
            )


def make_folds(examples: Sequence[Example], count: int, cache: object) -> list[list[Example]]:
    """Whole groups, longest first, each to the shortest fold. No seed or fusion changes them."""
    lengths: Counter[str] = Counter()
    for example in examples:
        lengths[example.recording.group] += example.recording.cutoffs
    if len(lengths) < count:
        raise EgocacheError(f"--folds {count}: {cache} has only {len(lengths)} group(s) in train and dev")
    loads, fold_of = [0] * count, {}
    for group in sorted(lengths, key=lambda group: (-lengths[group], group)):
        fold_of[group] = loads.index(min(loads))
        loads[fold_of[group]] += lengths[group]
    return [[each for each in examples if fold_of[each.recording.group] == fold] for fold in range(count)]


def _rounds(corpus: Corpus, folds: list[list[Example]]) -> dict[str, tuple[list[Example], list[list[Example]]]]:
    """By the subfolder of their heads: what each training learns from, and the sets that it then forecasts."""
    if not folds:
        apart = [corpus.calibration] if corpus.calibration not in ([], corpus.scored) else []
        return {"": (corpus.training, [*apart, corpus.scored])}
    return {
        f"fold-{number}": ([each for each in corpus.training if each not in fold], [fold])
        for number, fold in enumerate(folds)
    }

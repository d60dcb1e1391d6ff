"""`evaluate`: score a run's heads and thresholds on a cache. Nothing is trained or chosen."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from egocache import EgocacheError, Stream, choose_device
from egocache.constants import SPLITS
from egocache.files.hashes import hash_bytes
from egocache.files.outputs import Reservation
from heads.batches.corpus import Corpus, open_corpus, verify
from heads.batches.counterfactuals import Counterfactual, arrays_for, choose_counterfactual
from heads.batches.feed import Feed
from heads.batches.paths import CachePaths
from heads.batches.voices import suited_to_voices
from heads.devices import within_memory
from heads.notices import log
from heads.runs.destination import commit_run, reserve_run
from heads.runs.input_changes import require_channels_in_place
from heads.runs.other_data import with_warnings_of
from heads.runs.provenance import provenance
from heads.runs.record import Evaluation, Record, SeenCounts, StoredCounterfactual
from heads.runs.run import Run, as_run
from heads.runs.train_overlap import adapter_saw, seen_among, seen_in_training
from heads.runs.weights import head_bytes, load_head, require_same_streams, with_code
from heads.runs.writer import Forecasts, describe, truth_of, write_results
from heads.settings import Execution, Splits
from heads.training.inference import forecast

HASH_DIGITS = 32


def evaluate(
    run: Run | str | Path,
    features: str | Path,
    out: str | Path | None = None,
    *,
    split: str | None = None,
    counterfactual: str | None = None,
    amount: float | None = None,
    audio_from: str | Path | None = None,
    visual_from: str | Path | None = None,
    with_: str | Path | Iterable[str | Path] = (),
    fusion: object = None,
    wearer: str | None = None,
    execution: Execution | None = None,
) -> Run:
    """Score a fitted run on a split of a cache, and write that as a new run.

    `split` is by default the one that the run was scored on. If the run's head is a user's own,
    name its code as `fusion`. `wearer` replaces the run's own setting.
    """
    run = with_code(as_run(run), fusion)
    paths = CachePaths.given(features, audio_from, visual_from, with_)
    if not wearer and suited_to_voices(run.settings, paths).row.hears_voices and not run.settings.row.hears_voices:
        wearer = "labelled"  # labels can cast anyone, but the stream is of one wearer
    if wearer:
        run = replace(run, settings=replace(run.settings, wearer=wearer))
    planned = PlannedEvaluation(run, paths, split, counterfactual, amount)
    default = _default_folder(run, features, planned.counterfactual)
    with reserve_run(out, default, planned.record) as reservation:
        return planned.run(reservation, execution or Execution())


def _default_folder(run: Run, features: str | Path, change: Counterfactual | None) -> Path:
    suffix = str(change).replace(" ", "-", 1) if change else f"on-{Path(features).resolve().name}"
    return Path("runs", f"{run.path.resolve().name}-{suffix}")


class PlannedEvaluation:
    """An evaluation whose run and caches are checked. Its `record` describes the new run."""

    def __init__(self, run: Run, paths: CachePaths, split: str | None, kind: str | None, amount: float | None) -> None:
        split = split or run.settings.eval
        if split not in (*SPLITS, "all"):
            raise EgocacheError(f"--eval {split}: choose from {', '.join(reversed(SPLITS))}, all")
        run = replace(run, settings=suited_to_voices(run.settings, paths))
        self._run = run
        self._cache = paths.main
        self.counterfactual = choose_counterfactual(kind, amount, run.settings)
        self._corpus = _open_split(run, paths, split, self.counterfactual)
        if self.counterfactual and not run.thresholds:
            log.warning(f"{run.path} is not calibrated, so each counterfactual gets thresholds of its own")
        require_same_streams(run, _to_be_matched(run, self._corpus), paths.main)
        require_channels_in_place(run, self._corpus.inputs, paths.main)
        self.record = _describe_evaluation(run, self._corpus, split, self.counterfactual)

    @within_memory()
    def run(self, reservation: Reservation, execution: Execution) -> Run:
        corpus = self._corpus
        settings = self._run.settings
        device = choose_device(execution.device)
        heads = [load_head(self._run, seed, corpus.shapes, device) for seed in settings.seeds]
        truth = truth_of(corpus.scored, settings)
        verify(corpus)
        as_labelled = replace(settings, detector_errors=False)
        feed = Feed(corpus.scored, corpus.shapes, as_labelled, device, execution.memory, self.counterfactual)
        forecasts = forecast(heads, feed)
        self._require_finite(forecasts)
        record = structs.replace(self.record, provenance=provenance(feed))
        write_results(reservation.draft, record, truth, forecasts)
        return commit_run(reservation)

    def _require_finite(self, forecasts: Forecasts) -> None:
        for name, found in forecasts.items():
            if not np.isfinite(found.probabilities).all():
                raise EgocacheError(f"{self._cache}: the run's heads give scores that are not finite for {name}")


def _open_split(run: Run, paths: CachePaths, split: str, change: Counterfactual | None) -> Corpus:
    splits = Splits(training=(), calibration=(), scored=SPLITS if split == "all" else (split,))
    corpus = open_corpus(paths, run.settings, splits, arrays_for(change))
    if "grid" in run.record.shapes:  # the heads keep the grid that they were trained on
        corpus = replace(corpus, shapes={**corpus.shapes, "grid": run.record.shapes["grid"]})
    return corpus


def _to_be_matched(run: Run, corpus: Corpus) -> dict[str, Stream]:
    """The streams that must be the run's own. A head that learnt its timing from labels takes any voices."""
    streams = dict(corpus.streams)
    if run.settings.row.hears_voices and "audio" not in run.streams:
        del streams["audio"]
    return streams


def _describe_evaluation(run: Run, corpus: Corpus, split: str, change: Counterfactual | None) -> Record:
    """The new run inherits the fitted run's thresholds, and every warning that its heads carry."""
    fitted = run.record
    trained_on = seen_in_training(fitted, corpus.identities, corpus.dataset)
    calibrated_on = seen_among(fitted, fitted.calibrated_on, corpus.identities, corpus.dataset)
    stream = corpus.streams.get("global")
    tuned_on = [name for name, identity in corpus.identities.items() if adapter_saw(stream, identity)]
    evaluation = Evaluation(
        heads=_hash_of_heads(run),
        split=split,
        seen=SeenCounts(
            trained_on=len({*trained_on.recordings, *tuned_on}),
            calibrated_on=len(calibrated_on.recordings),
        ),
        counterfactual=StoredCounterfactual(change.kind, change.amount) if change else None,
        unverified_code=bool(run.settings.row.source) and not fitted.behaviour,
    )
    record = with_warnings_of(describe(corpus, run.settings), fitted)
    return structs.replace(
        record,
        evaluation=evaluation,
        calibration=fitted.calibration,
        parameters=run.parameters,
        trained_inputs=fitted.inputs,
        trained_hours=fitted.trained_hours,
        learnt_from=fitted.learnt_from,
        shared_groups=sorted(trained_on.shared_groups | calibrated_on.shared_groups),
    )


def _hash_of_heads(run: Run) -> str:
    parts = [head_bytes(run, seed) for seed in run.settings.seeds]
    if run.record.behaviour:  # the same weights may belong to other code
        parts.append(json.dumps(run.record.behaviour["trained"]).encode())
    return hash_bytes(b"".join(parts))[:HASH_DIGITS]

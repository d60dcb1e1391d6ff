"""`evaluate`: score a run's heads and thresholds on a cache. Nothing is trained or chosen."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from egocache import EgocacheError, choose_device
from egocache.constants import SPLITS
from egocache.files.outputs import Reservation
from heads.batches.corpus import CachePaths, open_corpus, verify
from heads.batches.counterfactuals import arrays_for, choose_counterfactual
from heads.batches.feed import Feed
from heads.devices import within_memory
from heads.notices import log
from heads.runs.destination import commit_run, reserve_run
from heads.runs.folder import record_of
from heads.runs.held_out import adapter_saw, seen_by
from heads.runs.inputs import inputs_of, require_channels_in_place
from heads.runs.run import Run, as_run
from heads.runs.streams import is_causality_checked
from heads.runs.weights import head_bytes, load_head, require_same_streams, shapes_of, with_code
from heads.runs.writer import describe, provenance, truth_of, write_results
from heads.settings import Execution, Splits
from heads.training.inference import forecast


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
    """Score a fitted run on a split of a cache (default: the one it was scored on), and write that as a new run.

    If the run's head is a user's own, name its code as `fusion`. `wearer` replaces the run's own setting.
    """
    run, paths = with_code(as_run(run), fusion), CachePaths.given(features, audio_from, visual_from, with_)
    run = replace(run, settings=replace(run.settings, wearer=wearer or run.settings.wearer))
    planned = PlannedEvaluation(run, paths, split, counterfactual, amount)
    suffix = planned.counterfactual or f"on {Path(features).resolve().name}"
    default = Path("runs", f"{run.path.resolve().name}-{str(suffix).replace(' ', '-', 1)}")
    with reserve_run(out, default, planned.record) as reservation:
        return planned.run(reservation, execution or Execution())


class PlannedEvaluation:
    """An evaluation whose run and caches are checked. Its `record` describes the new run."""

    def __init__(self, run: Run, paths: CachePaths, split: str | None, kind: str | None, amount: float | None) -> None:
        if (split := split or run.settings.eval) not in (*SPLITS, "all"):
            raise EgocacheError(f"--eval {split}: choose from {', '.join(reversed(SPLITS))}, all")
        self._run = run
        self._cache = paths.main
        self.counterfactual = change = choose_counterfactual(kind, amount, run.settings)
        splits = Splits((), (), SPLITS if split == "all" else (split,))
        corpus = open_corpus(paths, run.settings, splits, arrays_for(change))
        trained = {key: shape for key, shape in shapes_of(run).items() if key == "grid"}
        self._corpus = corpus = replace(corpus, shapes={**corpus.shapes, **trained})
        if change and not run.thresholds:
            log.warning(f"{run.path} is not calibrated, so each counterfactual gets thresholds of its own")
        require_same_streams(run, corpus.streams, paths.main)
        require_channels_in_place(run, corpus.inputs, paths.main)
        digest = hashlib.sha256()
        for seed in run.settings.seeds:
            digest.update(head_bytes(run, seed))
        if behaviour := record_of(run).get("behaviour"):  # the same weights may belong to other code
            digest.update(json.dumps(behaviour["trained"]).encode())
        trained_on = seen_by(run, "trained_on", corpus.identities, corpus.dataset)
        calibrated_on = seen_by(run, "calibrated_on", corpus.identities, corpus.dataset)
        stream = corpus.streams.get("global")
        tuned_on = [name for name, identity in corpus.identities.items() if adapter_saw(stream, identity)]
        seen = {"trained_on": len({*trained_on.recordings, *tuned_on}), "calibrated_on": len(calibrated_on.recordings)}
        self.record = describe(corpus, run.settings)
        self.record |= {
            "causality_checked": self.record["causality_checked"] and is_causality_checked(record_of(run)),
            "synthetic": corpus.synthetic or run.synthetic,
            "labels_by": sorted({*corpus.labels_by, *run.labels_by}),
            "shared_groups": sorted(trained_on.shared_groups | calibrated_on.shared_groups),
            "trained_inputs": inputs_of(run),
            "parameters": run.parameters,
            "calibration": record_of(run).get("calibration"),
            "evaluation": {
                "heads": digest.hexdigest()[:32],
                "split": split,
                "seen": seen,
                "counterfactual": change and change._asdict(),
            },
        }
        if run.settings.row.source and not behaviour:
            self.record["evaluation"]["unverified_code"] = True

    @within_memory()
    def run(self, reservation: Reservation, execution: Execution) -> Run:
        corpus, settings, device = self._corpus, self._run.settings, choose_device(execution.device)
        heads = [load_head(self._run, seed, corpus.shapes, device) for seed in settings.seeds]
        truth = truth_of(corpus.scored, settings)
        verify(corpus)
        feed = Feed(corpus.scored, corpus.shapes, settings, device, execution.memory, self.counterfactual)
        forecasts = forecast(heads, feed)
        if broken := [name for name in forecasts if not np.isfinite(forecasts[name].probabilities).all()]:
            raise EgocacheError(f"{self._cache}: the run's heads give scores that are not finite for {broken[0]}")
        write_results(reservation.draft, self.record | {"provenance": provenance(feed)}, truth, forecasts)
        return commit_run(reservation)

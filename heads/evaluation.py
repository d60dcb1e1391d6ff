"""A saved run's heads and frozen thresholds on a cache. Nothing is trained or chosen."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from egocache import EgocacheError, Stream, choose_device
from heads.batches.corpus import Features, log, open_corpus, verify
from heads.batches.counterfactuals import arrays_for, choose_counterfactual
from heads.batches.feed import Feed
from heads.runs import folder
from heads.runs.destination import commit_run, reserve_run
from heads.runs.folder import Run, record_of
from heads.runs.outputs import Reservation
from heads.runs.weights import head_bytes, load_head, require_heads
from heads.runs.writer import describe, provenance, truth_of, write_results
from heads.settings import Execution, Splits
from heads.training.inference import predict, within_memory

SPLITS = {"test": ("test",), "dev": ("dev",), "train": ("train",), "all": ("train", "dev", "test")}
# These settings of a stream describe the recordings and not the encoder, so datasets differ in them.
OF_THE_RECORDINGS = {"channel", "boxes"}
OF_THE_TOKENS = ("weights", "frame_tokens", "dtype")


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
    execution: Execution | None = None,
) -> Run:
    """Score a fitted run on a split of a cache (default: the one it was scored on), and write that as a new run."""
    run = folder.as_run(run)
    planned = Evaluation(run, Features(features, audio_from, visual_from), split, counterfactual, amount)
    suffix = planned.counterfactual or f"on {Path(features).resolve().name}"
    default = Path("runs", f"{run.path.resolve().name}-{str(suffix).replace(' ', '-', 1)}")
    with reserve_run(out, default, planned.record) as reservation:
        return planned.run(reservation, execution or Execution())


class Evaluation:
    """Checked and described, but not yet run."""

    def __init__(self, run: Run, features: Features, split: str | None, kind: str | None, amount: float | None) -> None:
        fitted, split = record_of(run), split or run.settings.eval
        if split not in SPLITS:
            raise EgocacheError(f"--eval {split}: choose from {', '.join(SPLITS)}")
        require_heads(run)
        self._settings = run.settings
        self.counterfactual = change = choose_counterfactual(kind, amount, run.settings)
        self._corpus = corpus = open_corpus(features, run.settings, Splits((), (), SPLITS[split]), arrays_for(change))
        if change and not run.thresholds:
            log.warning(f"{run.path} is not calibrated, so each counterfactual gets thresholds of its own")
        require_same_streams(run, corpus.streams, features.main)
        self._heads, digest = [], hashlib.sha256()
        for seed in run.settings.seeds:
            digest.update(data := head_bytes(run, seed))
            self._heads.append(load_head(run, seed, corpus.shapes, data))
        seen = {use: count_seen(fitted, use, corpus.recordings) for use in ("trained_on", "calibrated_on")}
        if stream := corpus.streams.get("global"):
            tuned_on = sum(bool(stream.adapter_saw(each["media"])) for each in corpus.recordings.values())
            seen["trained_on"] = max(seen["trained_on"], tuned_on)
        self.record = describe(corpus, run.settings) | {
            "synthetic": corpus.synthetic or run.synthetic,
            "parameters": run.parameters,
            "calibration": fitted.get("calibration"),
            "evaluation": {
                "heads": digest.hexdigest()[:32],
                "split": split,
                "seen": seen,
                "counterfactual": change and change._asdict(),
            },
        }

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        corpus, settings, device = self._corpus, self._settings, choose_device(execution.device)
        truth = truth_of(corpus.scored, settings)
        with within_memory():
            verify(corpus)
            feed = Feed(corpus.scored, corpus.shapes, settings, device, execution.memory, self.counterfactual)
            heads = [head.to(device) for head in self._heads]
            forecasts = predict(heads, feed, settings, device)
            record = self.record | {"provenance": provenance(device, execution.memory if feed.streamed else None)}
            write_results(reservation.draft, record, corpus.scored, truth, forecasts)
        return commit_run(reservation)


def require_same_streams(run: Run, streams: Mapping[str, Stream], cache: object, quietly: bool = False) -> None:
    for name, stream in streams.items():
        if name not in run.streams:
            # Only jitter reads more than the run did.
            if any(streams["people"].settings.get(key) != stream.settings.get(key) for key in OF_THE_TOKENS):
                raise EgocacheError(f"{cache}: its people were not pooled from its visual stream, so none can be again")
            continue
        if stream.id == run.streams[name]:
            continue
        then = record_of(run).get("stream_settings", {}).get(name)
        keys = [key for key in {**then, **stream.settings} if then.get(key) != stream.settings.get(key)] if then else []
        changes = "; ".join(f"{key} is {stream.settings.get(key)!r:.80}, and was {then.get(key)!r:.80}" for key in keys)
        if not keys or set(keys) - OF_THE_RECORDINGS:
            cause = changes or "its id differs"
            raise EgocacheError(f"{cache}: its {name} stream is not the one that {run.path} was trained on: {cause}")
        if not quietly:
            log.warning(f"the {name} stream has the same encoder, but {changes}")


def count_seen(fitted: Mapping[str, Any], use: str, recordings: Mapping[str, Mapping[str, str]]) -> int:
    """How many of these recordings the fit had used. Format 1 knows them only by name."""
    if "recordings" not in fitted:
        return len(recordings.keys() & fitted.get(use, ()))
    media = {fitted["recordings"][name]["media"] for name in fitted[use]}
    return sum(each["media"] in media for each in recordings.values())

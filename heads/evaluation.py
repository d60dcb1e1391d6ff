"""A saved run's heads and frozen thresholds on a cache. Nothing is trained or chosen."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from egocache import EgocacheError
from heads import runs
from heads.batches import Feed
from heads.corpus import Corpus, Features, log, open_corpus, verify
from heads.counterfactuals import arrays_for, choose_counterfactual
from heads.forecasting import choose_device, predict, within_memory
from heads.models import build_head
from heads.models.parts import Head
from heads.results import describe, provenance, truth_of, write_results
from heads.runs import Run, as_written, record_of
from heads.settings import Execution, Splits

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
    run = runs.as_run(run)
    planned = Evaluation(run, Features(features, audio_from, visual_from), split, counterfactual, amount)
    suffix = planned.counterfactual or f"on {Path(features).resolve().name}"
    default = Path("runs", f"{run.path.resolve().name}-{str(suffix).replace(' ', '-', 1)}")
    return planned.run(runs.choose_folder(out, default, planned.record), execution or Execution())


class Evaluation:
    """Checked and described, but not yet run."""

    def __init__(self, run: Run, features: Features, split: str | None, kind: str | None, amount: float | None) -> None:
        fitted, split = record_of(run), split or run.settings.eval
        if split not in SPLITS:
            raise EgocacheError(f"--eval {split}: choose from {', '.join(SPLITS)}")
        if fitted.get("evaluation"):
            raise EgocacheError(f"{run.path}: is itself an evaluation and has no heads; give the run that was fitted")
        if run.settings.folds:
            raise EgocacheError(f"{run.path}: has only a head for each fold; fit without --folds to score other data")
        self._settings = run.settings
        self.counterfactual = change = choose_counterfactual(kind, amount, run.settings)
        self._corpus = corpus = open_corpus(features, run.settings, Splits((), (), SPLITS[split]), arrays_for(change))
        if change and not run.thresholds:
            log.warning(f"{run.path} is not calibrated, so each counterfactual gets thresholds of its own")
        with as_written(run.path / runs.RUN_FILE):
            _require_same_streams(run, corpus, features.main)
            self._heads, digest = _load_heads(run, corpus)
            seen = {use: _count_seen(fitted, use, corpus) for use in ("trained_on", "calibrated_on")}
            self.record = describe(corpus, run.settings) | {
                "synthetic": corpus.synthetic or run.synthetic,
                "parameters": run.parameters,
                "calibration": fitted.get("calibration"),
                "evaluation": {
                    "heads": digest,
                    "split": split,
                    "seen": seen,
                    "counterfactual": change and change._asdict(),
                },
            }

    def run(self, folder: Path, execution: Execution) -> Run:
        corpus, settings, device = self._corpus, self._settings, choose_device(execution.device)
        truth = truth_of(corpus.scored, settings)
        with runs.staged(folder) as scratch, within_memory():
            verify(corpus)
            feed = Feed(corpus.scored, corpus.shapes, settings, device, execution.memory, self.counterfactual)
            heads = [head.to(device) for head in self._heads]
            forecasts = predict(heads, feed, settings, device)
            record = self.record | {"provenance": provenance(device, execution.memory if feed.streamed else None)}
            write_results(scratch, record, corpus.scored, truth, forecasts)
        return runs.open_run(folder)


def _require_same_streams(run: Run, corpus: Corpus, cache: object) -> None:
    for name, stream in corpus.streams.items():
        if name not in run.streams:
            # Only jitter reads more than the run did.
            if any(corpus.streams["people"].settings.get(key) != stream.settings.get(key) for key in OF_THE_TOKENS):
                raise EgocacheError(f"{cache}: its people were not pooled from its visual stream, so none can be again")
            continue
        if stream.id == run.streams[name]:
            continue
        then = record_of(run).get("stream_settings", {}).get(name)
        keys = [key for key in {**then, **stream.settings} if then.get(key) != stream.settings.get(key)] if then else []
        changes = "; ".join(f"{key} is {stream.settings.get(key)!r}, and was {then.get(key)!r}" for key in keys)
        if not keys or set(keys) - OF_THE_RECORDINGS:
            cause = changes or "its id differs"
            raise EgocacheError(f"{cache}: its {name} stream is not the one that {run.path} was trained on: {cause}")
        log.warning(f"the {name} stream has the same encoder, but {changes}")


def _load_heads(run: Run, corpus: Corpus) -> tuple[list[Head], str]:
    heads, digest = [], hashlib.sha256()
    for seed in run.settings.seeds:
        path = runs.seed_folder(run.path, seed) / runs.HEAD_FILE
        with torch.device("meta"):
            head = build_head(run.settings, corpus.shapes)
        try:
            digest.update(data := path.read_bytes())
            head.load_state_dict(load(data), assign=True)
        except (OSError, SafetensorError, RuntimeError):
            raise EgocacheError(f"{path}: is missing or damaged") from None
        # The format has no checksum of its own.
        if (recorded := record_of(run).get("heads")) and recorded[str(seed)] != hashlib.sha256(data).hexdigest():
            raise EgocacheError(f"{path}: doesn't match its recorded hash")
        heads.append(head.eval())
    return heads, digest.hexdigest()[:32]


def _count_seen(fitted: Mapping[str, Any], use: str, corpus: Corpus) -> int:
    """How many of the scored recordings the fit had used. Format 1 knows them only by name."""
    if "recordings" not in fitted:
        return len(corpus.recordings.keys() & fitted.get(use, ()))
    media = {fitted["recordings"][name]["media"] for name in fitted[use]}
    return sum(each["media"] in media for each in corpus.recordings.values())

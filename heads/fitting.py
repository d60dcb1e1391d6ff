"""A fit from start to end: check the caches, train, score, and write the run."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save

from egocache import EgocacheError
from heads import runs
from heads.batches import Feed
from heads.corpus import Corpus, Example, log, open_corpus, verify
from heads.runs import Run
from heads.scores import summarise
from heads.settings import Execution, Settings
from heads.targets import BINS_PER_SECOND, CLASSES
from heads.training import predict, train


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
    execution = execution or Execution()
    device = _choose_device(execution.device)
    if urls := [path for path in (features, audio_from, visual_from) if re.match(r"\w\w+:/", str(path))]:
        raise EgocacheError(f"{urls[0]}: training reads a cache many times, so `egocache copy` it to a folder first")
    audio_from, visual_from, out = (None if path is None else Path(path) for path in (audio_from, visual_from, out))
    corpus = open_corpus(Path(features), audio_from, visual_from, settings)
    if "global" in corpus.shapes:
        settings = replace(settings, layers=corpus.shapes["global"][0])
    caveats = {
        "random_weights": any(stream.random_weights for stream in corpus.streams.values()),
        "synthetic": corpus.synthetic,
    }
    record = _describe(corpus, settings) | caveats
    folder = runs.choose_folder(out, f"{Path(features).resolve().name}-{settings.fusion}", record)
    with runs.staged(folder) as scratch:
        verify(corpus)
        feed = Feed(corpus.training, corpus.shapes, settings, device, execution.memory)
        if feed.streamed:
            log.warning(f"the features don't fit in memory, so they are streamed within {execution.memory:g} GB")
        heads = train(corpus, feed, settings, device, execution.progress)
        scored = Feed(corpus.scored, corpus.shapes, settings, device, execution.memory)
        probabilities = predict(heads, scored, settings.batch_size, device)
        if not np.isfinite(probabilities).all():
            raise EgocacheError(f"the training diverged; give a lower --lr than {settings.lr:g}")

        targets = np.concatenate([example.targets for example in corpus.scored])
        for seed, head, own in zip(settings.seeds, heads, probabilities, strict=True):
            (seed_folder := runs.seed_folder(scratch, seed)).mkdir()
            (seed_folder / runs.HEAD_FILE).write_bytes(save(head.state_dict()))
            table = _predictions(corpus.scored, own, targets)
            pq.write_table(table, seed_folder / runs.PREDICTIONS_FILE, write_page_checksum=True)
        runs.write_json(scratch / runs.METRICS_FILE, summarise(settings.seeds, probabilities, targets) | caveats)
        record["parameters"] = sum(parameter.numel() for parameter in heads[0].parameters())
        record["provenance"] = {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "streamed_within_gb": execution.memory if feed.streamed else None,
            **{name: version(name) for name in ("egocache", "torch", "scikit-learn")},
        }
        runs.write_json(scratch / runs.RUN_FILE, record)
    return runs.open_run(folder)


def _choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    if not (gpu := re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", name)):
        raise EgocacheError(f"--device {name}: give cpu, cuda, cuda:N or a GPU's number")
    if int(gpu[1] or 0) >= torch.cuda.device_count():
        raise EgocacheError(f"--device {name}: PyTorch finds {torch.cuda.device_count()} GPU(s) here")
    return torch.device("cuda", int(gpu[1] or 0))


def _describe(corpus: Corpus, settings: Settings) -> dict[str, Any]:
    return {
        "format_version": runs.FORMAT_VERSION,
        "settings": asdict(settings),
        "streams": {name: stream.id for name, stream in corpus.streams.items()},
        "shapes": dict(corpus.shapes),
        "dataset": corpus.dataset,
        "labels_digest": corpus.labels_digest,
        "media_digest": corpus.media_digest,
        "trained_on": [example.id for example in corpus.training],
        "scored_on": [example.id for example in corpus.scored],
    }


def _predictions(examples: Sequence[Example], probabilities: np.ndarray, targets: np.ndarray) -> pa.Table:
    lengths = [len(example.targets) for example in examples]
    recording = np.repeat(np.arange(len(examples)), lengths)
    cutoff = np.concatenate([np.arange(1, length + 1) for length in lengths])
    row, horizon = np.nonzero(targets.any(2))
    return pa.table(
        {
            "recording": pa.array([example.id for example in examples]).take(recording[row]),
            "time": cutoff[row] / BINS_PER_SECOND,
            "horizon": (horizon + 1) / BINS_PER_SECOND,
            **{f"p_{name}": probabilities[row, horizon, kind] for kind, name in enumerate(CLASSES)},
            **{f"y_{name}": targets[row, horizon, kind] for kind, name in enumerate(CLASSES)},
        }
    )

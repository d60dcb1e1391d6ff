"""Writing what a fit and an evaluation have in common: forecasts, timelines, metrics and their description."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from heads.batches.corpus import Corpus, Example
from heads.labels.targets import BINS_PER_SECOND, CLASSES
from heads.labels.timelines import timeline_of, write_timelines
from heads.labels.truth import Truth
from heads.runs import folder as runs
from heads.runs.provenance import typed_command
from heads.scores.metrics import judge
from heads.settings import Settings, fusion_of
from heads.training.inference import Forecast, grid_of

MARKS = ("random_weights", "synthetic", "deployable")  # said in every file of results
OF_A_MODEL = ("width", "backbone", "source", "random_weights", "licence")


def describe(corpus: Corpus, settings: Settings) -> dict[str, Any]:
    """As much of run.json as is known before any training."""
    return {
        "format_version": runs.FORMAT_VERSION,
        "settings": asdict(settings),
        "streams": {name: stream.id for name, stream in corpus.streams.items()},
        "stream_settings": {name: dict(stream.settings) for name, stream in corpus.streams.items()},
        "models": {name: {key: getattr(stream, key) for key in OF_A_MODEL} for name, stream in corpus.streams.items()},
        "shapes": dict(corpus.shapes),
        "dataset": corpus.dataset,
        "labels_digest": corpus.labels_digest,
        "media_digest": corpus.media_digest,
        "recordings": corpus.recordings,
        "trained_on": [example.id for example in corpus.training],
        "calibrated_on": [example.id for example in corpus.calibration],
        "scored_on": [example.id for example in corpus.scored],
        "random_weights": any(stream.random_weights for stream in corpus.streams.values()),
        "synthetic": corpus.synthetic,
        "deployable": not fusion_of(settings).reads_labels,
        "calibration": None,
        "evaluation": None,
        "tuning": None,
    }


def provenance(device: torch.device, streamed_within: float | None) -> dict[str, Any]:
    return {
        "command": typed_command(),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "streamed_within_gb": streamed_within,
        **{name: version(name) for name in ("egocache", "torch", "scikit-learn")},
    }


def truth_of(examples: Sequence[Example], settings: Settings) -> Truth:
    return Truth([timeline_of(example.recording) for example in examples], settings.label_rule)


def joined(forecasts: Mapping[str, Forecast], truth: Truth) -> np.ndarray:
    """Probabilities, [seeds, rows, horizons, classes]."""
    return np.concatenate([forecasts[timeline.id].probabilities for timeline in truth.timelines], axis=1)


def write_results(
    folder: Path, record: Mapping[str, Any], scored: Sequence[Example], truth: Truth, forecasts: Mapping[str, Forecast]
) -> None:
    seeds, probabilities = record["settings"]["seeds"], joined(forecasts, truth)
    for number, seed in enumerate(seeds):
        (own := runs.seed_folder(folder, seed)).mkdir(exist_ok=True)
        tables = {runs.PREDICTIONS_FILE: _predictions(truth, probabilities[number])}
        if weights := [(each, w[number]) for each in scored if (w := forecasts[each.id].attention) is not None]:
            tables[runs.ATTENTION_FILE] = pa.concat_tables(_attention(*pair) for pair in weights)
        for name, table in tables.items():
            table = table.replace_schema_metadata({key: json.dumps(record[key]) for key in MARKS})
            pq.write_table(table, own / name, write_page_checksum=True)
    write_timelines(folder / runs.TIMELINES_FILE, truth.timelines)
    metrics = judge(truth, seeds, probabilities, (record["calibration"] or {}).get("thresholds"))
    runs.write_json(folder / runs.METRICS_FILE, metrics | {key: record[key] for key in MARKS})
    runs.write_json(folder / runs.RUN_FILE, {**record, "attention": bool(weights)})


def _predictions(truth: Truth, probabilities: np.ndarray) -> pa.Table:
    row, horizon = np.nonzero(truth.targets.any(2))
    return pa.table(
        {
            "recording": pa.array([timeline.id for timeline in truth.timelines]).take(truth.recording[row]),
            "time": truth.cutoff[row] / BINS_PER_SECOND,
            "horizon": (horizon + 1) / BINS_PER_SECOND,
            **{f"p_{name}": probabilities[row, horizon, kind] for kind, name in enumerate(CLASSES)},
            **{f"y_{name}": truth.targets[row, horizon, kind] for kind, name in enumerate(CLASSES)},
        }
    )


def _attention(example: Example, weights: np.ndarray) -> pa.Table:
    count, size = weights.shape
    return pa.table(
        {
            "recording": pa.repeat(example.id, count),
            "time": np.arange(1, count + 1) / BINS_PER_SECOND,
            "columns": pa.repeat(grid_of(example)[1], count),
            "null": weights[:, 0],
            "tokens": pa.LargeListArray.from_arrays(np.arange(count + 1) * (size - 1), weights[:, 1:].ravel()),
        }
    )

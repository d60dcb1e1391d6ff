"""Writes the files that every run has: its forecasts, timelines, metrics and description."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from egocache.constants import STEPS_PER_SECOND
from heads.batches.corpus import Corpus, JoinedRecording
from heads.labels.targets import CLASSES
from heads.labels.timelines import write_timelines
from heads.labels.truth import Truth
from heads.runs import folder
from heads.runs.judging import in_conversations, judge
from heads.runs.provenance import typed_command
from heads.runs.streams import MODEL_KEYS
from heads.settings import Settings

if TYPE_CHECKING:  # a run is described before torch is imported
    from heads.batches.feed import Feed
    from heads.training.inference import RecordingForecast

MARKS = ("random_weights", "synthetic", "deployable", "causality_checked")  # every file of results carries these
MAKERS = ("labels_by", "boxes_by")  # and these, where they name any
VERSIONS = {name: version(name) for name in ("egocache", "torch", "scipy")}


def describe(corpus: Corpus, settings: Settings) -> dict[str, Any]:
    """As much of run.json as is known before any training."""
    row = settings.row
    return {
        "format_version": folder.FORMAT_VERSION,
        "settings": asdict(settings),
        "code": row.source and {"sha256": row.source, "reads": row.arrays, "history": row.history},
        "added": row.added,
        "standardised": row.standardised,
        "streams": {name: stream.id for name, stream in corpus.streams.items()},
        "stream_settings": {name: dict(stream.settings) for name, stream in corpus.streams.items()},
        "models": {name: {key: getattr(stream, key) for key in MODEL_KEYS} for name, stream in corpus.streams.items()},
        "shapes": dict(corpus.shapes),
        "dataset": corpus.dataset,
        "labels_digest": corpus.labels_digest,
        "media_digest": corpus.media_digest,
        "recordings": corpus.identities,
        "trained_on": [each.id for each in corpus.training],
        "calibrated_on": [each.id for each in corpus.calibration],
        "scored_on": [each.id for each in corpus.scored],
        "inputs": corpus.inputs,
        "shared_groups": list(corpus.shared_groups),
        "random_weights": any(stream.random_weights for stream in corpus.streams.values()),
        "synthetic": corpus.synthetic,
        "labels_by": list(corpus.labels_by),
        "boxes_by": list(corpus.boxes_by),
        "no_faces": corpus.no_faces,
        "deployable": not row.reads_labels,
        "causality_checked": not row.outside and all(stream.causality_checked for stream in corpus.streams.values()),
        "predictions": None,
        "calibration": None,
        "evaluation": None,
        "tuning": None,
    }


def provenance(feed: "Feed | None") -> dict[str, Any]:
    return {
        "command": typed_command(),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": feed.device_name if feed else "cpu",
        "streamed_within_gb": feed.memory if feed and feed.streamed else None,
        **VERSIONS,
    }


def truth_of(recordings: Sequence[JoinedRecording], settings: Settings) -> Truth:
    return Truth([each.timeline for each in recordings], settings.label_rule)


def joined(forecasts: Mapping[str, "RecordingForecast"], truth: Truth) -> np.ndarray:
    """The probabilities for the truth's rows, as [seeds, rows, horizons, classes]."""
    return np.concatenate([forecasts[timeline.id].probabilities for timeline in truth.timelines], axis=1)


def write_results(
    draft: Path, record: Mapping[str, Any], truth: Truth, forecasts: Mapping[str, "RecordingForecast"]
) -> None:
    truth = Truth(in_conversations(record, truth.timelines), truth.label_rule, truth.events)
    seeds, probabilities = record["settings"]["seeds"], joined(forecasts, truth)
    attention = forecasts[truth.timelines[0].id].attention is not None
    pairs = pair_columns(truth)
    marks = {key: record[key] for key in MARKS} | {key: record[key] for key in MAKERS if record.get(key)}
    for number, seed in enumerate(seeds):
        (own := folder.seed_folder(draft, seed)).mkdir(exist_ok=True)
        tables = {folder.PREDICTIONS_FILE: pa.table(pairs | _score_columns(truth, probabilities[number]))}
        if attention:
            parts = (_attention(each.id, forecasts[each.id], number) for each in truth.timelines)
            tables[folder.ATTENTION_FILE] = pa.concat_tables(parts)
        for name, table in tables.items():
            table = table.replace_schema_metadata({key: json.dumps(mark) for key, mark in marks.items()})
            pq.write_table(table, own / name, write_page_checksum=True)
    write_timelines(draft / folder.TIMELINES_FILE, truth.timelines)
    metrics = judge(record, truth, probabilities)
    folder.write_json(draft / folder.METRICS_FILE, metrics | marks)
    folder.write_json(draft / folder.RUN_FILE, {**record, "attention": attention})


def pair_columns(truth: Truth) -> dict[str, Any]:
    """The recording, time and horizon of each scored pair."""
    row, horizon = np.nonzero(truth.targets.any(2))
    return {
        "recording": pa.array([timeline.id for timeline in truth.timelines]).take(truth.recording[row]),
        "time": truth.cutoff[row] / STEPS_PER_SECOND,
        "horizon": (horizon + 1) / STEPS_PER_SECOND,
    }


def _score_columns(truth: Truth, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    scored = truth.targets.any(2)
    return {
        f"{prefix}_{name}": values[..., kind][scored]
        for prefix, values in (("p", probabilities), ("y", truth.targets))
        for kind, name in enumerate(CLASSES)
    }


def _attention(recording: str, forecast: "RecordingForecast", head: int) -> pa.Table:
    assert forecast.attention is not None
    weights = forecast.attention[head]
    count, size = weights.shape
    return pa.table(
        {
            "recording": pa.repeat(recording, count),
            "time": np.arange(1, count + 1) / STEPS_PER_SECOND,
            "columns": pa.repeat(forecast.grid[1], count),
            "null": weights[:, 0],
            "tokens": pa.LargeListArray.from_arrays(np.arange(count + 1) * (size - 1), weights[:, 1:].ravel()),
        }
    )

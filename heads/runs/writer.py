"""Writes the files that every run has: its forecasts, timelines, metrics and record."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import structs

from egocache import Stream
from egocache.constants import STEPS_PER_SECOND
from heads.batches.corpus import Corpus
from heads.batches.joining import JoinedRecording
from heads.labels.targets import CLASSES, has_target
from heads.labels.timelines import write_timelines
from heads.labels.truth import Truth
from heads.runs import folder
from heads.runs.judging import in_conversations, judge
from heads.runs.record import OwnCode, Record, StreamModel, as_json, stored_form
from heads.settings import Settings
from heads.training.inference import RecordingForecast

Forecasts = Mapping[str, RecordingForecast]  # by recording


def describe(corpus: Corpus, settings: Settings) -> Record:
    """As much of a run's record as is known before any training."""
    row = settings.row
    streams = corpus.streams
    is_checked = all(stream.causality_checked for stream in streams.values())
    return Record(
        settings=as_json(asdict(settings)),
        code=OwnCode(row.source, [*row.arrays, *row.timing], row.history) if row.source else None,
        added=list(row.added),
        standardised=list(row.standardised),
        streams={name: stream.id for name, stream in streams.items()},
        stream_settings={name: as_json(stream.settings) for name, stream in streams.items()},
        models={name: _model_of(stream) for name, stream in streams.items()},
        shapes=dict(corpus.shapes),
        dataset=corpus.dataset,
        labels_digest=corpus.labels_digest,
        media_digest=corpus.media_digest,
        recordings=as_json(corpus.identities),
        trained_on=[recording.id for recording in corpus.training],
        calibrated_on=[recording.id for recording in corpus.calibration],
        scored_on=[recording.id for recording in corpus.scored],
        inputs=corpus.inputs,
        shared_groups=list(corpus.shared_groups),
        random_weights=any(stream.random_weights for stream in streams.values()),
        synthetic=corpus.synthetic,
        labels_by=list(corpus.labels_by),
        boxes_by=list(corpus.boxes_by),
        no_faces=corpus.no_faces,
        deployable=not row.reads_labels,
        causality_checked=is_checked and not row.outside,
        parameters=0,
    )


def _model_of(stream: Stream) -> StreamModel:
    return StreamModel(
        width=stream.width,
        backbone=stream.backbone,
        source=stream.source,
        random_weights=stream.random_weights,
        licence=stream.licence,
        behaviour=as_json(stream.behaviour),
    )


def truth_of(recordings: Sequence[JoinedRecording], settings: Settings) -> Truth:
    return Truth([recording.timeline for recording in recordings], settings.label_rule)


def joined(forecasts: Forecasts, truth: Truth) -> np.ndarray:
    """The probabilities for the truth's rows, as [seeds, rows, horizons, classes]."""
    parts = [forecasts[timeline.id].probabilities for timeline in truth.timelines]
    return np.concatenate(parts, axis=1)


def write_results(draft: Path, record: Record, truth: Truth, forecasts: Forecasts) -> None:
    """Score the forecasts, and write everything but the heads into the folder `draft`."""
    # Recordings of one conversation are resampled together, so each takes its conversation as its group.
    truth = Truth(in_conversations(record, truth.timelines), truth.label_rule, truth.events)
    probabilities = joined(forecasts, truth)
    has_attention = forecasts[truth.timelines[0].id].attention is not None
    record = structs.replace(record, attention=has_attention)
    marks = _marks_of(record)
    pairs = pair_columns(truth)
    for head, seed in enumerate(record.seeds):
        seed_folder = folder.seed_folder(draft, seed)
        seed_folder.mkdir(exist_ok=True)
        predictions = pa.table(pairs | _score_columns(truth, probabilities[head]))
        _write_table(seed_folder / folder.PREDICTIONS_FILE, predictions, marks)
        if has_attention:
            parts = [_attention(timeline.id, forecasts[timeline.id], head) for timeline in truth.timelines]
            _write_table(seed_folder / folder.ATTENTION_FILE, pa.concat_tables(parts), marks)
    write_timelines(draft / folder.TIMELINES_FILE, truth.timelines)
    folder.write_json(draft / folder.METRICS_FILE, judge(record, truth, probabilities) | marks)
    folder.write_json(draft / folder.RUN_FILE, stored_form(record))


def _marks_of(record: Record) -> dict[str, Any]:
    """The warnings that every file of results carries, since it may be copied without the rest."""
    marks: dict[str, Any] = {
        "random_weights": record.random_weights,
        "synthetic": record.synthetic,
        "deployable": record.deployable,
        "causality_checked": record.causality_checked,
    }
    if record.labels_by:
        marks["labels_by"] = record.labels_by
    if record.boxes_by:
        marks["boxes_by"] = record.boxes_by
    return marks


def _write_table(path: Path, table: pa.Table, marks: Mapping[str, Any]) -> None:
    notes = {name: json.dumps(mark) for name, mark in marks.items()}
    pq.write_table(table.replace_schema_metadata(notes), path, write_page_checksum=True)


def pair_columns(truth: Truth) -> dict[str, Any]:
    """The recording, time and horizon of each pair of a cutoff and a horizon whose bin lies inside the recording."""
    row, horizon = np.nonzero(has_target(truth.targets))
    names = pa.array([timeline.id for timeline in truth.timelines])
    return {
        "recording": names.take(truth.recording[row]),
        "time": truth.cutoff[row] / STEPS_PER_SECOND,
        "horizon": (horizon + 1) / STEPS_PER_SECOND,
    }


def _score_columns(truth: Truth, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """One seed's probability and the target for each class, in the order of `pair_columns`."""
    scored = has_target(truth.targets)
    scores = {f"p_{name}": probabilities[..., kind][scored] for kind, name in enumerate(CLASSES)}
    targets = {f"y_{name}": truth.targets[..., kind][scored] for kind, name in enumerate(CLASSES)}
    return scores | targets


def _attention(recording: str, forecast: RecordingForecast, head: int) -> pa.Table:
    assert forecast.attention is not None
    weights = forecast.attention[head]
    on_tokens = weights[:, 1:]
    cutoffs, tokens = on_tokens.shape
    row_starts = np.arange(cutoffs + 1) * tokens
    return pa.table(
        {
            "recording": pa.repeat(recording, cutoffs),
            "time": np.arange(1, cutoffs + 1) / STEPS_PER_SECOND,
            "columns": pa.repeat(forecast.grid[1], cutoffs),
            "null": weights[:, 0],
            "tokens": pa.LargeListArray.from_arrays(row_starts, on_tokens.ravel()),
        }
    )

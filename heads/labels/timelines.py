"""Who spoke and who was in view in a scored recording. A run keeps these, so scoring it again needs no cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from egocache import CachedRecording, Speech, token_coverage
from egocache.constants import MAX_CUTOFFS, MAX_TRACKS, SPEECH_SCHEMA

SIGHTING = np.dtype([("slot", "i4"), ("person", "i4"), ("x1", "f8"), ("y1", "f8"), ("x2", "f8"), ("y2", "f8")])
SLOT = Annotated[int, msgspec.Meta(ge=0, le=MAX_CUTOFFS)]
SIGHTING_ROW = tuple[SLOT, Annotated[int, msgspec.Meta(ge=0, lt=MAX_TRACKS)], float, float, float, float]
SCHEMA = pa.schema(
    {
        "recording": pa.string(),
        "group": pa.string(),
        "cutoffs": pa.int32(),
        "wearer": pa.int32(),
        "speech": pa.list_(pa.struct(SPEECH_SCHEMA)),
        "sightings": pa.list_(pa.struct({name: pa.from_numpy_dtype(SIGHTING[name]) for name in SIGHTING.names or ()})),
        "latest_slot": pa.list_(pa.int32()),
    }
)
UNTIED = pa.field("untied", pa.bool_())  # a further column, which an earlier release's runs lack


@dataclass(frozen=True, eq=False)
class Timeline:
    id: str
    group: str
    cutoffs: int
    wearer: int
    speech: Sequence[Speech]
    sightings: np.ndarray | None = None  # of dtype SIGHTING, ordered by slot; None without boxes
    latest_slot: np.ndarray | None = None  # [cutoffs]: the last slot that each may see; None without boxes
    untied: bool = False  # its sightings are detected tracks, so nobody knows which of them is speaking


def read_sightings(recording: CachedRecording) -> np.ndarray | None:
    columns = recording.sightings()
    if columns is None:
        return None
    return np.rec.fromarrays([columns[name] for name in SIGHTING.names or ()], SIGHTING).view(np.ndarray)


def box_coverage(boxes: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    """The share of each token that each sighting's box covers, as [boxes, rows, columns]."""
    return token_coverage(np.column_stack([boxes[edge] for edge in ("x1", "y1", "x2", "y2")]), grid)


class Conversation:
    """What the castings of one recording share. Its speech and its boxes are each read once."""

    def __init__(self, recording: CachedRecording) -> None:
        self._recording = recording
        self.speech = recording.speech()

    @cached_property
    def _in_view(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        sightings = read_sightings(self._recording)
        if sightings is None:
            return None, None
        return sightings, self._recording.latest_slots()

    def timeline(self, name: str, wearer: int) -> Timeline:
        sightings, latest_slot = self._in_view
        return Timeline(
            id=name,
            group=self._recording.group,
            cutoffs=self._recording.cutoffs,
            wearer=wearer,
            speech=self.speech,
            sightings=sightings,
            latest_slot=latest_slot,
            untied=self._recording.boxes_by is not None,
        )


def write_timelines(path: Path, timelines: Sequence[Timeline]) -> None:
    rows = [
        {
            "recording": timeline.id,
            "group": timeline.group,
            "cutoffs": timeline.cutoffs,
            "wearer": timeline.wearer,
            "speech": [vars(said) for said in timeline.speech],
            "sightings": None if timeline.sightings is None else timeline.sightings.tolist(),
            "latest_slot": timeline.latest_slot,
            "untied": timeline.untied,
        }
        for timeline in timelines
    ]
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA.append(UNTIED)), path, write_page_checksum=True)


def parse_timelines(table: pa.Table) -> list[Timeline]:
    """Raises msgspec.ValidationError on rows that no run would hold."""
    return [_parse_timeline(row) for row in table.to_pylist()]


def _parse_timeline(row: dict[str, Any]) -> Timeline:
    speech = msgspec.convert(row["speech"], list[Speech])
    if not 1 <= row["cutoffs"] <= MAX_CUTOFFS:
        raise msgspec.ValidationError(f"{row['recording']} has {row['cutoffs']} cutoffs")
    sightings, latest_slot = _parse_sightings(row)
    return Timeline(
        id=row["recording"],
        group=row["group"],
        cutoffs=row["cutoffs"],
        wearer=row["wearer"],
        speech=speech,
        sightings=sightings,
        latest_slot=latest_slot,
        untied=msgspec.convert(row.get(UNTIED.name, False), bool),
    )


def _parse_sightings(row: dict[str, Any]) -> tuple[np.ndarray | None, np.ndarray | None]:
    if row["sightings"] is None:
        return None, None
    boxes = [tuple((box or {}).values()) for box in row["sightings"]]
    sightings = np.array(msgspec.convert(boxes, list[SIGHTING_ROW]), SIGHTING)
    latest = np.array(msgspec.convert(row["latest_slot"], list[SLOT]))
    last_slot = max(latest.max(initial=0), sightings["slot"].max(initial=0))
    if len(latest) != row["cutoffs"] or latest[-1] < last_slot:
        raise msgspec.ValidationError(f"the frames of {row['recording']} don't fit its cutoffs")
    return sightings, latest

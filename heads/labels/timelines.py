"""Who spoke and who was in view in a scored recording. A run keeps these, so scoring it again needs no cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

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
    if (columns := recording.sightings()) is None:
        return None
    return np.rec.fromarrays([columns[name] for name in SIGHTING.names or ()], SIGHTING).view(np.ndarray)


def box_coverage(boxes: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    """The share of each token that each sighting's box covers, as [boxes, rows, columns]."""
    return token_coverage(np.column_stack([boxes[edge] for edge in ("x1", "y1", "x2", "y2")]), grid)


class Conversation:
    """What the castings of one recording share. Its speech and its boxes are each read once."""

    def __init__(self, recording: CachedRecording) -> None:
        self._recording, self.speech = recording, recording.speech()

    @cached_property
    def _in_view(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        sightings = read_sightings(self._recording)
        return sightings, None if sightings is None else self._recording.latest_slots()

    def timeline(self, name: str, wearer: int) -> Timeline:
        recording, untied = self._recording, self._recording.boxes_by is not None
        return Timeline(name, recording.group, recording.cutoffs, wearer, self.speech, *self._in_view, untied)


def write_timelines(path: Path, timelines: Sequence[Timeline]) -> None:
    rows = [
        {
            "recording": each.id,
            "group": each.group,
            "cutoffs": each.cutoffs,
            "wearer": each.wearer,
            "speech": [vars(said) for said in each.speech],
            "sightings": None if each.sightings is None else each.sightings.tolist(),
            "latest_slot": each.latest_slot,
            "untied": each.untied,
        }
        for each in timelines
    ]
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA.append(UNTIED)), path, write_page_checksum=True)


def parse_timelines(table: pa.Table) -> list[Timeline]:
    """Raises msgspec.ValidationError on rows that no run would hold."""
    timelines = []
    for row in table.to_pylist():
        speech, sightings, latest = msgspec.convert(row["speech"], list[Speech]), None, None
        if not 1 <= row["cutoffs"] <= MAX_CUTOFFS:
            raise msgspec.ValidationError(f"{row['recording']} has {row['cutoffs']} cutoffs")
        if row["sightings"] is not None:
            boxes = [tuple((box or {}).values()) for box in row["sightings"]]
            sightings = np.array(msgspec.convert(boxes, list[SIGHTING_ROW]), SIGHTING)
            latest = np.array(msgspec.convert(row["latest_slot"], list[SLOT]))
            if len(latest) != row["cutoffs"] or latest[-1] < max(latest.max(), sightings["slot"].max(initial=0)):
                raise msgspec.ValidationError(f"the frames of {row['recording']} don't fit its cutoffs")
        untied = msgspec.convert(row.get(UNTIED.name, False), bool)
        timelines.append(
            Timeline(row["recording"], row["group"], row["cutoffs"], row["wearer"], speech, sightings, latest, untied)
        )
    return timelines

"""Plans the extractions that give a run's streams for one file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from egocache import Inputs, Settings, settings_for
from heads.live.agent import StreamSet
from heads.live.hearing import Hearing
from heads.live.seeing import Seeing


class Pass(NamedTuple):
    """One cache, for those streams of one set that hear the same channel."""

    suffix: str  # of the set
    inputs: Inputs
    parts: list[Settings]  # one for each model


def plan_passes(
    sets: Mapping[str, StreamSet],
    row: Mapping[str, Any],
    hearing: Hearing,
    channels: int,
    seeing: Seeing,
    face_model: str | Path | None,
) -> Iterator[Pass]:
    """`row` describes the file as a manifest's row would, and its sound has that many `channels`."""
    channel_of = hearing.channels_among(channels)
    for suffix, stream_set in sets.items():
        whole = settings_for(stream_set.streams, **stream_set.options)
        for number, names in enumerate(stream_set.by_channel(suffix, hearing)):
            boxes = "none" if number else seeing.boxes_of(suffix)  # the first group has the streams that see
            cells = {"boxes_by": seeing.tracker_of(suffix)} if boxes == "given" else {"boxes": None}
            inputs = Inputs(
                recordings=[{**row, **cells}],
                channel=channel_of.get(names[0] + suffix),
                boxes="detect" if boxes == "detected" else None,
                face_model=face_model if boxes == "detected" else None,
            )
            parts = [
                replace(part, streams=kept, adapter=part.adapter if "global" in kept else None)
                for part in whole
                if (kept := [name for name in part.streams if name in names])
            ]
            yield Pass(suffix, inputs, parts)

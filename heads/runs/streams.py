"""The streams that a run was made from, as its record describes them."""

from collections.abc import Mapping
from typing import Any

from egocache import Stream
from heads.fusions import split_added
from heads.runs.record import Record

MODEL_KEYS = ("width", "backbone", "source", "random_weights", "licence", "behaviour")


def stream_in(record: Mapping[str, Any], name: str) -> Stream | None:
    """None where the run has no such stream, or is so old that it holds only the stream's id."""
    if name not in record["streams"] or "models" not in record:
        return None
    model = map(record["models"][name].get, MODEL_KEYS)
    return Stream(split_added(name)[0], record["streams"][name], record["stream_settings"][name], *model)


def stream_differences(record: Record, name: str, now: Stream) -> dict[str, str]:
    """How a stream differs from the run's, as `Stream.differences` says it."""
    then = record.stream(name)
    if then:
        return then.differences(now)
    return {} if record.streams.get(name) == now.id else {"id": "id differs"}


def is_causality_checked(record: Mapping[str, Any]) -> bool:
    """False for another program's predictions, and for a function that was never tried for state that it carries."""
    streams = filter(None, (stream_in(record, name) for name in record["streams"]))
    is_marked = record.get("causality_checked", True) and not record.get("predictions")
    return bool(is_marked) and all(stream.causality_checked for stream in streams)

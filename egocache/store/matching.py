"""The one rule for whether a stored stream was made with given settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from egocache.store.format import UNSTATED_SETTINGS, Stream


class Mismatch(NamedTuple):
    key: str
    stored: Any
    wanted: Any


def mismatches(stream: Stream, wanted: Mapping[str, Any]) -> list[Mismatch]:
    """The wanted values that a stream doesn't have, in the order given. Most that it lacks count as None.

    The keys are those of `Stream.settings`, and "backbone" and "width". A function's "code" is passed over, because
    equal source doesn't make two functions the same: `made_by` judges that. For two whole streams, use
    `Stream.differences`.
    """
    facts = {**UNSTATED_SETTINGS, **stream.settings, "backbone": stream.backbone, "width": stream.width}
    stored = replace(stream, settings=facts, behaviour=None)
    differing = stored.differences(replace(stored, settings={**facts, **wanted}))
    return [Mismatch(key, facts.get(key), value) for key, value in wanted.items() if key in differing and key != "code"]

"""How a run's recordings were read: which channel and track, whether a banner was cut, and with which boxes."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from egocache import Cache, CachedRecording
from egocache.channels import MAX_CHANNELS
from heads.fusions import split_added

UNKNOWN: Literal["unknown"] = "unknown"  # an earlier release's cache or run doesn't say
FromOne = Annotated[int, Meta(ge=1, le=10_000)]
Several = Annotated[tuple[FromOne, ...], Meta(min_length=2, max_length=MAX_CHANNELS)]


class RunInputs(TypedDict):
    """Each list holds the different values among the run's recordings."""

    heard: dict[str, list[FromOne | Several | Literal["unknown"] | None]]  # channels by stream; None is their mean
    tracks: list[FromOne | Literal["unknown"]]
    cropped: list[bool | Literal["unknown"]]  # whether a banner was cut off
    boxes: dict[str, list[Literal["none", "given", "detected", "unknown"]]]  # by stream
    rotated: NotRequired[list[int]]  # each `rotate`, in degrees clockwise; absent if no picture was turned


def hears(stream: str) -> bool:
    return split_added(stream)[0] in ("global", "audio")


def reads_boxes(stream: str) -> bool:
    return split_added(stream)[0] == "people"


def describe_inputs(main: Cache, caches: Mapping[str, Cache], names: Collection[str]) -> RunInputs:
    """`caches` has each stream's cache. They are of the same media, so only their channels and boxes can differ."""
    heard = [name for name in names if main.recordings[name].has_sound]
    seen = [name for name in names if main.recordings[name].pooling]
    banners = (main.recordings[name].banner_cut for name in seen)
    # Every EasyCom recording has its banner cut, and no other published one does.
    unrecorded = UNKNOWN if main.dataset == "manifest" else main.dataset == "easycom"
    inputs: RunInputs = {
        "heard": {
            stream: _distinct(cache.recordings[name].channel for name in heard)
            for stream, cache in caches.items()
            if hears(stream)
        },
        "tracks": _distinct(main.recordings[name].track for name in heard),
        "cropped": _distinct(unrecorded if cut is None else cut for cut in banners),
        "boxes": {
            stream: _distinct(_boxes_of(cache.recordings[name]) for name in seen)
            for stream, cache in caches.items()
            if reads_boxes(stream)
        },
    }
    turns = _distinct(main.recordings[name].rotate for name in seen)
    if any(turns):
        inputs["rotated"] = turns
    return inputs


def _boxes_of(recording: CachedRecording) -> str:
    if recording.boxes_by:
        return "detected"
    return "given" if recording.pooling == "boxes" else "none"


def _distinct(values: Iterable[Any]) -> list[Any]:
    return sorted(set(values), key=str)

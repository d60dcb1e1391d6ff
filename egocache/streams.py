"""What goes into each stream's id, and which arrays the stream has in a recording."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from egocache.backbones.qwen.sizes import frame_grid
from egocache.recordings import Dataset, Recording
from egocache.settings import Settings, model_of, release_of
from egocache.store import format
from egocache.store.format import ArrayLayout, Stream

if TYPE_CHECKING:
    from egocache.backbones.interface import Weights

# Raise a stream's recipe whenever its values change meaning.
RECIPES = {"global": 1, "audio": 1, "visual": 1, "people": 1}


def stream_settings(settings: Settings, dataset: Dataset) -> dict[str, dict[str, Any]]:
    """Of one model: all of each stream's identity but its weights, which take time to fetch."""
    sound, sight = {"channel": dataset.channel}, {"frame_tokens": settings.frame_tokens}
    window = {
        "refresh": settings.refresh,
        "context": settings.context,
        "layers": settings.layers,
        "query": settings.query,
    }
    own: dict[str, dict[str, Any]] = {
        "global": {**window, **sight, **sound},
        "audio": sound,
        "visual": sight,
        "people": {**sight, "boxes": dataset.boxes},
    }
    return {
        name: {
            "encoder": release_of(settings).architecture.name,
            "recipe": RECIPES[name],
            "dtype": settings.dtype,
            **own[name],
        }
        for name in format.STREAMS
        if name in settings.streams
    }


def identify_streams(settings: Settings, dataset: Dataset, checkpoint: "Weights") -> dict[str, Stream]:
    release = release_of(settings)
    source = "a local folder" if settings.weights else f"{release.repository}@{release.revision}"
    digests = checkpoint.digests(settings.streams)
    streams = {}
    for name, own in stream_settings(settings, dataset).items():
        own["weights"] = digests[name]
        streams[name] = Stream(
            name,
            format.digest({"stream": name, **own})[:32],
            own,
            checkpoint.width,
            model_of(settings),
            "a seed" if checkpoint.random else source,
            checkpoint.random,
            None if checkpoint.random else release.licence,
        )
    return streams


def can_pool(streams: Mapping[str, Stream]) -> bool:
    """Whether `visual` holds the very tokens that `people` is pooled from."""
    if not {"visual", "people"} <= streams.keys():
        return False
    visual, people = streams["visual"].settings, streams["people"].settings
    return all(people[key] == value for key, value in visual.items() if key != "recipe")


def layouts(name: str, settings: Mapping[str, Any], width: int, recording: Recording) -> dict[str, ArrayLayout]:
    picture, tokens = recording.picture, settings.get("frame_tokens")
    grid = frame_grid(picture, tokens) if picture and tokens else None
    return format.array_layouts(
        name, width, recording.cutoffs, settings.get("layers", 0), grid, recording.annotations.tracks
    )

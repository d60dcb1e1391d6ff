"""What goes into each stream's id, and which arrays the stream has in a recording."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egocache.backbones import RELEASES, Release
from egocache.errors import EgocacheError
from egocache.recordings import Dataset, Recording
from egocache.settings import MODEL_FIELDS, Settings, model_of, release_of
from egocache.store import format
from egocache.store.format import LOCAL_WEIGHTS, STREAM_SETTINGS, ArrayLayout, Stream

if TYPE_CHECKING:
    from egocache.backbones.interface import Weights

# The choices made in reading a dataset that each stream depends on.
INPUT_SETTINGS = {"global": ("channel",), "audio": ("channel",), "visual": (), "people": ("boxes",)}


def stream_settings(settings: Settings, dataset: Dataset) -> dict[str, dict[str, Any]]:
    """Each stream's identity without its weights, which take time to fetch. `settings` name one model."""
    architecture = release_of(settings).architecture
    return {
        name: {
            "encoder": architecture.name,
            "recipe": architecture.recipe,
            "dtype": settings.dtype,
            **{key: getattr(settings, key) for key in STREAM_SETTINGS[name]},
            **{key: getattr(dataset, key) for key in INPUT_SETTINGS[name]},
        }
        for name in format.STREAMS
        if name in settings.streams
    }


def identify_streams(settings: Settings, dataset: Dataset, checkpoint: "Weights") -> dict[str, Stream]:
    release = release_of(settings)
    source = LOCAL_WEIGHTS if settings.weights else f"{release.repository}@{release.revision}"
    identities = checkpoint.identities(settings.streams)
    streams = {}
    for name, own in stream_settings(settings, dataset).items():
        own |= identities[name]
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


def layouts(
    name: str, model: str, settings: Mapping[str, Any], width: int, recording: Recording
) -> dict[str, ArrayLayout]:
    """The arrays that one stream has in one recording."""
    grid = None
    if name == "visual" and recording.picture:
        architecture = _release(name, model).architecture
        assert architecture.frame_size and architecture.token_pixels
        height, across = architecture.frame_size(recording.picture, settings["frame_tokens"])
        grid = height // architecture.token_pixels, across // architecture.token_pixels
    layers, tracks = settings.get("layers", 0), recording.annotations.tracks
    return format.array_layouts(name, width, recording.cutoffs, layers, grid, tracks)


def _release(stream: str, model: str) -> Release:
    if model not in RELEASES:
        raise EgocacheError(f"the {stream} stream is of {model!r}, which this egocache lacks; upgrade it")
    return RELEASES[model]


def settings_for(
    streams: Mapping[str, Stream], *, weights: str | Path | None = None, adapter: str | Path | None = None
) -> list[Settings]:
    """What would make these streams again: settings for each set that could have been extracted together."""
    groups: list[tuple[list[str], dict[str, Any]]] = []
    for name, stream in streams.items():
        own = {key: stream.settings[key] for key in (*STREAM_SETTINGS[name], "dtype") if key in stream.settings}
        own |= {field: stream.backbone if stream.backbone in table else None for field, table in MODEL_FIELDS.items()}
        _release(name, stream.backbone)
        agreeing = (group for group in groups if all(group[1].get(key, value) == value for key, value in own.items()))
        if (group := next(agreeing, None)) is None:
            groups.append(group := ([], {}))
        group[0].append(name)
        group[1].update(own, **{"adapter": adapter} if name == "global" else {})
    # The folder is of whichever model came from one, and else of the first.
    local = [
        stream.backbone
        for stream in streams.values()
        if stream.source == LOCAL_WEIGHTS or (stream.random_weights and RELEASES[stream.backbone].repository)
    ]
    # Trained weights from a folder may be a copy of the hub's, and their hash will tell.
    random = [stream.backbone for stream in streams.values() if stream.random_weights and stream.backbone in local]
    if weights is None and random:
        raise EgocacheError(f"the features came from a local checkpoint of {random[0]}, so give --weights DIR")
    if adapter is None and any("adapter" in stream.settings for stream in streams.values()):
        raise EgocacheError("the features were made with an adapter, so give --adapter DIR")
    owner = [*local, *(stream.backbone for stream in streams.values()), None][0]
    return [
        Settings(weights=weights if streams[names[0]].backbone == owner else None, streams=names, **options)
        for names, options in groups
    ]


def require_same(streams: Mapping[str, Stream], settings: Settings, checkpoint: "Weights", owner: object) -> None:
    """Refuse weights, or a release of egocache, that would give other values than these streams hold."""
    for name, identity in checkpoint.identities(settings.streams).items():
        if streams[name].settings.get("recipe") != release_of(settings).architecture.recipe:
            raise EgocacheError(
                f"{owner}: its {name} stream was made by a release that computed it differently, so this one can't "
                "make the same features again. Extract a new cache, and fit on that"
            )
        now = {"adapter": None, **identity}
        if differing := [key for key, value in now.items() if streams[name].settings.get(key) != value]:
            raise EgocacheError(f"{owner}: its {name} stream was made with other {', '.join(differing)}")

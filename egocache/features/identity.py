"""What goes into each stream's id, and which arrays the stream has in a recording."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from egocache.backbones import RELEASES
from egocache.backbones.choice import (
    ENCODER_OF,
    MODEL_FIELDS,
    architecture_of,
    flag_of,
    model_of,
    name_of,
    release_of,
    stored_architecture,
)
from egocache.backbones.rows import Grid
from egocache.channels import as_stored
from egocache.errors import EgocacheError, log
from egocache.files.hashes import digest
from egocache.own_code.loading import Code
from egocache.recordings import Dataset, Recording
from egocache.settings import EncoderChoice, Settings, stream_width
from egocache.store import format
from egocache.store.behaviour import disagreement
from egocache.store.destination import unrecorded_notice
from egocache.store.format import LOCAL_WEIGHTS, STREAM_SETTINGS, UNSTATED_SETTINGS, ArrayLayout, Stream
from egocache.store.matching import mismatches

# An extraction of labels alone imports this file, and must not import PyTorch.
if TYPE_CHECKING:
    from egocache.backbones.interface import Weights

# The choices made in reading a dataset that each stream depends on.
INPUT_SETTINGS = {
    "global": ("channel", "channels"),
    "audio": ("channel", "channels"),
    "visual": (),
    "people": ("boxes",),
}


def stream_settings(settings: Settings, dataset: Dataset, recipe: int | None = None) -> dict[str, dict[str, Any]]:
    """Each stream's identity without its weights, which take time to fetch. `settings` name one model."""
    architecture = release_of(settings).architecture
    choices = {"channel": as_stored(dataset.channel), "channels": settings.channels, "boxes": dataset.boxes}
    by_stream = {}
    for name in format.STREAMS:
        if name not in settings.streams:
            continue
        stated = {
            "encoder": architecture.name,
            "recipe": recipe or architecture.recipe,
            "dtype": settings.dtype,
            **{key: getattr(settings, key) for key in STREAM_SETTINGS[name]},
            **{key: choices[key] for key in INPUT_SETTINGS[name]},
        }
        if architecture.has_sides:
            stated["sides"] = settings.channels
        by_stream[name] = dict(item for item in stated.items() if item not in UNSTATED_SETTINGS.items())
    if "people" in by_stream and dataset.tracker:
        by_stream["people"]["tracker"] = dataset.tracker
    return by_stream


def identify_streams(settings: Settings, dataset: Dataset, checkpoint: "Weights") -> dict[str, Stream]:
    source, licence = checkpoint.origin(settings)
    if checkpoint.random:
        source = "a seed"
        licence = None
    identities = checkpoint.identities(settings.streams)
    streams = {}
    for name, identity in stream_settings(settings, dataset, checkpoint.recipe).items():
        identity |= identities[name]
        streams[name] = Stream(
            name=name,
            id=digest({"stream": name, **identity})[:32],
            settings=identity,
            width=stream_width(settings, checkpoint.width),
            backbone=model_of(settings),
            source=source or LOCAL_WEIGHTS,
            random_weights=checkpoint.random,
            licence=licence,
            behaviour=checkpoint.behaviour,
        )
    return streams


def can_pool(streams: Mapping[str, Stream]) -> bool:
    """Whether `visual` holds the very tokens that `people` is pooled from."""
    if "visual" not in streams or "people" not in streams:
        return False
    deciding = {*streams["visual"].settings, "behaviour", "unrecorded"} - {"recipe"}
    return deciding.isdisjoint(streams["visual"].differences(streams["people"]))


def layouts(
    name: str, model: str, settings: Mapping[str, Any], width: int, recording: Recording, grid: Grid | None = None
) -> dict[str, ArrayLayout]:
    """The arrays that one stream has in one recording. Only a custom encoder needs its `grid` to be given."""
    if name == "visual" and recording.picture:
        architecture = stored_architecture(name, model, settings)
        if not architecture.is_measured:
            grid = architecture.grid(recording.picture, settings["frame_tokens"])
    layers = settings.get("layers", 0)
    return format.array_layouts(name, width, recording.cutoffs, layers, grid, recording.annotations.tracks)


def settings_for(
    streams: Mapping[str, Stream],
    *,
    weights: str | Path | None = None,
    adapter: str | Path | None = None,
    audio_encoder: EncoderChoice = None,
    visual_encoder: EncoderChoice = None,
) -> list[Settings]:
    """What would make these streams again: settings for each set that could have been extracted together.

    A stream only names the function that made it, so that must be given as `audio_encoder` or `visual_encoder`.
    """
    all_settings = [Settings(streams=[format.SIGNALS])] if format.SIGNALS in streams else []
    streams = {name: stream for name, stream in streams.items() if name != format.SIGNALS}
    given = {"audio_encoder": audio_encoder, "visual_encoder": visual_encoder}
    _refuse_idle_encoders(streams, given)
    groups: list[_Group] = []
    for name, stream in streams.items():
        options = _options_for(stream, given, weights)
        group = next((group for group in groups if group.agrees_with(options)), None)
        if group is None:
            group = _Group([], {})
            groups.append(group)
        group.streams.append(name)
        group.options.update(options)
        if name == "global":
            group.options["adapter"] = adapter
    model_in_folder = _model_in_folder(streams, given, weights)
    if adapter is None and any("adapter" in stream.settings for stream in streams.values()):
        raise EgocacheError("the features were made with an adapter, so give --adapter DIR")
    for group in groups:
        model = streams[group.streams[0]].backbone
        folder = weights if model == model_in_folder else None
        all_settings.append(Settings(weights=folder, streams=group.streams, **group.options))
    return all_settings


class _Group(NamedTuple):
    """Streams that one `Settings` can make."""

    streams: list[str]
    options: dict[str, Any]

    def agrees_with(self, options: Mapping[str, Any]) -> bool:
        return all(self.options.get(key, value) == value for key, value in options.items())


def _refuse_idle_encoders(streams: Mapping[str, Stream], given: Mapping[str, EncoderChoice]) -> None:
    for field, choice in given.items():
        of_that_sense = (stream for stream in streams.values() if ENCODER_OF.get(stream.name) == field)
        if choice is not None and not any(architecture_of(stream).is_measured for stream in of_that_sense):
            raise EgocacheError(
                f"{flag_of(field)} {name_of(choice)}: no function or hf: model made these features, "
                "so leave the option out"
            )


def _options_for(stream: Stream, given: dict[str, EncoderChoice], weights: str | Path | None) -> dict[str, Any]:
    """The fields of `Settings` that one stream decides. A function is loaded once, and put back in `given`."""
    keys = (*STREAM_SETTINGS[stream.name], "dtype")
    options = {key: stream.settings[key] for key in keys if key in stream.settings}
    if "channels" in INPUT_SETTINGS[stream.name]:
        options["channels"] = stream.channels
    options |= dict.fromkeys(MODEL_FIELDS)
    architecture = architecture_of(stream)
    if architecture.is_measured:
        field = ENCODER_OF[stream.name]
    else:
        field = next(field for field, table in MODEL_FIELDS.items() if stream.backbone in table)
    choice = architecture.choice_for(stream, flag_of(field), given.get(field), weights)
    if isinstance(choice, Code):
        _require_made_by(stream, choice, flag_of(field))
        given[field] = choice
    options[field] = choice
    return options


def _model_in_folder(
    streams: Mapping[str, Stream], given: Mapping[str, EncoderChoice], weights: str | Path | None
) -> str | None:
    """The model that `weights` is for: whichever came from a folder, and else the first."""
    unnamed = [stream for stream in streams.values() if given.get(ENCODER_OF.get(stream.name, "")) is None]
    local = [stream.backbone for stream in unnamed if _came_from_a_folder(stream)]
    # Trained weights from a folder may be a copy of the hub's, and their hash will tell.
    for stream in streams.values():
        if weights is None and stream.random_weights and stream.backbone in local:
            raise EgocacheError(
                f"the features came from a local checkpoint of {stream.backbone}, so give --weights DIR"
            )
    candidates = local + [stream.backbone for stream in (*unnamed, *streams.values())]
    return candidates[0] if candidates else None


def _came_from_a_folder(stream: Stream) -> bool:
    release = RELEASES.get(stream.backbone)
    is_published = release is not None and release.repository is not None
    return stream.source == LOCAL_WEIGHTS or (stream.random_weights and is_published)


def _require_made_by(stream: Stream, code: Code, flag: str) -> None:
    if stream.behaviour is None:
        log.warning(unrecorded_notice(stream, code.name))
        return
    cause = _how_code_differs(stream, code)
    if cause:
        raise EgocacheError(
            f"{flag} {code.name}: is not the code that made the {stream.name} stream, because {cause}. Give "
            f"{stream.backbone} and the files that it reads as they were then, or extract a new cache and fit again"
        )


def made_by(stream: Stream, code: Code) -> bool:
    """Whether a function has the source and the behaviour of the one that made a stream. This calls the function.

    An earlier release's stream has no record of either, so only the function's name is compared.
    """
    if stream.behaviour is None:
        return "code" in stream.settings and stream.backbone.rpartition(":")[2] == code.name.rpartition(":")[2]
    return _how_code_differs(stream, code) is None


def _how_code_differs(stream: Stream, code: Code) -> str | None:
    assert stream.behaviour is not None
    if code.sha256 != stream.settings.get("code"):
        return "its source differs"
    from egocache.backbones.function import behaviour_of  # it imports torch

    now = behaviour_of(code, stream.behaviour["picture"], stream.channels, stream.audio_window)
    return disagreement(stream.behaviour, now)


def require_same(streams: Mapping[str, Stream], settings: Settings, checkpoint: "Weights", owner: object) -> None:
    """Refuse weights, or a release of egocache, that would give other values than these streams hold."""
    architecture = release_of(settings).architecture
    recipe = checkpoint.recipe or architecture.recipe
    for name, identity in checkpoint.identities(settings.streams).items():
        if mismatches(streams[name], {"recipe": recipe}):
            raise EgocacheError(
                f"{owner}: its {name} stream was made by a release that computed it differently, so this one can't "
                "make the same features again. Extract a new cache, and fit on that"
            )
        wanted = {"adapter": None, **identity}
        if architecture.is_measured:
            wanted["width"] = stream_width(settings, checkpoint.width)
        differing = [mismatch.key for mismatch in mismatches(streams[name], wanted)]
        if differing:
            raise EgocacheError(f"{owner}: its {name} stream was made with other {', '.join(differing)}")

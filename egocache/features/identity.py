"""What goes into each stream's id, and which arrays the stream has in a recording."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egocache.backbones import FUNCTION, HUB, RELEASES, Release
from egocache.backbones.names import PINNED, HubName, names_hub_model
from egocache.errors import EgocacheError, log
from egocache.files.hashes import digest
from egocache.own_code.loading import Code, load_code, names_code
from egocache.recordings import Dataset, Recording
from egocache.settings import MODEL_FIELDS, EncoderChoice, Settings, model_of, name_of, release_of
from egocache.store import format
from egocache.store.behaviour import disagreement
from egocache.store.destination import unrecorded_notice
from egocache.store.format import LOCAL_WEIGHTS, STREAM_SETTINGS, ArrayLayout, Stream

if TYPE_CHECKING:
    from egocache.backbones.interface import Weights

# The choices made in reading a dataset that each stream depends on.
INPUT_SETTINGS = {"global": ("channel",), "audio": ("channel",), "visual": (), "people": ("boxes",)}
ENCODER_OF = {"audio": "audio_encoder", "visual": "visual_encoder", "people": "visual_encoder"}
Grid = tuple[int, int]  # rows and columns of tokens


def stream_settings(settings: Settings, dataset: Dataset, recipe: int | None = None) -> dict[str, dict[str, Any]]:
    """Each stream's identity without its weights, which take time to fetch. `settings` name one model."""
    architecture = release_of(settings).architecture
    return {
        name: {
            "encoder": architecture.name,
            "recipe": recipe or architecture.recipe,
            "dtype": settings.dtype,
            **{key: getattr(settings, key) for key in STREAM_SETTINGS[name]},
            **{key: getattr(dataset, key) for key in INPUT_SETTINGS[name]},
            **({"tracker": dataset.tracker} if name == "people" and dataset.tracker else {}),
        }
        for name in format.STREAMS
        if name in settings.streams
    }


def identify_streams(settings: Settings, dataset: Dataset, checkpoint: "Weights") -> dict[str, Stream]:
    source, licence = checkpoint.origin(settings)
    identities = checkpoint.identities(settings.streams)
    streams = {}
    for name, own in stream_settings(settings, dataset, checkpoint.recipe).items():
        own |= identities[name]
        streams[name] = Stream(
            name,
            digest({"stream": name, **own})[:32],
            own,
            checkpoint.width,
            model_of(settings),
            "a seed" if checkpoint.random else source or LOCAL_WEIGHTS,
            checkpoint.random,
            None if checkpoint.random else licence,
            checkpoint.behaviour,
        )
    return streams


def can_pool(streams: Mapping[str, Stream]) -> bool:
    """Whether `visual` holds the very tokens that `people` is pooled from."""
    if not {"visual", "people"} <= streams.keys():
        return False
    differing = streams["visual"].differences(streams["people"]).keys()
    return not differing & {*streams["visual"].settings, "behaviour", "unrecorded"} - {"recipe"}


def is_custom(settings: Mapping[str, Any]) -> bool:
    """Whether a stream with these settings is of a function or an `hf:` model."""
    return settings.get("encoder") in (FUNCTION, HUB)


def layouts(
    name: str, model: str, settings: Mapping[str, Any], width: int, recording: Recording, grid: Grid | None = None
) -> dict[str, ArrayLayout]:
    """The arrays that one stream has in one recording. Only a custom encoder needs its `grid` to be given."""
    if name == "visual" and recording.picture and not is_custom(settings):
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
    given = {"audio_encoder": audio_encoder, "visual_encoder": visual_encoder}
    for field, choice in given.items():
        if choice is not None and not any(
            is_custom(s.settings) for s in streams.values() if ENCODER_OF.get(s.name) == field
        ):
            raise EgocacheError(
                f"--{field.replace('_', '-')} {name_of(choice)}: no function or hf: model made these features, "
                "so leave the option out"
            )
    given = {field: load_code(choice) if names_code(choice) else choice for field, choice in given.items()}
    groups: list[tuple[list[str], dict[str, Any]]] = []
    for name, stream in streams.items():
        own = {key: stream.settings[key] for key in (*STREAM_SETTINGS[name], "dtype") if key in stream.settings}
        own |= {field: stream.backbone if stream.backbone in table else None for field, table in MODEL_FIELDS.items()}
        if name in ENCODER_OF and is_custom(stream.settings):
            own |= dict.fromkeys(MODEL_FIELDS) | {ENCODER_OF[name]: _custom(stream, given[ENCODER_OF[name]], weights)}
        else:
            _release(name, stream.backbone)
        agreeing = (group for group in groups if all(group[1].get(key, value) == value for key, value in own.items()))
        if (group := next(agreeing, None)) is None:
            groups.append(group := ([], {}))
        group[0].append(name)
        group[1].update(own, **{"adapter": adapter} if name == "global" else {})
    # The folder is of whichever model came from one, and else of the first.
    unnamed = [s for s in streams.values() if given.get(ENCODER_OF.get(s.name, "")) is None]
    local = [
        stream.backbone
        for stream in unnamed
        if stream.source == LOCAL_WEIGHTS
        or (stream.random_weights and stream.backbone in RELEASES and RELEASES[stream.backbone].repository)
    ]
    # Trained weights from a folder may be a copy of the hub's, and their hash will tell.
    random = [stream.backbone for stream in streams.values() if stream.random_weights and stream.backbone in local]
    if weights is None and random:
        raise EgocacheError(f"the features came from a local checkpoint of {random[0]}, so give --weights DIR")
    if adapter is None and any("adapter" in stream.settings for stream in streams.values()):
        raise EgocacheError("the features were made with an adapter, so give --adapter DIR")
    owner = [*local, *(stream.backbone for stream in (*unnamed, *streams.values())), None][0]
    return [
        Settings(weights=weights if streams[names[0]].backbone == owner else None, streams=names, **options)
        for names, options in groups
    ]


def _custom(stream: Stream, given: Any, weights: str | Path | None) -> Code | str:
    """The function or `hf:` model of a stream. The stream's own text is never imported, nor taken for a path."""
    flag, made = f"--{ENCODER_OF[stream.name].replace('_', '-')}", f"the {stream.name} stream was made by"
    if stream.settings["encoder"] == FUNCTION:
        if not isinstance(given, Code):
            raise EgocacheError(
                f"{made} the function {stream.backbone}. A cache or run never runs code by itself, so give "
                f"{flag} FILE:NAME for your copy of that function"
            )
        if stream.behaviour is None:
            log.warning(unrecorded_notice(stream, given.name))
        elif cause := _how_code_differs(stream, given):
            raise EgocacheError(
                f"{flag} {given.name}: is not the code that made the {stream.name} stream, because {cause}. Give "
                f"{stream.backbone} and the files that it reads as they were then, or extract a new cache and fit again"
            )
        return given
    layer = stream.settings.get("layer")
    if names_hub_model(given):
        named = HubName.parse(given)
        if (
            named.revision is None
            and stream.source.partition("@")[0] == named.place
            and PINNED.fullmatch(stream.source)
        ):
            named = named._replace(revision=stream.source.partition("@")[2])
        return str(named if named.layer is not None else named._replace(layer=layer))
    if given is None and PINNED.fullmatch(stream.source):
        return str(HubName(stream.source, None, layer))
    if given is None and weights is not None and Path(weights).is_dir():
        return str(HubName(Path(weights).resolve(), None, layer))
    raise EgocacheError(f"{made} {stream.backbone}, from {stream.source}, so give {flag} hf:FOLDER or hf:NAME for it")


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

    return disagreement(stream.behaviour, behaviour_of(code, stream.behaviour["picture"]))


def require_same(streams: Mapping[str, Stream], settings: Settings, checkpoint: "Weights", owner: object) -> None:
    """Refuse weights, or a release of egocache, that would give other values than these streams hold."""
    for name, identity in checkpoint.identities(settings.streams).items():
        if streams[name].settings.get("recipe") != (checkpoint.recipe or release_of(settings).architecture.recipe):
            raise EgocacheError(
                f"{owner}: its {name} stream was made by a release that computed it differently, so this one can't "
                "make the same features again. Extract a new cache, and fit on that"
            )
        now, then = {"adapter": None, **identity}, dict(streams[name].settings)
        now.pop("code", None)  # `settings_for` has tried the function
        if is_custom(then):
            now["width"], then["width"] = checkpoint.width, streams[name].width
        if differing := [key for key, value in now.items() if then.get(key) != value]:
            raise EgocacheError(f"{owner}: its {name} stream was made with other {', '.join(differing)}")

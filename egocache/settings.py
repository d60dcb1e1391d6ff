"""Settings that decide the features, apart from those that only decide how the work is done."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from egocache.backbones import (
    AUDIO_ENCODERS,
    BACKBONES,
    CUSTOM_ENCODERS,
    FUNCTION,
    HUB,
    RELEASES,
    VISUAL_ENCODERS,
    Release,
)
from egocache.backbones.names import HubName, names_hub_model
from egocache.backbones.qwen.sizes import MAX_FRAME_TOKENS
from egocache.errors import EgocacheError
from egocache.own_code.loading import Code, names_code
from egocache.store.format import SHARD_BLOCKS, STREAMS

REFRESH_POLICIES, DTYPES = ("ptr", "commit"), ("bfloat16", "float32")
DETECT = "detect"  # the kind of box that we find ourselves, in any video
# These are for help texts, since their tables import FFmpeg.
DATASET_NAMES, BOX_NAMES = ("easycom", "ego4d", "ami"), ("face", "head", DETECT)
BACKBONE_NAMES = tuple(BACKBONES)
MAX_QUERY_LENGTH = 2000
DEVICE_NAMES = "cpu, cuda, cuda:N or mps (untried)"  # for help texts and messages
GLOBAL_ONLY = ("refresh", "context", "layers", "query", "adapter")
# The settings that tell one model's caches apart, and what a folder's name calls them.
NAMED = {"refresh": "refresh", "context": "context", "layers": "layers", "frame_tokens": "tokens", "query": "query"}
EncoderChoice = str | Callable[..., Any] | Code | None


def _choose(flag: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise EgocacheError(f"--{flag} {value}: choose from {', '.join(choices)}")


def _within(flag: str, value: int, lowest: int, highest: int) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        raise EgocacheError(f"--{flag} {value}: give a whole number from {lowest} to {highest}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to extract. Each field is part of the id of the streams that it affects."""

    backbone: str | None = None  # "qwen3b", "qwen7b", "minicpmo" or "tiny"
    # Either encoder may also be "hf:NAME", "FILE:NAME", "module:NAME" or a function. Nothing is imported until it runs.
    audio_encoder: EncoderChoice = None  # "wav2vec2", "wav2vec2-mean" or "whisper" gives `audio`
    visual_encoder: EncoderChoice = None  # "resnet50" gives `visual` and `people`
    weights: str | Path | None = None  # a local checkpoint in the hub's layout, of the backbone or the only encoder
    adapter: str | Path | None = None  # a peft LoRA adapter for the backbone's language model
    streams: Sequence[str] = STREAMS  # if left out, all that the models give
    refresh: str = "ptr"  # or "commit"
    context: int = 8  # the longest window, in seconds
    layers: int = 4  # how many of the last hidden states to keep
    frame_tokens: int = 144  # the most tokens a frame
    query: str = ""  # text after the media
    dtype: str | None = None  # default: the cache's; else bfloat16 on a GPU that has it, and float32 elsewhere
    labels_only: bool = False  # store the labels and no features, so that no model is needed

    def __post_init__(self) -> None:
        if self.labels_only:
            self._check_no_features()
            return
        self._check_models()
        _choose("refresh", self.refresh, REFRESH_POLICIES)
        _within("context", self.context, 2, 12)
        _within("frame-tokens", self.frame_tokens, 1, MAX_FRAME_TOKENS)
        if self.dtype is not None:
            _choose("dtype", self.dtype, DTYPES)
        if self.query.encode(errors="replace").decode() != self.query:
            raise EgocacheError("--query is not UTF-8 text")
        if len(self.query) > MAX_QUERY_LENGTH:
            raise EgocacheError(f"--query is {len(self.query)} characters long; the limit is {MAX_QUERY_LENGTH}")

    def _check_no_features(self) -> None:
        for each in fields(self):
            if (
                each.name != "labels_only"
                and (value := getattr(self, each.name)) != each.default
                and value not in ((), [])
            ):
                flag = each.name.replace("_", "-")
                raise EgocacheError(f"--labels-only extracts no features, so leave out either it or --{flag}")
        object.__setattr__(self, "streams", ())

    def _check_models(self) -> None:
        if not (models := _field_by_stream(self)):
            raise EgocacheError("give a --backbone, or an --audio-encoder or --visual-encoder, or --labels-only")
        if self.streams is STREAMS and len(models) < len(STREAMS):
            object.__setattr__(self, "streams", tuple(stream for stream in STREAMS if stream in models))
        for stream in self.streams or [""]:
            _choose("streams", stream, STREAMS)
            if stream not in models:
                other = {"global": "backbone", "audio": "audio-encoder"}.get(stream, "visual-encoder")
                raise EgocacheError(f"--streams: {model_of(self)} gives no {stream} stream; name a --{other} for it")
        for field in ENCODER_FIELDS:
            if getattr(self, field) is not None and field not in map(models.get, self.streams):
                idle = name_of(getattr(self, field))
                raise EgocacheError(f"--streams {','.join(self.streams)}: leaves {idle} nothing to do")
        if self.adapter is not None and "global" not in self.streams:
            raise EgocacheError("--adapter changes only the global stream, so ask for that")
        fixed = [_release(field, getattr(self, field)).architecture.fixed for field in _named_fields(self)]
        sized = self.visual_encoder is not None and "frame_tokens" not in fixed[-1]
        for field in fixed[0 if self.backbone else -1]:
            if not (field == "frame_tokens" and sized) and getattr(self, field) != getattr(Settings, field):
                idle = name_of(self.backbone or self.visual_encoder)
                raise EgocacheError(f"--{field.replace('_', '-')} has nothing to act on in {idle}")
        if self.backbone is None:
            if self.weights is not None and self.audio_encoder and self.visual_encoder:
                raise EgocacheError("--weights is one model's folder, so extract one encoder at a time")
            if self.weights is not None and names_code(self.audio_encoder or self.visual_encoder):
                raise EgocacheError(f"--weights has nothing to act on in {model_of(self)}, which is a function")
            if changed := [field for field in GLOBAL_ONLY if getattr(self, field) != getattr(Settings, field)]:
                raise EgocacheError(f"--{changed[0]} acts on the global stream, which needs a --backbone")
            if self.dtype == "bfloat16":
                raise EgocacheError("--dtype bfloat16 is for a --backbone; the local encoders always run in float32")


MODEL_FIELDS = {"backbone": BACKBONES, "audio_encoder": AUDIO_ENCODERS, "visual_encoder": VISUAL_ENCODERS}
ENCODER_FIELDS = ("audio_encoder", "visual_encoder")


def _named_fields(settings: Settings) -> list[str]:
    return [field for field in MODEL_FIELDS if getattr(settings, field) is not None]


def _release(field: str, choice: Any) -> Release:
    """The table's row for what one field of `Settings` names."""
    if field in ENCODER_FIELDS and names_hub_model(choice):
        place, revision, _ = HubName.parse(choice)
        return replace(CUSTOM_ENCODERS[field, HUB], repository=str(place), revision=revision)
    if field in ENCODER_FIELDS and names_code(choice):
        return CUSTOM_ENCODERS[field, FUNCTION]
    others = ["hf:NAME", "FILE.py:FUNCTION"] * (field in ENCODER_FIELDS)
    _choose(field.replace("_", "-"), choice, [*MODEL_FIELDS[field], *others])
    return RELEASES[choice]


def _field_by_stream(settings: Settings) -> dict[str, str]:
    """The field that names the model of each stream. Where an encoder is named, it takes the backbone's place."""
    releases = {field: _release(field, getattr(settings, field)) for field in _named_fields(settings)}
    return {stream: field for field, release in releases.items() for stream in release.architecture.streams}


def name_of(choice: Any) -> str:
    """What messages and caches call a model."""
    if names_hub_model(choice):
        return HubName.parse(choice).label
    return choice.name if isinstance(choice, Code) else getattr(choice, "__name__", str(choice))


def model_of(settings: Settings) -> str:
    return name_of(getattr(settings, _named_fields(settings)[0]))


def cache_suffix(settings: Settings, fields: Collection[str] = tuple(NAMED)) -> str:
    """The end of a cache's name, such as "-context-4", from those of these fields that are not at their defaults."""
    changed = {name: getattr(settings, name) for name in NAMED if getattr(settings, name) != getattr(Settings, name)}
    if "query" in changed:
        changed["query"] = hashlib.sha256(settings.query.encode()).hexdigest()[:8]
    return "".join(f"-{NAMED[name]}-{value}" for name, value in changed.items() if name in fields)


def release_of(settings: Settings) -> Release:
    return _release(field := _named_fields(settings)[0], getattr(settings, field))


def frame_size_of(settings: Settings, picture: tuple[int, int] | None) -> tuple[int, int] | None:
    """The size that the model's frames are resized to. It is None without a picture, and for a model of sound alone."""
    resize = release_of(settings).architecture.frame_size
    return resize(picture, settings.frame_tokens) if picture and resize else None


def earshot_of(settings: Settings) -> int:
    return release_of(settings).architecture.earshot


def by_model(settings: Settings) -> list[Settings]:
    """Settings that each name one model, with its share of the streams."""
    makers, parts = _field_by_stream(settings), []
    for field in MODEL_FIELDS:
        if not (streams := [stream for stream in settings.streams if makers[stream] == field]):
            continue
        choice = getattr(settings, field)
        fixed = {each: getattr(Settings, each) for each in _release(field, choice).architecture.fixed}
        if field == "backbone":
            parts.append(replace(settings, audio_encoder=None, visual_encoder=None, streams=streams, **fixed))
        else:
            own = {field: choice, "frame_tokens": settings.frame_tokens, **fixed}
            own["weights"] = None if settings.backbone else settings.weights
            parts.append(Settings(**own, streams=streams, dtype="float32"))
    return parts


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How to do the work. None of this changes a feature by more than rounding."""

    devices: Sequence[str] = ()  # a worker on each, such as "cuda:1" or "cpu"; default: one, on a GPU if there is one
    shard: tuple[int, int] = (0, 1)  # take share i of n, counted from 0
    batch: int | None = None  # blocks a pass, at most; default: by the device and the settings
    gpu_memory: float | None = None  # a cap for each worker, in GB
    plain: bool = False  # use neither the fused kernels nor the GPU's video engines
    audit: bool = True  # before extracting, hold the model to stock transformers on these weights
    progress: bool = True

    def __post_init__(self) -> None:
        index, count = self.shard
        if not 0 <= index < count:
            raise EgocacheError(f"--shard {index}/{count}: shares count from 0, so give i/n with 0 <= i < n")
        if self.batch is not None:
            _within("batch", self.batch, 1, SHARD_BLOCKS)
        if self.gpu_memory is not None and not self.gpu_memory > 0:
            raise EgocacheError(f"--gpu-memory {self.gpu_memory}: give a positive number of GB")

"""Settings that decide the features, apart from those that only decide how the work is done."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

from egocache import plan
from egocache.backbones import BACKBONES
from egocache.backbones.choice import ENCODER_OF, chosen_models, flag_of, model_of, name_of, release_named, release_of
from egocache.backbones.qwen.sizes import MAX_FRAME_TOKENS
from egocache.backbones.rows import Architecture, Picture
from egocache.channels import count_sides
from egocache.errors import EgocacheError
from egocache.files.hashes import hash_bytes
from egocache.own_code.loading import Code
from egocache.store.format import KNOWN_STREAMS, MAX_AUDIO_WINDOW, SHARD_BLOCKS, SIGNALS, STREAMS, Stream

REFRESH_POLICIES = ("ptr", "commit")
DTYPES = ("bfloat16", "float16", "float32")
DETECT = "detect"  # the kind of box that we find ourselves, in any video
# These two are for help texts, since their tables import FFmpeg.
DATASET_NAMES = ("easycom", "ego4d", "ami")
BOX_NAMES = ("face", "head", DETECT)
BACKBONE_NAMES = tuple(BACKBONES)
DEVICE_NAMES = "cpu, cuda, cuda:N or mps (untried)"  # for help texts and messages
MAX_QUERY_LENGTH = 2000
ENCODER_FIELDS = ("audio_encoder", "visual_encoder")
GLOBAL_ONLY = ("refresh", "context", "layers", "query", "adapter")
# The settings that tell one model's caches apart, and what a folder's name calls them.
NAMED = {
    "refresh": "refresh",
    "context": "context",
    "layers": "layers",
    "frame_tokens": "tokens",
    "query": "query",
    "audio_window": "window",
}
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
    audio_encoder: EncoderChoice = None  # "mimi", "voices", "wav2vec2", "wav2vec2-mean" or "whisper", for `audio`
    visual_encoder: EncoderChoice = None  # "resnet50" gives `visual` and `people`
    weights: str | Path | None = None  # a local checkpoint in the hub's layout, of the backbone or the only encoder
    adapter: str | Path | None = None  # a peft LoRA adapter for the backbone's language model
    streams: Sequence[str] = STREAMS  # if left out, all that the models give; "signals" needs no model
    refresh: str = "ptr"  # or "commit"
    context: int = 8  # the longest window, in seconds
    layers: int = 4  # how many of the last hidden states to keep
    frame_tokens: int = 144  # the most tokens a frame
    query: str = ""  # text after the media
    audio_window: float = 1  # the seconds before a cutoff that a function, an `hf:` model or Whisper hears
    channels: int = 1  # how many channels of sound there are. `extract` sets it from the inputs.
    dtype: str | None = None  # default: the cache's; else bfloat16, or float16 on a card without it, or float32
    labels_only: bool = False  # store the labels and no features, so that no model is needed

    def __post_init__(self) -> None:
        if self.labels_only:
            self._check_no_features()
            return
        self._check_streams()
        self._check_idle_settings()
        self._check_audio_window()
        if self.backbone is None:
            self._check_without_backbone()
        _choose("refresh", self.refresh, REFRESH_POLICIES)
        _within("context", self.context, 2, 12)
        _within("frame-tokens", self.frame_tokens, 1, MAX_FRAME_TOKENS)
        if self.dtype is not None:
            _choose("dtype", self.dtype, DTYPES)
        if self.query.encode(errors="replace").decode() != self.query:
            raise EgocacheError("--query is not UTF-8 text")
        if len(self.query) > MAX_QUERY_LENGTH:
            raise EgocacheError(f"--query is {len(self.query)} characters long; the limit is {MAX_QUERY_LENGTH}")

    @property
    def has_custom_encoder(self) -> bool:
        """Whether a function or an `hf:` model is among its models."""
        return any(architecture.is_measured for architecture in _architectures(self).values())

    def _check_no_features(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name != "labels_only" and value != field.default and value not in ((), []):
                flag = flag_of(field.name)
                raise EgocacheError(f"--labels-only extracts no features, so leave out either it or {flag}")
        object.__setattr__(self, "streams", ())

    def _check_streams(self) -> None:
        """Each stream needs a model, and each encoder a stream. If no streams were named, this fills them in."""
        makers = _field_by_stream(self)
        if not makers and SIGNALS not in self.streams:
            raise EgocacheError(
                "give a --backbone, or an --audio-encoder or --visual-encoder, or --labels-only, or --streams signals"
            )
        if self.streams is STREAMS and len(makers) < len(STREAMS):
            object.__setattr__(self, "streams", tuple(stream for stream in STREAMS if stream in makers))
        for stream in self.streams or [""]:
            _choose("streams", stream, KNOWN_STREAMS)
            if stream not in makers and stream != SIGNALS:
                flag = flag_of(ENCODER_OF.get(stream, "backbone"))
                maker = model_of(self) if makers else "a table of signals"
                raise EgocacheError(f"--streams: {maker} gives no {stream} stream; name a {flag} for it")
        working = {makers.get(stream) for stream in self.streams}
        for field, choice in chosen_models(self).items():
            if field in ENCODER_FIELDS and field not in working:
                raise EgocacheError(f"--streams {','.join(self.streams)}: leaves {name_of(choice)} nothing to do")

    def _check_idle_settings(self) -> None:
        """Refuse a setting that was changed although no model has a use for it."""
        if self.adapter is not None and "global" not in self.streams:
            raise EgocacheError("--adapter changes only the global stream, so ask for that")
        architectures = _architectures(self)
        main = architectures.get("backbone") or architectures.get("visual_encoder")
        idle = list(main.fixed) if main else []
        visual = architectures.get("visual_encoder")
        if "frame_tokens" in idle and visual and "frame_tokens" not in visual.fixed:
            idle.remove("frame_tokens")
        for field in idle:
            if _is_changed(self, field):
                model = name_of(self.backbone or self.visual_encoder)
                raise EgocacheError(f"{flag_of(field)} has nothing to act on in {model}")

    def _check_audio_window(self) -> None:
        object.__setattr__(self, "audio_window", _as_window(self.audio_window))
        if not _is_changed(self, "audio_window"):
            return
        encoder = _architectures(self).get("audio_encoder")
        if encoder is None:
            raise EgocacheError("--audio-window needs an --audio-encoder; for a backbone, give --context")
        name = name_of(self.audio_encoder)
        if encoder.has_state:
            raise EgocacheError(f"--audio-window has nothing to act on in {name}, which remembers what it has heard")
        if not encoder.takes_window:
            raise EgocacheError(
                f"--audio-window is for a function, an hf: model or whisper, and {name} always hears one second"
            )

    def _check_without_backbone(self) -> None:
        if self.weights is not None:
            if not chosen_models(self):
                raise EgocacheError("--weights has nothing to act on, since signals need no model")
            if self.audio_encoder and self.visual_encoder:
                raise EgocacheError("--weights is one model's folder, so extract one encoder at a time")
            if not release_of(self).architecture.has_weights:
                kind = "is a function" if self.has_custom_encoder else "comes with its package"
                raise EgocacheError(f"--weights has nothing to act on in {model_of(self)}, which {kind}")
        for field in GLOBAL_ONLY:
            if _is_changed(self, field):
                raise EgocacheError(f"--{field} acts on the global stream, which needs a --backbone")
        if self.dtype in ("bfloat16", "float16"):
            raise EgocacheError(f"--dtype {self.dtype} is for a --backbone; the local encoders always run in float32")


def _as_window(seconds: float) -> float:
    """Whole seconds become an int, so that 8 and 8.0 give one stream id."""
    is_in_range = isinstance(seconds, Real) and 1 <= seconds <= MAX_AUDIO_WINDOW
    if not (is_in_range and math.isclose(seconds * plan.STEPS_PER_SECOND, plan.count_steps(seconds))):
        raise EgocacheError(f"--audio-window {seconds}: give a multiple of 0.2 s, from 1 to {MAX_AUDIO_WINDOW}")
    exact = plan.count_steps(seconds) / plan.STEPS_PER_SECOND
    return int(exact) if exact.is_integer() else exact


def _is_changed(settings: Settings, field: str) -> bool:
    return getattr(settings, field) != getattr(Settings, field)


def _architectures(settings: Settings) -> dict[str, Architecture]:
    """The row of each model, by the field that names it."""
    choices = chosen_models(settings)
    return {field: release_named(field, choice).architecture for field, choice in choices.items()}


def _field_by_stream(settings: Settings) -> dict[str, str]:
    """The field that names the model of each stream. Where an encoder is named, it takes the backbone's place."""
    makers = {}
    for field, architecture in _architectures(settings).items():
        for stream in architecture.streams:
            makers[stream] = field
    return makers


def cache_suffix(settings: Settings, fields: Collection[str] = tuple(NAMED)) -> str:
    """The end of a cache's name, such as "-context-4", from those of these fields that are not at their defaults."""
    suffix = ""
    for field, word in NAMED.items():
        if field in fields and _is_changed(settings, field):
            value = getattr(settings, field)
            if field == "query":
                value = hash_bytes(value.encode())[:8]
            suffix += f"-{word}-{value}"
    return suffix


def frame_size_of(settings: Settings, picture: Picture | None) -> Picture | None:
    """The size that the model's frames are resized to. It is None without a picture, and for a model of sound alone."""
    resize = release_of(settings).architecture.frame_size
    return resize(picture, settings.frame_tokens) if picture and resize else None


def earshot_of(settings: Settings) -> int:
    """How many blocks of sound the model needs before the first block that it is given."""
    for_window = plan.count_blocks(plan.count_steps(settings.audio_window)) if settings.audio_window > 1 else 0
    return max(release_of(settings).architecture.earshot, for_window)


def hears_channels_apart(settings: Settings) -> bool:
    """Whether one model hears each channel alone, so that its stream is as many times as wide."""
    return settings.audio_encoder is not None and not release_of(settings).architecture.takes_channels


def hears_sides(settings: Settings) -> bool:
    """Whether the audio encoder takes the first channel for the wearer's, and any number of others alike."""
    encoder = _architectures(settings).get("audio_encoder")
    return encoder is not None and encoder.has_sides


def stream_width(settings: Settings, model_width: int) -> int:
    """The width of one model's streams."""
    if hears_sides(settings):
        return settings.channels
    return model_width * settings.channels if hears_channels_apart(settings) else model_width


def by_model(settings: Settings) -> list[Settings]:
    """Settings that each name one model, with its share of the streams."""
    makers = _field_by_stream(settings)
    parts = []
    for field, architecture in _architectures(settings).items():
        streams = [stream for stream in settings.streams if makers.get(stream) == field]
        if not streams:
            continue
        defaults = {name: getattr(Settings, name) for name in architecture.fixed}
        if field == "backbone":
            part = replace(
                settings, audio_encoder=None, visual_encoder=None, audio_window=1, streams=streams, **defaults
            )
        else:
            options = {field: getattr(settings, field), "frame_tokens": settings.frame_tokens, **defaults}
            if field == "audio_encoder":
                channels = count_sides(settings.channels) if architecture.has_sides else settings.channels
                options |= {"audio_window": settings.audio_window, "channels": channels}
            weights = None if settings.backbone else settings.weights
            part = Settings(**options, weights=weights, streams=streams, dtype="float32")
        parts.append(part)
    return parts


def with_code_loaded(settings: Settings) -> Settings:
    """The settings with each function imported."""
    loaded = {
        field: architecture.load(getattr(settings, field)) for field, architecture in _architectures(settings).items()
    }
    return replace(settings, **loaded)


def with_models_pinned(settings: Settings, stored: Mapping[str, Stream]) -> Settings:
    """The settings with each `hf:` model pinned to a commit. `stored` are the streams that the cache already has."""
    pinned = {}
    for part in by_model(settings):
        begun = [stream for name, stream in stored.items() if name in part.streams]
        for field, architecture in _architectures(part).items():
            pinned[field] = architecture.pin(getattr(part, field), part.weights, begun)
    return replace(settings, **pinned)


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

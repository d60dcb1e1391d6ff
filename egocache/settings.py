"""Settings that decide the features, apart from those that only decide how the work is done."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from egocache.backbones import AUDIO_ENCODERS, BACKBONES, RELEASES, VISUAL_ENCODERS, Release
from egocache.backbones.qwen.sizes import MAX_FRAME_TOKENS
from egocache.errors import EgocacheError
from egocache.store.format import SHARD_BLOCKS, STREAMS

REFRESH_POLICIES, DTYPES = ("ptr", "commit"), ("bfloat16", "float32")
DATASET_NAMES, BOX_NAMES = ("easycom", "ego4d"), ("face", "head")  # for help texts: their tables would import FFmpeg
BACKBONE_NAMES = tuple(BACKBONES)
MAX_QUERY_LENGTH = 2000
DEVICE_NAMES = "cpu, cuda, cuda:N or mps (untried)"  # for help texts and messages
GLOBAL_ONLY = ("refresh", "context", "layers", "query", "adapter")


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
    audio_encoder: str | None = None  # "wav2vec2", "wav2vec2-mean" or "whisper" gives `audio`
    visual_encoder: str | None = None  # "resnet50" gives `visual` and `people`
    weights: str | Path | None = None  # a local checkpoint in the hub's layout, of the backbone or the only encoder
    adapter: str | Path | None = None  # a peft LoRA adapter for the backbone's language model
    streams: Sequence[str] = STREAMS  # if left out, all that the models give
    refresh: str = "ptr"  # or "commit"
    context: int = 8  # the longest window, in seconds
    layers: int = 4  # how many of the last hidden states to keep
    frame_tokens: int = 144  # the most tokens a frame
    query: str = ""  # text after the media
    dtype: str | None = None  # default: the cache's; else bfloat16 on a GPU that has it, and float32 elsewhere

    def __post_init__(self) -> None:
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

    def _check_models(self) -> None:
        for field, table in MODEL_FIELDS.items():
            if getattr(self, field) is not None:
                _choose(field.replace("_", "-"), getattr(self, field), list(table))
        if not (models := _model_by_stream(self)):
            raise EgocacheError("give a --backbone, or an --audio-encoder or --visual-encoder")
        if self.streams is STREAMS and len(models) < len(STREAMS):
            object.__setattr__(self, "streams", tuple(stream for stream in STREAMS if stream in models))
        for stream in self.streams or [""]:
            _choose("streams", stream, STREAMS)
            if stream not in models:
                other = {"global": "backbone", "audio": "audio-encoder"}.get(stream, "visual-encoder")
                raise EgocacheError(f"--streams: {model_of(self)} gives no {stream} stream; name a --{other} for it")
        if idle := {self.audio_encoder, self.visual_encoder} - {None, *(models[stream] for stream in self.streams)}:
            raise EgocacheError(f"--streams {','.join(self.streams)}: leaves {idle.pop()} nothing to do")
        if self.adapter is not None and "global" not in self.streams:
            raise EgocacheError("--adapter changes only the global stream, so ask for that")
        for field in release_of(self).architecture.fixed:
            used = field == "frame_tokens" and self.visual_encoder
            if not used and getattr(self, field) != getattr(Settings, field):
                raise EgocacheError(f"--{field.replace('_', '-')} has nothing to act on in {model_of(self)}")
        if self.backbone is None:
            if self.weights is not None and self.audio_encoder and self.visual_encoder:
                raise EgocacheError("--weights is one model's folder, so extract one encoder at a time")
            if changed := [field for field in GLOBAL_ONLY if getattr(self, field) != getattr(Settings, field)]:
                raise EgocacheError(f"--{changed[0]} acts on the global stream, which needs a --backbone")
            if self.dtype == "bfloat16":
                raise EgocacheError("--dtype bfloat16 is for a --backbone; the local encoders always run in float32")


MODEL_FIELDS = {"backbone": BACKBONES, "audio_encoder": AUDIO_ENCODERS, "visual_encoder": VISUAL_ENCODERS}


def _model_by_stream(settings: Settings) -> dict[str, str]:
    """The model that makes each stream. Where an encoder is named, it takes the backbone's place."""
    names = filter(None, (getattr(settings, field) for field in MODEL_FIELDS))
    return {stream: name for name in names for stream in RELEASES[name].architecture.streams}


def model_of(settings: Settings) -> str:
    return str(settings.backbone or settings.audio_encoder or settings.visual_encoder)


def release_of(settings: Settings) -> Release:
    return RELEASES[model_of(settings)]


def frame_size_of(settings: Settings, picture: tuple[int, int] | None) -> tuple[int, int] | None:
    """The size that the model's frames are resized to. It is None without a picture, and for a model of sound alone."""
    resize = release_of(settings).architecture.frame_size
    return resize(picture, settings.frame_tokens) if picture and resize else None


def earshot_of(settings: Settings) -> int:
    return release_of(settings).architecture.earshot


def by_model(settings: Settings) -> list[Settings]:
    """Settings that each name one model, with its share of the streams. Each is a pass over the recordings."""
    models, parts = _model_by_stream(settings), []
    for field in MODEL_FIELDS:
        name = getattr(settings, field)
        if not (streams := [stream for stream in settings.streams if models[stream] == name]):
            continue
        if field == "backbone":
            fixed = {each: getattr(Settings, each) for each in release_of(settings).architecture.fixed}
            parts.append(replace(settings, audio_encoder=None, visual_encoder=None, streams=streams, **fixed))
        else:
            own = {field: name, "weights": None if settings.backbone else settings.weights}
            parts.append(Settings(**own, streams=streams, frame_tokens=settings.frame_tokens, dtype="float32"))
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

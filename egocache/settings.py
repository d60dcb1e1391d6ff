"""Settings that decide the features, apart from those that only decide how the work is done."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from egocache.backbones import BACKBONES
from egocache.backbones.qwen.sizes import MAX_FRAME_TOKENS
from egocache.errors import EgocacheError
from egocache.store.format import SHARD_BLOCKS, STREAMS

MAX_QUERY_LENGTH = 2000


def _choose(flag: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise EgocacheError(f"--{flag} {value}: choose from {', '.join(choices)}")


def _within(flag: str, value: int, lowest: int, highest: int) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        raise EgocacheError(f"--{flag} {value}: give a whole number from {lowest} to {highest}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to extract. Each field is part of the id of the streams that it affects."""

    backbone: str  # "qwen3b", "qwen7b" or "tiny"
    weights: str | Path | None = None  # a local checkpoint in the hub's layout
    streams: Sequence[str] = STREAMS
    refresh: str = "ptr"  # or "commit"
    context: int = 8  # the longest window, in seconds
    layers: int = 4  # how many of the last hidden states to keep
    frame_tokens: int = 144  # the most tokens a frame
    query: str = ""  # text after the media
    dtype: str | None = None  # default: bfloat16 on a GPU that has it, else float32

    def __post_init__(self) -> None:
        _choose("backbone", self.backbone, list(BACKBONES))
        for stream in self.streams or [""]:
            _choose("streams", stream, STREAMS)
        _choose("refresh", self.refresh, ("ptr", "commit"))
        _within("context", self.context, 2, 12)
        _within("frame-tokens", self.frame_tokens, 1, MAX_FRAME_TOKENS)
        if self.dtype is not None:
            _choose("dtype", self.dtype, ("bfloat16", "float32"))
        if self.query.encode(errors="replace").decode() != self.query:
            raise EgocacheError("--query is not UTF-8 text")
        if len(self.query) > MAX_QUERY_LENGTH:
            raise EgocacheError(f"--query is {len(self.query)} characters long; the limit is {MAX_QUERY_LENGTH}")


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

"""The models that can be run. Importing this table doesn't import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from egocache import plan
from egocache.backbones.minicpm import sizes as minicpm_sizes
from egocache.backbones.qwen import sizes as qwen_sizes
from egocache.backbones.weights.layout import Layout
from egocache.store.format import STREAMS

RESNET_STRIDE = 32


@dataclass(frozen=True)
class Architecture:
    name: str  # part of its streams' ids
    module: str  # under `backbones`; it has `open_weights`
    streams: tuple[str, ...]
    # From a picture's height and width, and `frame_tokens`, to the size that frames are decoded at.
    frame_size: Callable[[tuple[int, int], int], tuple[int, int]] = qwen_sizes.frame_size
    unit: int = plan.BLOCK_STEPS  # the steps of media that it takes in together
    fixed: tuple[str, ...] = ()  # the settings that it has no use for
    earshot: int = 0  # how many blocks of earlier sound affect the way that it hears a sound
    recipe: int = 1  # raise it whenever the values of its streams change meaning


class EncoderSizes(NamedTuple):
    width: int
    depth: int = 0  # it gives no hidden states


@dataclass(frozen=True)
class Release:
    architecture: Architecture
    sizes: Layout | EncoderSizes
    repository: str | None = None  # on huggingface.co; None for seeded random weights
    revision: str | None = None
    licence: str | None = None


def _resnet_size(picture: tuple[int, int], frame_tokens: int) -> tuple[int, int]:
    """The size that gives Qwen's grid."""
    rows, columns = qwen_sizes.frame_grid(picture, frame_tokens)
    return rows * RESNET_STRIDE, columns * RESNET_STRIDE


QWEN = Architecture("qwen2.5-omni", "checkpoint", STREAMS)
MINICPM = Architecture(
    "minicpm-o-4.5",
    "checkpoint",
    ("global", "audio"),
    minicpm_sizes.frame_size,
    plan.STEPS_PER_SECOND,
    ("refresh", "query", "frame_tokens"),
    earshot=minicpm_sizes.BUFFER_SECONDS // plan.BLOCK_SECONDS + 1,  # a sound may begin in the block before
    recipe=2,
)
BACKBONES = {
    "qwen3b": Release(
        QWEN,
        qwen_sizes.QWEN_3B,
        "Qwen/Qwen2.5-Omni-3B",
        "f75b40e3da2003cdd6e1829b1f420ca70797c34e",
        "Qwen Research (non-commercial)",
    ),
    "qwen7b": Release(
        QWEN, qwen_sizes.QWEN_7B, "Qwen/Qwen2.5-Omni-7B", "ae9e1690543ffd5c0221dc27f79834d0294cba00", "Apache-2.0"
    ),
    "minicpmo": Release(
        MINICPM,
        minicpm_sizes.MINICPM_O,
        "openbmb/MiniCPM-o-4_5",
        "503e754207c94da6bb26850b4469f367c9ea3582",
        "Apache-2.0",
    ),
    "tiny": Release(QWEN, qwen_sizes.TINY),
}
_WAV2VEC2 = "facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156", "Apache-2.0"
_WHISPER = "openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb", "Apache-2.0"
_RESNET = "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19", "Apache-2.0"
AUDIO_ENCODERS = {
    name: Release(Architecture(name, "encoders", ("audio",)), EncoderSizes(width), *origin)
    for name, width, origin in (
        ("wav2vec2", 5120, _WAV2VEC2),
        ("wav2vec2-mean", 512, _WAV2VEC2),
        ("whisper", 512, _WHISPER),
    )
}
VISUAL_ENCODERS = {
    "resnet50": Release(
        Architecture("resnet50", "encoders", ("visual", "people"), _resnet_size), EncoderSizes(2048), *_RESNET
    )
}
RELEASES = BACKBONES | AUDIO_ENCODERS | VISUAL_ENCODERS

"""The table of models that can be run. A row carries all that the rest of egocache needs to know about its model.

Rows name their code as "module:name", so that importing the table doesn't import torch.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from egocache import plan
from egocache.backbones import encoder_sizes
from egocache.backbones.encoder_sizes import EncoderSizes
from egocache.backbones.minicpm import sizes as minicpm_sizes
from egocache.backbones.qwen import sizes as qwen_sizes
from egocache.backbones.weights.layout import Layout
from egocache.store.format import STREAMS

RESNET_STRIDE = 32


@dataclass(frozen=True)
class Architecture:
    """What all sizes of one model have in common."""

    name: str  # part of its streams' ids
    opener: str  # what turns `Settings` into its `Weights`, which give the model and the stock reference
    streams: tuple[str, ...]
    _: KW_ONLY
    # From a picture's height and width, and `frame_tokens`, to the size that frames are decoded at.
    frame_size: Callable[[tuple[int, int], int], tuple[int, int]] | None = None
    token_pixels: int | None = None  # the side of one visual token in such a frame, where tokens form a grid
    unit: int = plan.BLOCK_STEPS  # the steps of media that it takes in together
    fixed: tuple[str, ...] = ()  # the settings that it has no use for
    earshot: int = 0  # how many blocks of earlier sound affect the way that it hears a sound
    recipe: int = 1  # raise it whenever the values of its streams change meaning
    prompt_check: str | None = None  # a function that holds its packed prompts to those of the stock processor
    stock_class: str | None = None  # the whole model in stock transformers, which the benchmark times


@dataclass(frozen=True)
class Release:
    """One row of the table: an architecture at one size, and where its weights are published."""

    architecture: Architecture
    sizes: Layout | EncoderSizes
    repository: str | None = None  # on huggingface.co; None for seeded random weights
    revision: str | None = None
    licence: str | None = None


def _resnet_size(picture: tuple[int, int], frame_tokens: int) -> tuple[int, int]:
    """ResNet takes any size. We choose the one that gives Qwen's grid, so that the two can be compared."""
    rows, columns = qwen_sizes.frame_grid(picture, frame_tokens)
    return rows * RESNET_STRIDE, columns * RESNET_STRIDE


def _full_size(picture: tuple[int, int], _frame_tokens: int) -> tuple[int, int]:
    return picture


_CHECKPOINT = "egocache.backbones.checkpoint:open_checkpoint"
QWEN = Architecture(
    "qwen2.5-omni",
    _CHECKPOINT,
    STREAMS,
    frame_size=qwen_sizes.frame_size,
    token_pixels=qwen_sizes.TOKEN_PIXELS,
    prompt_check="egocache.auditing.qwen_prompts:check_prompts",
    stock_class="egocache.backbones.qwen.stock:StockThinker",
)
MINICPM = Architecture(
    "minicpm-o-4.5",
    _CHECKPOINT,
    ("global", "audio"),
    frame_size=minicpm_sizes.frame_size,
    unit=plan.STEPS_PER_SECOND,
    fixed=("refresh", "query", "frame_tokens"),
    earshot=minicpm_sizes.BUFFER_SECONDS // plan.BLOCK_SECONDS + 1,  # a sound may begin in the block before
    recipe=2,
)
_ENCODERS = "egocache.backbones.encoders"
RESNET = Architecture(
    "resnet50", f"{_ENCODERS}:Resnet", ("visual", "people"), frame_size=_resnet_size, token_pixels=RESNET_STRIDE
)
_QWEN_3B = "Qwen/Qwen2.5-Omni-3B", "f75b40e3da2003cdd6e1829b1f420ca70797c34e", "Qwen Research (non-commercial)"
_QWEN_7B = "Qwen/Qwen2.5-Omni-7B", "ae9e1690543ffd5c0221dc27f79834d0294cba00", "Apache-2.0"
_MINICPM_O = "openbmb/MiniCPM-o-4_5", "503e754207c94da6bb26850b4469f367c9ea3582", "Apache-2.0"
BACKBONES = {
    "qwen3b": Release(QWEN, qwen_sizes.QWEN_3B, *_QWEN_3B),
    "qwen7b": Release(QWEN, qwen_sizes.QWEN_7B, *_QWEN_7B),
    "minicpmo": Release(MINICPM, minicpm_sizes.MINICPM_O, *_MINICPM_O),
    "tiny": Release(QWEN, qwen_sizes.TINY),
}
_WAV2VEC2 = "facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156", "Apache-2.0"
_WHISPER = "openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb", "Apache-2.0"
_RESNET = "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19", "Apache-2.0"
AUDIO_ENCODERS = {
    name: Release(Architecture(name, f"{_ENCODERS}:{opener}", ("audio",)), sizes, *origin)
    for name, opener, sizes, origin in (
        ("wav2vec2", "Wav2vec2", encoder_sizes.WAV2VEC2, _WAV2VEC2),
        ("wav2vec2-mean", "Wav2vec2Mean", encoder_sizes.WAV2VEC2_MEAN, _WAV2VEC2),
        ("whisper", "Whisper", encoder_sizes.WHISPER, _WHISPER),
    )
}
VISUAL_ENCODERS = {"resnet50": Release(RESNET, encoder_sizes.RESNET, *_RESNET)}
RELEASES = BACKBONES | AUDIO_ENCODERS | VISUAL_ENCODERS

# The rows for encoders that the user brings, by the field of `Settings` that names one.
FUNCTION, HUB = "function", "hf"
# With an earshot, even the windows before the point of resuming hold their true sound.
_HEARING: dict[str, Any] = {"streams": ("audio",), "earshot": 1}
_SEEING: dict[str, Any] = {"streams": ("visual", "people"), "frame_size": _full_size, "fixed": ("frame_tokens",)}
CUSTOM_ENCODERS = {
    (field, name): Release(Architecture(name, f"egocache.backbones.{opener}", **own), EncoderSizes())
    for field, name, opener, own in (
        ("audio_encoder", FUNCTION, "function:Function", _HEARING),
        ("audio_encoder", HUB, "hf_audio:HubAudio", _HEARING),
        ("visual_encoder", FUNCTION, "function:Function", _SEEING),
        ("visual_encoder", HUB, "hf:HubVisual", _SEEING),
    )
}

"""The table of models that can be run. A row carries all that the rest of egocache needs to know about its model.

`rows.py` says what a row holds, and `custom_rows.py` has those of functions and `hf:` models.
"""

from egocache import plan
from egocache.backbones.minicpm import sizes as minicpm_sizes
from egocache.backbones.qwen import sizes as qwen_sizes
from egocache.backbones.rows import Architecture, EncoderSizes, Packaged, Picture, Release
from egocache.store.format import STREAMS

RESNET_STRIDE = 32
_CHECKPOINT = "egocache.backbones.checkpoint:open_checkpoint"
_ENCODERS = "egocache.backbones.encoders"


def _resnet_size(picture: Picture, frame_tokens: int) -> Picture:
    """ResNet takes any size. We choose the one that gives Qwen's grid, so that the two can be compared."""
    rows, columns = qwen_sizes.frame_grid(picture, frame_tokens)
    return rows * RESNET_STRIDE, columns * RESNET_STRIDE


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
MIMI = Architecture("mimi", "egocache.backbones.mimi.weights:Mimi", ("audio",), has_state=True)
VOICES = Packaged(
    "voices", "egocache.backbones.voices:Voices", ("audio",), has_state=True, takes_channels=True, has_sides=True
)
WAV2VEC2 = Architecture("wav2vec2", f"{_ENCODERS}:Wav2vec2", ("audio",))
WAV2VEC2_MEAN = Architecture("wav2vec2-mean", f"{_ENCODERS}:Wav2vec2Mean", ("audio",))
WHISPER = Architecture("whisper", f"{_ENCODERS}:Whisper", ("audio",), takes_window=True)
RESNET = Architecture(
    "resnet50",
    f"{_ENCODERS}:Resnet",
    ("visual", "people"),
    frame_size=_resnet_size,
    token_pixels=RESNET_STRIDE,
)

# Each model's repository, commit and licence.
_QWEN_3B = "Qwen/Qwen2.5-Omni-3B", "f75b40e3da2003cdd6e1829b1f420ca70797c34e", "Qwen Research (non-commercial)"
_QWEN_7B = "Qwen/Qwen2.5-Omni-7B", "ae9e1690543ffd5c0221dc27f79834d0294cba00", "Apache-2.0"
_MINICPM_O = "openbmb/MiniCPM-o-4_5", "503e754207c94da6bb26850b4469f367c9ea3582", "Apache-2.0"
_MIMI = "kyutai/mimi", "89091b3e466eb6a9d11e537bf26b144f194978f7", "CC-BY-4.0"
_WAV2VEC2 = "facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156", "Apache-2.0"
_WHISPER = "openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb", "Apache-2.0"
_RESNET = "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19", "Apache-2.0"

BACKBONES = {
    "qwen3b": Release(QWEN, qwen_sizes.QWEN_3B, *_QWEN_3B),
    "qwen7b": Release(QWEN, qwen_sizes.QWEN_7B, *_QWEN_7B),
    "minicpmo": Release(MINICPM, minicpm_sizes.MINICPM_O, *_MINICPM_O),
    "tiny": Release(QWEN, qwen_sizes.TINY),
}
AUDIO_ENCODERS = {
    "mimi": Release(MIMI, EncoderSizes(2560), *_MIMI),
    "wav2vec2": Release(WAV2VEC2, EncoderSizes(5120), *_WAV2VEC2),
    "wav2vec2-mean": Release(WAV2VEC2_MEAN, EncoderSizes(512), *_WAV2VEC2),
    "whisper": Release(WHISPER, EncoderSizes(512), *_WHISPER),
    "voices": Release(VOICES, EncoderSizes(2), licence="MIT"),
}
VISUAL_ENCODERS = {"resnet50": Release(RESNET, EncoderSizes(2048), *_RESNET)}
RELEASES = BACKBONES | AUDIO_ENCODERS | VISUAL_ENCODERS

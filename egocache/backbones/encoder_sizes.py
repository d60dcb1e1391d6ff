"""What a local encoder's config says of its sizes. A dry run reads that, so it needs no torch."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from egocache.files.validation import Malformed, entry

WIDTHS = Annotated[list[int], Meta(min_length=1)]
STEP_FRAMES = 10  # both audio encoders give a frame every 20 ms
Config = Mapping[str, Any]  # the settings of a model and of its processor together


class EncoderSizes(NamedTuple):
    width: int = 0  # 0 where it is only known once the encoder has been tried
    kind: str = ""  # the config's model_type
    width_in: Callable[[Config], int] | None = None  # of another checkpoint of that type. It may raise `Malformed`.
    depth: int = 0  # it gives no hidden states


def _convolved_width(config: Config) -> int:
    return entry(config, "conv_dim", WIDTHS)[-1]


def _last_frames_width(config: Config) -> int:
    return STEP_FRAMES * _convolved_width(config)


def _whisper_width(config: Config) -> int:
    return entry(config, "d_model", int)


def _resnet_width(config: Config) -> int:
    if len(widths := entry(config, "hidden_sizes", WIDTHS)) != 4 or config.get("downsample_in_first_stage"):
        raise Malformed("its stages don't give a token for every 32 pixels")
    colour_scales(config)
    return widths[-1]


def colour_scales(config: Config) -> list[tuple[float, float, float]]:
    return [entry(config, name, tuple[float, float, float]) for name in ("image_mean", "image_std")]


WAV2VEC2 = EncoderSizes(5120, "wav2vec2", _last_frames_width)
WAV2VEC2_MEAN = EncoderSizes(512, "wav2vec2", _convolved_width)
WHISPER = EncoderSizes(512, "whisper", _whisper_width)
RESNET = EncoderSizes(2048, "resnet", _resnet_width)

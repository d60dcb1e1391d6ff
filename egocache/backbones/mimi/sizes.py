"""What Mimi's config says, and the weights that follow from it."""

import math
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from egocache.files.validation import Malformed, typed
from egocache.plan import STEPS_PER_SECOND

RATE = 24_000
FRAME_RATE = 25  # of its transformer. Its codes come at half of that, which doesn't fit the cutoffs.
STEP_FRAMES = FRAME_RATE // STEPS_PER_SECOND
Count = Annotated[int, Meta(gt=0)]


class Convolution(NamedTuple):
    key: str  # in the checkpoint
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1


class Stage(NamedTuple):
    """A residual block of two convolutions, and then one that lowers the rate."""

    narrow: Convolution
    widen: Convolution
    shorten: Convolution


class Rotary(Struct, frozen=True):
    rope_theta: Annotated[float, Meta(gt=0)] = 10_000.0
    rope_type: Literal["default"] = "default"


class MimiSizes(Struct, frozen=True):
    """The entries of the config that decide the encoder's output. A `Literal` is the published model's value."""

    num_filters: Count
    kernel_size: Count
    residual_kernel_size: Count
    last_kernel_size: Count
    compress: Count
    upsampling_ratios: tuple[Count, ...]
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Annotated[int, Meta(gt=0, multiple_of=2)]
    sliding_window: Count  # the frames that each layer attends to, with the newest
    norm_eps: float
    rope_parameters: Rotary
    sampling_rate: Literal[24_000]
    audio_channels: Literal[1]
    num_residual_layers: Literal[1]
    pad_mode: Literal["constant"]
    hidden_act: Literal["gelu"]
    use_causal_conv: bool
    use_conv_shortcut: bool
    attention_bias: bool = False

    @property
    def first(self) -> Convolution:
        return Convolution("encoder.layers.0.conv", 1, self.num_filters, self.kernel_size)

    @property
    def stages(self) -> list[Stage]:
        stages = []
        for number, stride in enumerate(reversed(self.upsampling_ratios)):
            width = self.num_filters * 2**number
            inner = width // self.compress
            block = f"encoder.layers.{3 * number + 1}.block"
            narrow = Convolution(f"{block}.1.conv", width, inner, self.residual_kernel_size)
            widen = Convolution(f"{block}.3.conv", inner, width, 1)
            shorten = Convolution(f"encoder.layers.{3 * number + 3}.conv", width, 2 * width, 2 * stride, stride)
            stages.append(Stage(narrow, widen, shorten))
        return stages

    @property
    def last(self) -> Convolution:
        count = len(self.upsampling_ratios)
        key = f"encoder.layers.{3 * count + 2}.conv"
        return Convolution(key, self.num_filters * 2**count, self.hidden_size, self.last_kernel_size)

    @property
    def convolutions(self) -> list[Convolution]:
        return [self.first, *(convolution for stage in self.stages for convolution in stage), self.last]

    @property
    def layers(self) -> list[str]:
        """The key of each layer of the transformer."""
        return [f"encoder_transformer.layers.{number}" for number in range(self.num_hidden_layers)]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for convolution in self.convolutions:
            shapes[f"{convolution.key}.weight"] = convolution.outputs, convolution.inputs, convolution.kernel
            shapes[f"{convolution.key}.bias"] = (convolution.outputs,)
        width = self.hidden_size
        heads = self.num_attention_heads * self.head_dim
        for layer in self.layers:
            for norm in ("input_layernorm", "post_attention_layernorm"):
                shapes[f"{layer}.{norm}.weight"] = (width,)
                shapes[f"{layer}.{norm}.bias"] = (width,)
            for part in "qkv":
                shapes[f"{layer}.self_attn.{part}_proj.weight"] = heads, width
            shapes[f"{layer}.self_attn.o_proj.weight"] = width, heads
            shapes[f"{layer}.self_attn_layer_scale.scale"] = (width,)
            shapes[f"{layer}.mlp.fc1.weight"] = self.intermediate_size, width
            shapes[f"{layer}.mlp.fc2.weight"] = width, self.intermediate_size
            shapes[f"{layer}.mlp_layer_scale.scale"] = (width,)
        return shapes


def read_sizes(config: dict[str, Any]) -> MimiSizes:
    """The published config has `rope_theta` at its top, and one that transformers 5 saved has it in a section."""
    sizes: MimiSizes = typed({"rope_parameters": config} | config, MimiSizes)
    if not sizes.use_causal_conv:
        raise Malformed("its convolutions are not causal, so they would hear the future")
    if math.prod(sizes.upsampling_ratios) * FRAME_RATE != RATE:
        raise Malformed(f"its upsampling_ratios don't give {FRAME_RATE} frames a second")
    if sizes.use_conv_shortcut or sizes.attention_bias or sizes.num_key_value_heads != sizes.num_attention_heads:
        raise Malformed("it has convolutional shortcuts, biased attention or shared keys, which Mimi has not")
    return sizes

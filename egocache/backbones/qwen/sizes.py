"""A checkpoint's sizes, and the keys and shapes that follow from them."""

import math
import re
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, Self

from egocache.backbones.weights import layout
from egocache.backbones.weights.layout import AUDIO_NAMES, TEXT_NAMES, Layout, Shapes, Stack, require, weight_and_bias
from egocache.files.validation import Malformed, entry

PATCH = 14
MERGE = 2
TOKEN_PIXELS = PATCH * MERGE
# The range of Qwen's video processor.
MIN_FRAME_TOKENS = 128
MAX_FRAME_TOKENS = 768
POSITIONS_PER_SECOND = 25
VISION_NAMES = ("hidden_size", "intermediate_size", "depth", "num_heads", "num_heads")

# What our layers take for granted, by config section. A checkpoint that says otherwise is refused.
FIXED: dict[str, dict[str, Any]] = {
    "thinker_config": {
        "position_id_per_seconds": POSITIONS_PER_SECOND,
        "seconds_per_chunk": 2,
        "audio_start_token_id": 151647,
        "audio_end_token_id": 151648,
        "vision_start_token_id": 151652,
        "vision_end_token_id": 151653,
    },
    "audio_config": {"n_window": 100, "activation_function": "gelu"},
    "vision_config": {"patch_size": PATCH, "spatial_merge_size": MERGE, "temporal_patch_size": 2, "hidden_act": "silu"},
    "text_config": {"hidden_act": "silu", "use_sliding_window": False},
}


@dataclass(frozen=True)
class Sizes(Layout):
    rotary_sections: tuple[int, ...]  # frequencies given to time, row and column
    full_attention: tuple[int, ...]  # vision layers that see the whole frame
    vocabulary: int = 151936
    rope_theta: float = 1e6
    epsilon: float = 1e-6
    mels: int = 128
    window_pixels: int = 112

    title = "Qwen2.5-Omni"
    prefix = "thinker."
    model = "egocache.backbones.qwen.thinker:Backbone"
    stock_model = "egocache.backbones.qwen.stock:stock_model"
    reference = "egocache.backbones.qwen.stock:streamed_stock"
    part_names: ClassVar = {"audio_tower": "audio tower", "visual": "vision tower", "model": "language model"}
    stream_parts: ClassVar = {
        "global": ("audio_tower", "visual", "model"),
        "audio": ("audio_tower",),
        "visual": ("visual",),
        "people": ("visual",),
    }
    vision_parts = ("visual",)
    unused_keys = ("thinker.lm_head.weight", "thinker.audio_tower.audio_bos_eos_token.weight")

    @staticmethod
    def hub_config(config: dict[str, Any]) -> dict[str, Any]:
        if config.get("model_type") == "qwen2_5_omni_thinker":
            return config | {"thinker_config": config}
        return config

    @staticmethod
    def hub_key(key: str) -> str:
        """The Thinker class saves its keys with no prefix, and nests its three parts differently in each version."""
        if key.startswith(("thinker.", "talker.", "token2wav.")):
            return key
        return "thinker." + re.sub(r"^model\.(?=audio_tower|visual)|(?<=^model\.)language_model\.", "", key)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        thinker = entry(config, "thinker_config")
        text = entry(thinker, "text_config")
        audio = entry(thinker, "audio_config")
        vision = entry(thinker, "vision_config")
        for section, expected in FIXED.items():
            require(thinker.get(section, thinker), expected, section)
        rope = entry(text, "rope_parameters" if text.get("rope_parameters") else "rope_scaling")
        require(rope, {"rope_type": "default"}, "text_config")
        sizes = cls(
            text=Stack.from_config(text, TEXT_NAMES),
            audio=Stack.from_config(audio, AUDIO_NAMES),
            vision=Stack.from_config(vision, VISION_NAMES),
            rotary_sections=entry(rope, "mrope_section", tuple[int, ...]),
            full_attention=entry(vision, "fullatt_block_indexes", tuple[int, ...]),
            vocabulary=entry(text, "vocab_size", int),
            rope_theta=entry(rope if rope.get("rope_theta") else text, "rope_theta", float),
            epsilon=entry(text, "rms_norm_eps", float),
            mels=entry(audio, "num_mel_bins", int),
            window_pixels=entry(vision, "window_size", int),
        )
        if 2 * sum(sizes.rotary_sections) != sizes.text.head_width:
            raise Malformed(f"mrope_section doesn't add up to half of a head's {sizes.text.head_width} dimensions")
        if sizes.vocabulary <= FIXED["thinker_config"]["vision_end_token_id"]:
            raise Malformed(f"a vocabulary of {sizes.vocabulary} lacks the chat template's tokens")
        return sizes

    def config(self) -> dict[str, Any]:
        rope = {"mrope_section": list(self.rotary_sections), "rope_type": "default"}
        text = {"vocab_size": self.vocabulary, "rms_norm_eps": self.epsilon, "tie_word_embeddings": False}
        vision = {"fullatt_block_indexes": list(self.full_attention), "window_size": self.window_pixels}
        sections = {
            "text_config": self.text.config(TEXT_NAMES) | text | {"rope_theta": self.rope_theta, "rope_scaling": rope},
            "audio_config": self.audio.config(AUDIO_NAMES) | {"num_mel_bins": self.mels, "output_dim": self.width},
            "vision_config": self.vision.config(VISION_NAMES) | vision | {"out_hidden_size": self.width},
        }
        thinker = FIXED["thinker_config"] | {name: FIXED[name] | section for name, section in sections.items()}
        return {"model_type": "qwen2_5_omni", "thinker_config": {"model_type": "qwen2_5_omni_thinker", **thinker}}

    def arithmetic(self, part: str) -> tuple[Any, ...]:
        return {
            "audio_tower": astuple(self.audio),
            "visual": (*astuple(self.vision), self.full_attention, self.window_pixels),
            "model": (*astuple(self.text), self.rotary_sections, self.rope_theta, self.epsilon),
        }[part]

    def shapes(self) -> Shapes:
        text = self.text
        audio = self.audio
        vision = self.vision
        shapes = layout.language_shapes("thinker", text, self.vocabulary, bias=True)
        shapes |= layout.whisper_shapes("thinker.audio_tower", audio, self.mels)

        def add(name: str, *shape: int, bias: bool = False) -> None:
            shapes.update(weight_and_bias(f"thinker.{name}", *shape, bias=bias))

        add("audio_tower.audio_bos_eos_token", 2, text.width)
        add("audio_tower.ln_post", audio.width, bias=True)
        add("audio_tower.proj", text.width, audio.width, bias=True)
        add("visual.patch_embed.proj", vision.width, 3, 2, PATCH, PATCH)
        for number in range(vision.layers):
            prefix = f"visual.blocks.{number}"
            add(f"{prefix}.norm1", vision.width)
            add(f"{prefix}.norm2", vision.width)
            for name in ("q", "k", "v", "proj"):
                add(f"{prefix}.attn.{name}", vision.width, vision.width, bias=True)
            shapes.update(layout.gated_mlp_shapes(f"thinker.{prefix}", vision, bias=True))
        merged = vision.width * MERGE**2
        add("visual.merger.ln_q", vision.width)
        add("visual.merger.mlp.0", merged, merged, bias=True)
        add("visual.merger.mlp.2", text.width, merged, bias=True)
        return shapes


_AUDIO = Stack(1280, 5120, 32, 20, 20)
_VISION = Stack(1280, 3420, 32, 16, 16)
QWEN_3B = Sizes(Stack(2048, 11008, 36, 16, 2), _AUDIO, _VISION, (16, 24, 24), (7, 15, 23, 31))
QWEN_7B = Sizes(Stack(3584, 18944, 28, 28, 4), _AUDIO, _VISION, (16, 24, 24), (7, 15, 23, 31), vocabulary=152064)
TINY = Sizes(Stack(64, 128, 5, 2, 1), Stack(64, 128, 2, 2, 2), Stack(48, 100, 2, 2, 2), (4, 6, 6), (1,))


def frame_grid(picture: tuple[int, int], frame_tokens: int) -> tuple[int, int]:
    """Rows and columns of tokens by Qwen's resizing rule, in integers: floats put 16:9 on the edge of 9 x 16."""
    height, width = picture
    rows = round(height / TOKEN_PIXELS)
    columns = round(width / TOKEN_PIXELS)
    if rows * columns < MIN_FRAME_TOKENS:  # scale up, and round up
        rows = math.isqrt((MIN_FRAME_TOKENS * height - 1) // width) + 1
        columns = math.isqrt((MIN_FRAME_TOKENS * width - 1) // height) + 1
    if rows * columns > frame_tokens:  # scale down, and round down
        rows = math.isqrt(frame_tokens * height // width)
        columns = math.isqrt(frame_tokens * width // height)
    return min(max(rows, 1), frame_tokens), min(max(columns, 1), frame_tokens)


def frame_size(picture: tuple[int, int], frame_tokens: int) -> tuple[int, int]:
    rows, columns = frame_grid(picture, frame_tokens)
    return rows * TOKEN_PIXELS, columns * TOKEN_PIXELS

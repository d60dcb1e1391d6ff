"""A checkpoint's sizes, and the keys and shapes that follow from them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

PATCH = 14
MERGE = 2
TOKEN_PIXELS = PATCH * MERGE
MIN_FRAME_TOKENS, MAX_FRAME_TOKENS = 128, 768  # the range of Qwen's video processor
POSITIONS_PER_SECOND = 25
PARTS = ("audio_tower", "visual", "model")
STREAM_PARTS = {"global": PARTS, "audio": ("audio_tower",), "visual": ("visual",), "people": ("visual",)}
UNUSED_KEYS = ("thinker.lm_head.weight", "thinker.audio_tower.audio_bos_eos_token.weight")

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
class Stack:
    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int

    def __post_init__(self) -> None:
        if min(self.width, self.mlp, self.layers, self.heads, self.kv_heads) < 1 or self.width % (2 * self.heads):
            raise ValueError(f"{self.heads} heads don't fit a width of {self.width}")

    @property
    def head_width(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Sizes:
    text: Stack
    audio: Stack
    vision: Stack
    rotary_sections: tuple[int, ...]  # frequencies given to time, row and column
    full_attention: tuple[int, ...]  # vision layers that see the whole frame
    vocabulary: int = 151936
    rope_theta: float = 1e6
    epsilon: float = 1e-6
    mels: int = 128
    window_pixels: int = 112

    @property
    def width(self) -> int:
        return self.text.width

    @property
    def depth(self) -> int:
        return self.text.layers


_AUDIO, _VISION = Stack(1280, 5120, 32, 20, 20), Stack(1280, 3420, 32, 16, 16)
QWEN_3B = Sizes(Stack(2048, 11008, 36, 16, 2), _AUDIO, _VISION, (16, 24, 24), (7, 15, 23, 31))
QWEN_7B = Sizes(Stack(3584, 18944, 28, 28, 4), _AUDIO, _VISION, (16, 24, 24), (7, 15, 23, 31), vocabulary=152064)
TINY = Sizes(Stack(64, 128, 5, 2, 1), Stack(64, 128, 2, 2, 2), Stack(48, 100, 2, 2, 2), (4, 6, 6), (1,))


def sizes_from_config(config: dict[str, Any]) -> Sizes:
    """Raises KeyError, TypeError or ValueError on a config that isn't one we can run."""
    thinker = config["thinker_config"]
    text, audio, vision = thinker["text_config"], thinker["audio_config"], thinker["vision_config"]
    for section, expected in FIXED.items():
        for name, value in expected.items():
            if (found := thinker.get(section, thinker).get(name, value)) != value:
                raise ValueError(f"{section}.{name} is {found!r}, and only {value!r} is supported")
    rope = text.get("rope_parameters") or text["rope_scaling"]
    if rope.get("rope_type", "default") != "default":
        raise ValueError(f"rope_type is {rope['rope_type']!r}, and only 'default' is supported")
    text_heads, audio_heads = text["num_attention_heads"], audio["encoder_attention_heads"]
    sizes = Sizes(
        Stack(
            text["hidden_size"],
            text["intermediate_size"],
            text["num_hidden_layers"],
            text_heads,
            text["num_key_value_heads"],
        ),
        Stack(audio["d_model"], audio["encoder_ffn_dim"], audio["encoder_layers"], audio_heads, audio_heads),
        Stack(
            vision["hidden_size"],
            vision["intermediate_size"],
            vision["depth"],
            vision["num_heads"],
            vision["num_heads"],
        ),
        tuple(rope["mrope_section"]),
        tuple(vision["fullatt_block_indexes"]),
        text["vocab_size"],
        float(rope.get("rope_theta") or text["rope_theta"]),
        text["rms_norm_eps"],
        audio["num_mel_bins"],
        vision["window_size"],
    )
    if 2 * sum(sizes.rotary_sections) != sizes.text.head_width:
        raise ValueError(f"mrope_section doesn't add up to half of a head's {sizes.text.head_width} dimensions")
    if sizes.vocabulary <= FIXED["thinker_config"]["vision_end_token_id"]:
        raise ValueError(f"a vocabulary of {sizes.vocabulary} lacks the chat template's tokens")
    return sizes


def config_from_sizes(sizes: Sizes) -> dict[str, Any]:
    text, audio, vision = sizes.text, sizes.audio, sizes.vision
    sections: dict[str, dict[str, Any]] = {
        "text_config": {
            "hidden_size": text.width,
            "intermediate_size": text.mlp,
            "num_hidden_layers": text.layers,
            "num_attention_heads": text.heads,
            "num_key_value_heads": text.kv_heads,
            "vocab_size": sizes.vocabulary,
            "rms_norm_eps": sizes.epsilon,
            "rope_theta": sizes.rope_theta,
            "rope_scaling": {"mrope_section": list(sizes.rotary_sections), "rope_type": "default"},
            "tie_word_embeddings": False,
        },
        "audio_config": {
            "d_model": audio.width,
            "encoder_ffn_dim": audio.mlp,
            "encoder_layers": audio.layers,
            "encoder_attention_heads": audio.heads,
            "num_mel_bins": sizes.mels,
            "output_dim": text.width,
        },
        "vision_config": {
            "hidden_size": vision.width,
            "intermediate_size": vision.mlp,
            "depth": vision.layers,
            "num_heads": vision.heads,
            "fullatt_block_indexes": list(sizes.full_attention),
            "window_size": sizes.window_pixels,
            "out_hidden_size": text.width,
        },
    }
    thinker = FIXED["thinker_config"] | {name: FIXED[name] | section for name, section in sections.items()}
    return {"model_type": "qwen2_5_omni", "thinker_config": {"model_type": "qwen2_5_omni_thinker", **thinker}}


def checkpoint_shapes(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """Every key of the Thinker in the hub's layout, `UNUSED_KEYS` included."""
    shapes: dict[str, tuple[int, ...]] = {}

    def add(name: str, *shape: int, bias: bool = False) -> None:
        shapes[f"thinker.{name}.weight"] = shape
        if bias:
            shapes[f"thinker.{name}.bias"] = shape[:1]

    def add_gated_mlp(prefix: str, stack: Stack, bias: bool) -> None:
        add(f"{prefix}.mlp.gate_proj", stack.mlp, stack.width, bias=bias)
        add(f"{prefix}.mlp.up_proj", stack.mlp, stack.width, bias=bias)
        add(f"{prefix}.mlp.down_proj", stack.width, stack.mlp, bias=bias)

    text, audio, vision = sizes.text, sizes.audio, sizes.vision
    add("audio_tower.conv1", audio.width, sizes.mels, 3, bias=True)
    add("audio_tower.conv2", audio.width, audio.width, 3, bias=True)
    add("audio_tower.audio_bos_eos_token", 2, text.width)
    for prefix in (f"audio_tower.layers.{n}" for n in range(audio.layers)):
        for name in ("q", "k", "v", "out"):
            add(f"{prefix}.self_attn.{name}_proj", audio.width, audio.width, bias=name != "k")
        add(f"{prefix}.self_attn_layer_norm", audio.width, bias=True)
        add(f"{prefix}.fc1", audio.mlp, audio.width, bias=True)
        add(f"{prefix}.fc2", audio.width, audio.mlp, bias=True)
        add(f"{prefix}.final_layer_norm", audio.width, bias=True)
    add("audio_tower.ln_post", audio.width, bias=True)
    add("audio_tower.proj", text.width, audio.width, bias=True)

    add("visual.patch_embed.proj", vision.width, 3, 2, PATCH, PATCH)
    for prefix in (f"visual.blocks.{n}" for n in range(vision.layers)):
        add(f"{prefix}.norm1", vision.width)
        add(f"{prefix}.norm2", vision.width)
        for name in ("q", "k", "v", "proj"):
            add(f"{prefix}.attn.{name}", vision.width, vision.width, bias=True)
        add_gated_mlp(prefix, vision, bias=True)
    merged = vision.width * MERGE**2
    add("visual.merger.ln_q", vision.width)
    add("visual.merger.mlp.0", merged, merged, bias=True)
    add("visual.merger.mlp.2", text.width, merged, bias=True)

    add("model.embed_tokens", sizes.vocabulary, text.width)
    for prefix in (f"model.layers.{n}" for n in range(text.layers)):
        for name, heads in (("q", text.heads), ("k", text.kv_heads), ("v", text.kv_heads)):
            add(f"{prefix}.self_attn.{name}_proj", heads * text.head_width, text.width, bias=True)
        add(f"{prefix}.self_attn.o_proj", text.width, text.width)
        add_gated_mlp(prefix, text, bias=False)
        add(f"{prefix}.input_layernorm", text.width)
        add(f"{prefix}.post_attention_layernorm", text.width)
    add("model.norm", text.width)
    add("lm_head", sizes.vocabulary, text.width)
    return shapes


def needed_parts(streams: Collection[str], video: bool = True) -> set[str]:
    return {part for stream in streams for part in STREAM_PARTS[stream] if video or part != "visual"}


def frame_grid(picture: tuple[int, int], frame_tokens: int) -> tuple[int, int]:
    """Rows and columns of tokens by Qwen's resizing rule, in integers: floats put 16:9 on the edge of 9 x 16."""
    height, width = picture
    rows, columns = round(height / TOKEN_PIXELS), round(width / TOKEN_PIXELS)
    if rows * columns < MIN_FRAME_TOKENS:
        rows, columns = (math.isqrt((MIN_FRAME_TOKENS * a - 1) // b) + 1 for a, b in (picture, (width, height)))
    if rows * columns > frame_tokens:
        rows, columns = (math.isqrt(frame_tokens * a // b) for a, b in (picture, (width, height)))
    return min(max(rows, 1), frame_tokens), min(max(columns, 1), frame_tokens)


def frame_size(picture: tuple[int, int], frame_tokens: int) -> tuple[int, int]:
    rows, columns = frame_grid(picture, frame_tokens)
    return rows * TOKEN_PIXELS, columns * TOKEN_PIXELS

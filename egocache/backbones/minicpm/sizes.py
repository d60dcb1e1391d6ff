"""A MiniCPM-o checkpoint's sizes, and the keys and shapes that follow from them."""

import math
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, Self

from egocache.backbones.weights import layout
from egocache.backbones.weights.layout import AUDIO_NAMES, TEXT_NAMES, Layout, Shapes, Stack, require, weight_and_bias
from egocache.files.validation import Malformed, entry

PATCH = 14
FRAME_SIDE = 448
POOLED_FRAMES = 5
RESAMPLER_HEAD_WIDTH = 128
BUFFER_SECONDS = 30  # of sound, at most, behind the floor of its mels
HIGHEST_TOKEN = 151705
AUDIO_PARTS = ("apm", "audio_projection_layer")
VISION_PARTS = ("vpm", "resampler")

FIXED: dict[str, dict[str, Any]] = {
    "config": {
        "version": "4.5",
        "audio_pool_step": POOLED_FRAMES,
        "audio_chunk_length": 1.0,
        "drop_vision_last_layer": False,
        "attention_bias": False,
        "hidden_act": "silu",
        "rope_scaling": None,
        "use_sliding_window": False,
    },
    "audio_config": {"activation_function": "gelu"},
    "vision_config": {"patch_size": PATCH, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}
VISION_NAMES = (*TEXT_NAMES[:4], TEXT_NAMES[3])


@dataclass(frozen=True)
class Sizes(Layout):
    vocabulary: int = 151748
    rope_theta: float = 1e6
    epsilon: float = 1e-6
    mels: int = 80
    audio_positions: int = 1500
    buckets: int = 70  # a side of the vision tower's position table
    queries: int = 64

    title = "MiniCPM-o 4.5"
    model = "egocache.backbones.minicpm.model:Backbone"
    stock_model = "egocache.backbones.minicpm.stock:stock_model"
    reference = "egocache.backbones.minicpm.stock:StockParts"
    part_names: ClassVar = {"apm": "audio tower", "vpm": "vision tower", "llm.model": "language model"}
    stream_parts: ClassVar = {
        "global": (*AUDIO_PARTS, *VISION_PARTS, "llm.model"),
        "audio": AUDIO_PARTS,
    }
    vision_parts = VISION_PARTS
    unused_keys = ("llm.lm_head.weight",)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        audio = entry(config, "audio_config")
        vision = entry(config, "vision_config")
        for section, expected in FIXED.items():
            require(config.get(section, config) | {"version": str(config.get("version", 4.5))}, expected, section)
        sections = (config, TEXT_NAMES), (audio, AUDIO_NAMES), (vision, VISION_NAMES)
        text, sound, sight = (Stack.from_config(section, names) for section, names in sections)
        require(config, {"head_dim": text.head_width}, "config")
        vocabulary = entry(config, "vocab_size", int)
        if vocabulary <= HIGHEST_TOKEN:
            raise Malformed(f"a vocabulary of {vocabulary} lacks the unit's tokens")
        theta, epsilon = (entry(config, name, float) for name in ("rope_theta", "rms_norm_eps"))
        mels, positions = (entry(audio, name, int) for name in ("num_mel_bins", "max_source_positions"))
        buckets = entry(vision, "image_size", int) // PATCH
        queries = entry(config, "query_num", int)
        return cls(text, sound, sight, vocabulary, theta, epsilon, mels, positions, buckets, queries)

    def config(self) -> dict[str, Any]:
        def section(name: str, stack: Stack, names: tuple[str, ...]) -> dict[str, Any]:
            return FIXED[name] | stack.config(names)

        audio = {"num_mel_bins": self.mels, "max_source_positions": self.audio_positions}
        return section("config", self.text, TEXT_NAMES) | {
            "model_type": "minicpmo",
            "head_dim": self.text.head_width,
            "vocab_size": self.vocabulary,
            "rope_theta": self.rope_theta,
            "rms_norm_eps": self.epsilon,
            "query_num": self.queries,
            "audio_config": section("audio_config", self.audio, AUDIO_NAMES) | audio,
            "vision_config": section("vision_config", self.vision, VISION_NAMES) | {"image_size": self.buckets * PATCH},
        }

    def arithmetic(self, part: str) -> tuple[Any, ...]:
        language = (*astuple(self.text), self.rope_theta, self.epsilon)
        return {"apm": astuple(self.audio), "vpm": astuple(self.vision), "llm.model": language}.get(part, ())

    def shapes(self) -> Shapes:
        width = self.width
        audio = self.audio
        vision = self.vision
        shapes = layout.language_shapes("llm", self.text, self.vocabulary, bias=False)
        shapes |= layout.whisper_shapes("apm", audio, self.mels)
        for layer in range(self.depth):
            shapes |= {f"llm.model.layers.{layer}.self_attn.{x}_norm.weight": (self.text.head_width,) for x in "qk"}
        with_bias: Shapes = {
            "apm.layer_norm": (audio.width,),
            "audio_projection_layer.linear1": (width, audio.width),
            "audio_projection_layer.linear2": (width, width),
            "vpm.embeddings.patch_embedding": (vision.width, 3, PATCH, PATCH),
            "vpm.post_layernorm": (vision.width,),
            "resampler.attn.out_proj": (width, width),
            **{f"resampler.ln_{name}": (width,) for name in ("q", "kv", "post")},
        }
        for prefix in (f"vpm.encoder.layers.{n}" for n in range(vision.layers)):
            with_bias |= {f"{prefix}.self_attn.{x}_proj": (vision.width, vision.width) for x in ("q", "k", "v", "out")}
            with_bias |= {f"{prefix}.layer_norm{n}": (vision.width,) for n in (1, 2)}
            with_bias[f"{prefix}.mlp.fc1"] = (vision.mlp, vision.width)
            with_bias[f"{prefix}.mlp.fc2"] = (vision.width, vision.mlp)
        for name, shape in with_bias.items():
            shapes |= weight_and_bias(name, *shape, bias=True)
        return shapes | {
            "apm.embed_positions.weight": (self.audio_positions, audio.width),
            "vpm.embeddings.position_embedding.weight": (self.buckets**2, vision.width),
            "resampler.query": (self.queries, width),
            "resampler.proj": (width, width),
            "resampler.kv_proj.weight": (width, vision.width),
            "resampler.attn.in_proj_weight": (3 * width, width),
            "resampler.attn.in_proj_bias": (3 * width,),
        }


MINICPM_O = Sizes(Stack(4096, 12288, 36, 32, 8), Stack(1024, 4096, 24, 16, 16), Stack(1152, 4304, 27, 16, 16))


def frame_size(picture: tuple[int, int], _frame_tokens: int) -> tuple[int, int]:
    """About 448 x 448 in area, in whole patches. In floats, which is how its own processor rounds."""
    aspect = picture[1] / picture[0]
    height = int(FRAME_SIDE / math.sqrt(aspect))
    rows, columns = (max(1, round(side / PATCH)) for side in (height, int(height * aspect)))
    return rows * PATCH, columns * PATCH

"""What any backbone's checkpoint holds. Importing this doesn't import torch."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, Self

from egocache.files.validation import Malformed, entry

Shapes = dict[str, tuple[int, ...]]
# What transformers' configs call a stack's width, MLP, layers, heads and key-value heads.
TEXT_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
AUDIO_NAMES = ("d_model", "encoder_ffn_dim", "encoder_layers", "encoder_attention_heads", "encoder_attention_heads")


@dataclass(frozen=True)
class Stack:
    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int

    def __post_init__(self) -> None:
        if min(self.width, self.mlp, self.layers, self.heads, self.kv_heads) < 1 or self.width % (2 * self.heads):
            raise Malformed(f"{self.heads} heads don't fit a width of {self.width}")

    @classmethod
    def from_config(cls, section: Mapping[str, Any], names: Sequence[str]) -> Self:
        """`names` are the section's keys for the five sizes, in the order of the fields."""
        return cls(*(entry(section, name, int) for name in names))

    def config(self, names: Sequence[str]) -> dict[str, Any]:
        return dict(zip(names, astuple(self), strict=True))

    @property
    def head_width(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Layout(ABC):
    text: Stack
    audio: Stack
    vision: Stack

    title: ClassVar[str]
    # Its code, as "module:name": our fast model, the stock modules without weights, and the stock reference.
    model: ClassVar[str]
    stock_model: ClassVar[str]
    reference: ClassVar[str]
    part_names: ClassVar[Mapping[str, str]]  # what the audit calls each part that has layers
    prefix: ClassVar[str] = ""  # a key is this, a part, a dot and the rest
    stream_parts: ClassVar[Mapping[str, tuple[str, ...]]]
    vision_parts: ClassVar[tuple[str, ...]]
    unused_keys: ClassVar[tuple[str, ...]]

    @property
    def width(self) -> int:
        return self.text.width

    @property
    def depth(self) -> int:
        return self.text.layers

    @staticmethod
    def hub_config(config: dict[str, Any]) -> dict[str, Any]:
        """The config as the hub's checkpoint has it, where only part of the model was saved."""
        return config

    @staticmethod
    def hub_key(key: str) -> str:
        """What the hub's checkpoint calls a saved weight or a stock module."""
        return key

    @classmethod
    @abstractmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Raises `Malformed` on a config that isn't one we can run."""

    @abstractmethod
    def config(self) -> dict[str, Any]: ...

    @abstractmethod
    def shapes(self) -> Shapes:
        """Every key of its parts in the hub's layout, and `unused_keys`."""

    @abstractmethod
    def arithmetic(self, part: str) -> tuple[Any, ...]:
        """What decides a part's output besides its weights."""

    def needed_shapes(self) -> Shapes:
        return {key: shape for key, shape in self.shapes().items() if key not in self.unused_keys}

    def needed_parts(self, streams: Collection[str], video: bool = True) -> set[str]:
        parts = {part for stream in streams for part in self.stream_parts[stream]}
        return parts if video else parts - set(self.vision_parts)


def require(found: Mapping[str, Any], expected: Mapping[str, Any], section: str) -> None:
    """Refuse a config that contradicts what our layers take for granted."""
    for name, value in expected.items():
        if found.get(name, value) != value:
            raise Malformed(f"{section}.{name} is {found[name]!r}, and only {value!r} is supported")


def weight_and_bias(name: str, *shape: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def whisper_shapes(tower: str, stack: Stack, mels: int) -> Shapes:
    """The convolutions and layers that both audio towers have."""
    shapes = weight_and_bias(f"{tower}.conv1", stack.width, mels, 3, bias=True)
    shapes |= weight_and_bias(f"{tower}.conv2", stack.width, stack.width, 3, bias=True)
    for prefix in (f"{tower}.layers.{n}" for n in range(stack.layers)):
        for name in ("q", "k", "v", "out"):
            shapes |= weight_and_bias(f"{prefix}.self_attn.{name}_proj", stack.width, stack.width, bias=name != "k")
        for name in ("self_attn_layer_norm", "final_layer_norm"):
            shapes |= weight_and_bias(f"{prefix}.{name}", stack.width, bias=True)
        shapes |= weight_and_bias(f"{prefix}.fc1", stack.mlp, stack.width, bias=True)
        shapes |= weight_and_bias(f"{prefix}.fc2", stack.width, stack.mlp, bias=True)
    return shapes


def gated_mlp_shapes(layer: str, stack: Stack, bias: bool) -> Shapes:
    shapes = weight_and_bias(f"{layer}.mlp.down_proj", stack.width, stack.mlp, bias=bias)
    for name in ("gate", "up"):
        shapes |= weight_and_bias(f"{layer}.mlp.{name}_proj", stack.mlp, stack.width, bias=bias)
    return shapes


def attention_shapes(stack: Stack) -> Shapes:
    """The shapes of a language model's attention projections, by their letter."""
    narrow = (stack.kv_heads * stack.head_width, stack.width)
    square = (stack.width, stack.width)
    return {"q": square, "k": narrow, "v": narrow, "o": square}


def language_shapes(owner: str, stack: Stack, vocabulary: int, bias: bool) -> Shapes:
    found: Shapes = {f"{owner}.{name}.weight": (vocabulary, stack.width) for name in ("model.embed_tokens", "lm_head")}
    found[f"{owner}.model.norm.weight"] = (stack.width,)
    for prefix in (f"{owner}.model.layers.{n}" for n in range(stack.layers)):
        for name, shape in attention_shapes(stack).items():
            found |= weight_and_bias(f"{prefix}.self_attn.{name}_proj", *shape, bias=bias and name != "o")
        found |= gated_mlp_shapes(prefix, stack, bias=False)
        found |= {f"{prefix}.{name}_layernorm.weight": (stack.width,) for name in ("input", "post_attention")}
    return found

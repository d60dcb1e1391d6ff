"""The models that can be run. Importing this table doesn't import torch."""

from dataclasses import dataclass

from egocache.backbones.qwen.sizes import QWEN_3B, QWEN_7B, TINY, Sizes


@dataclass(frozen=True)
class Release:
    sizes: Sizes
    repository: str | None = None  # on huggingface.co; None for seeded random weights
    revision: str | None = None
    licence: str | None = None


BACKBONES = {
    "qwen3b": Release(
        QWEN_3B, "Qwen/Qwen2.5-Omni-3B", "f75b40e3da2003cdd6e1829b1f420ca70797c34e", "Qwen Research (non-commercial)"
    ),
    "qwen7b": Release(QWEN_7B, "Qwen/Qwen2.5-Omni-7B", "ae9e1690543ffd5c0221dc27f79834d0294cba00", "Apache-2.0"),
    "tiny": Release(TINY),
}

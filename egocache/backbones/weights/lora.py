"""A LoRA adapter in peft's format. Reading one doesn't need peft."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egocache.backbones.weights import hub
from egocache.backbones.weights.layout import Stack, attention_shapes
from egocache.errors import EgocacheError
from egocache.files.hashes import digest, hash_file
from egocache.files.validation import Malformed, entry, read_json, refusing

if TYPE_CHECKING:  # an extraction of labels alone imports this file
    from torch import Tensor

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
HISTORY = "egocache.json"  # ours: the files' hashes, the weights under it, and the recordings that it saw
SEEN_DIGITS = 16  # of each recording's media id
# Where transformers nests the language model changes between its versions.
PROJECTION = r"(?:.*\.)?(?:language_)?model\.layers\.({layers})\.self_attn\.([qkvo])_proj"
KEY = re.compile(PROJECTION.format(layers=r"\d{1,4}") + r"\.lora_([AB])\.weight")
VARIANTS = (
    "use_dora",
    "use_qalora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "fan_in_fan_out",
)
KEEP_THE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")  # peft's other starts change the base model


@dataclass(frozen=True, eq=False)
class LowRank:
    """A projection's weight gains `scale * up @ down`."""

    pairs: Mapping[tuple[int, str], tuple[Tensor, Tensor]]  # (down, up) by layer and letter
    scale: float

    @classmethod
    def by_key(cls, tensors: Mapping[str, Tensor], scale: float) -> LowRank:
        return cls(_paired(tensors), scale)


def _paired(tensors: Mapping[str, Tensor]) -> dict[tuple[int, str], tuple[Tensor, Tensor]]:
    """Raises `Malformed` on a key that is not half of an attention projection's pair."""
    pairs = {}
    for key in tensors:
        found = KEY.fullmatch(key)
        if not found:
            raise Malformed(f"{key} is unknown")
        layer, letter, half = found.groups()
        down = key.replace(f".lora_{half}.", ".lora_A.")
        up = key.replace(f".lora_{half}.", ".lora_B.")
        for needed in (down, up):
            if needed not in tensors:
                raise Malformed(f"{needed} is missing")
        pairs[int(layer), letter] = tensors[down], tensors[up]
    return pairs


class Adapter:
    """An adapter's folder, or that of the tuned run which holds it, checked and hashed."""

    def __init__(self, folder: Path) -> None:
        if (folder / "adapter" / CONFIG).is_file():
            folder = folder / "adapter"
        self.folder = folder
        self.base, self.saw = _read_history(folder)
        tensors = hub.read_as_float32(folder / TENSORS)
        with refusing(f"{folder / TENSORS}: only LoRA on the language model's attention projections can be applied"):
            self.low_rank = LowRank.by_key(tensors, _read_scale(folder / CONFIG))
        if not tensors or not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise EgocacheError(f"{folder / TENSORS}: has no weights, or some that are NaN or infinite")
        pairs = sorted(self.low_rank.pairs.items())
        hashes = [(place, *map(hub.hash_tensor, pair)) for place, pair in pairs]
        self.digest = digest([self.low_rank.scale, hashes])[:32]
        self.name = f"lora-{self.digest[:8]}"
        if _digest_in_run(folder) not in (None, self.digest):
            raise EgocacheError(f"{folder}: is not the adapter that its run was tuned to, so it was changed or damaged")

    def require_fit(self, stack: Stack) -> None:
        for (layer, name), (down, up) in self.low_rank.pairs.items():
            outputs, inputs = attention_shapes(stack)[name]
            fits = down.shape[1:] == (inputs,) and up.shape == (outputs, len(down))
            if layer >= stack.layers or not fits:
                raise EgocacheError(f"{self.folder}: is for another model: layer {layer}'s {name}_proj doesn't fit")


def write_history(folder: Path, history: Mapping[str, Any]) -> None:
    """Write our own file beside peft's two. It holds their hashes, so it carries a checksum of itself."""
    content = {**history, "files": {name: hash_file(folder / name) for name in (CONFIG, TENSORS)}}
    (folder / HISTORY).write_text(json.dumps(content | {"checksum": digest(content)}, indent=1))


def _read_history(folder: Path) -> tuple[str | None, list[str] | None]:
    """The weights under the adapter and the recordings that it saw. Its files are checked where it has hashes."""
    if not (folder / HISTORY).is_file():
        return None, None
    with refusing(f"{folder / HISTORY}: is damaged"):
        history = read_json(folder / HISTORY)
        base = entry(history, "weights", str)
        saw = sorted(entry(history, "saw", list[str]))
        if history.keys() & {"files", "checksum"}:
            if history.pop("checksum", None) != digest(history):
                raise Malformed("it doesn't match its checksum")
            for path in (folder / CONFIG, folder / TENSORS):
                if path.is_file() and hash_file(path) != entry(history, "files").get(path.name):
                    raise EgocacheError(f"{path}: doesn't match its hash in {HISTORY}, so it was changed or damaged")
    return base, saw


def _digest_in_run(folder: Path) -> str | None:
    """What the tuned run round it records. That protects an adapter with no hashes of its own too."""
    folder = folder.resolve()
    if folder.name == "adapter":
        with suppress(Malformed):  # other tools write a run.json too
            streams = entry(read_json(folder.with_name("run.json")), "stream_settings")
            return entry(entry(streams, "global"), "adapter", str)
    return None


def _read_scale(path: Path) -> float:
    with refusing(f"{path}: is not a peft adapter's config"):
        config = read_json(path)
        odd = [name for name in VARIANTS if config.get(name)]
        if entry(config, "peft_type", str) != "LORA":
            odd.insert(0, "peft_type")
        if config.get("init_lora_weights", True) not in KEEP_THE_WEIGHTS:
            odd.append("init_lora_weights")
        if odd:
            raise EgocacheError(f"{path}: {odd[0]} is {config[odd[0]]!r}, and only plain LoRA can be applied")
        rank = entry(config, "r", int)
        if rank < 1:
            raise Malformed(f"its rank is {rank}")
        return entry(config, "lora_alpha", float) / (math.sqrt(rank) if config.get("use_rslora") else rank)

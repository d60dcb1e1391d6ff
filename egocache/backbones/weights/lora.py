"""A LoRA adapter in peft's format. Reading one doesn't need peft."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from egocache.backbones.weights import hub
from egocache.backbones.weights.layout import Stack, attention_shapes
from egocache.errors import EgocacheError
from egocache.files.hashes import digest
from egocache.files.validation import Malformed, entry, read_json, refusing

if TYPE_CHECKING:
    from torch import Tensor

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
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
Matrix = TypeVar("Matrix", "Tensor", np.ndarray)


@dataclass(frozen=True, eq=False)
class LowRank:
    """A projection's weight gains `scale * up @ down`."""

    pairs: Mapping[tuple[int, str], tuple["Tensor", "Tensor"]]  # (down, up) by layer and letter
    scale: float

    @classmethod
    def by_key(cls, tensors: Mapping[str, "Tensor"], scale: float) -> "LowRank":
        return cls(_paired(tensors), scale)


def _paired(tensors: Mapping[str, Matrix]) -> dict[tuple[int, str], tuple[Matrix, Matrix]]:
    """Raises `Malformed` on a key that is not half of an attention projection's pair."""
    pairs = {}
    for key in tensors:
        if not (found := KEY.fullmatch(key)):
            raise Malformed(f"{key} is unknown")
        down, up = (key.replace(f".lora_{found[3]}.", f".lora_{half}.") for half in "AB")
        if missing := {down, up} - tensors.keys():
            raise Malformed(f"{missing.pop()} is missing")
        pairs[int(found[1]), found[2]] = tensors[down], tensors[up]
    return pairs


class Adapter:
    """It is checked and hashed with NumPy, so that a dry run doesn't wait for torch."""

    def __init__(self, folder: Path) -> None:
        # A tuned run holds its adapter.
        self.folder = folder = folder / "adapter" if (folder / "adapter" / CONFIG).is_file() else folder
        self.base, self.saw = _read_history(folder)
        tensors = hub.read_as_float32(folder / TENSORS)
        with refusing(f"{folder / TENSORS}: only LoRA on the language model's attention projections can be applied"):
            self._scale, self._pairs = _read_scale(folder / CONFIG), _paired(tensors)
        if not tensors or not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise EgocacheError(f"{folder / TENSORS}: has no weights, or some that are NaN or infinite")
        hashes = [(place, *map(hub.hash_array, pair)) for place, pair in sorted(self._pairs.items())]
        self.digest = digest([self._scale, hashes])[:32]
        self.name = f"lora-{self.digest[:8]}"
        if _digest_in_run(folder) not in (None, self.digest):
            raise EgocacheError(f"{folder}: is not the adapter that its run was tuned to, so it was changed or damaged")

    @cached_property
    def low_rank(self) -> LowRank:
        from torch import from_numpy

        pairs = {place: (from_numpy(down), from_numpy(up)) for place, (down, up) in self._pairs.items()}
        return LowRank(pairs, self._scale)

    def require_fit(self, stack: Stack) -> None:
        for (layer, name), (down, up) in self._pairs.items():
            outputs, inputs = attention_shapes(stack)[name]
            if layer >= stack.layers or (down.shape[1:], up.shape) != ((inputs,), (outputs, *down.shape[:1])):
                raise EgocacheError(f"{self.folder}: is for another model: layer {layer}'s {name}_proj doesn't fit")


def write_history(folder: Path, history: Mapping[str, Any]) -> None:
    """Write our own file beside peft's two. It holds their hashes, so it carries a checksum of itself."""
    content = {**history, "files": {name: _hash_file(folder / name) for name in (CONFIG, TENSORS)}}
    (folder / HISTORY).write_text(json.dumps(content | {"checksum": digest(content)}, indent=1))


def _read_history(folder: Path) -> tuple[str | None, list[str] | None]:
    """The weights under the adapter and the recordings that it saw. Its files are checked where it has hashes."""
    if not (folder / HISTORY).is_file():
        return None, None
    with refusing(f"{folder / HISTORY}: is damaged"):
        history = read_json(folder / HISTORY)
        base, saw = entry(history, "weights", str), sorted(entry(history, "saw", list[str]))
        if history.keys() & {"files", "checksum"}:
            if history.pop("checksum", None) != digest(history):
                raise Malformed("it doesn't match its checksum")
            for path in (folder / CONFIG, folder / TENSORS):
                if path.is_file() and _hash_file(path) != entry(history, "files").get(path.name):
                    raise EgocacheError(f"{path}: doesn't match its hash in {HISTORY}, so it was changed or damaged")
    return base, saw


def _digest_in_run(folder: Path) -> str | None:
    """What the tuned run round it records. That protects an adapter with no hashes of its own too."""
    if (folder := folder.resolve()).name == "adapter":
        with suppress(Malformed):  # other tools write a run.json too
            streams = entry(read_json(folder.with_name("run.json")), "stream_settings")
            return entry(entry(streams, "global"), "adapter", str)
    return None


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _read_scale(path: Path) -> float:
    with refusing(f"{path}: is not a peft adapter's config"):
        config = read_json(path)
        odd = ["peft_type"] * (entry(config, "peft_type", str) != "LORA")
        odd += [name for name in VARIANTS if config.get(name)]
        odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in KEEP_THE_WEIGHTS)
        if odd:
            raise EgocacheError(f"{path}: {odd[0]} is {config[odd[0]]!r}, and only plain LoRA can be applied")
        if (rank := entry(config, "r", int)) < 1:
            raise Malformed(f"its rank is {rank}")
        return entry(config, "lora_alpha", float) / (math.sqrt(rank) if config.get("use_rslora") else rank)

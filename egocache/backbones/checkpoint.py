"""Weights by key name: from the hub, from a folder, or from a seed."""

import hashlib
import json
import math
import zlib
from abc import abstractmethod
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from egocache.backbones import Release, hub
from egocache.backbones.interface import Model, Reference, Weights
from egocache.backbones.ops import Ops
from egocache.backbones.qwen.sizes import (
    STREAM_PARTS,
    UNUSED_KEYS,
    Sizes,
    checkpoint_shapes,
    config_from_sizes,
    needed_parts,
    sizes_from_config,
)
from egocache.errors import EgocacheError
from egocache.store import format

INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer_config.json", "vocab.json", "merges.txt")
RANDOM_MARK = "egocache_random_weights"
FIRST_CONTROL_TOKEN = 151643
THREADS = 8


class Checkpoint(Weights):
    sizes: Sizes
    config: dict[str, Any]  # the content of config.json

    @abstractmethod
    def tensor(self, key: str) -> torch.Tensor: ...

    def choose_ops(self, device: torch.device, dtype: torch.dtype, plain: bool) -> Ops:
        from egocache.backbones.qwen.model import choose_ops

        return choose_ops(device, dtype, self.sizes, plain)

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        from egocache.backbones.qwen.model import Qwen

        return Qwen(self, ops, needed_parts(streams, video), query)

    def reference(self, device: torch.device) -> AbstractContextManager[Reference]:
        from egocache.auditing.reference import streamed_stock

        return streamed_stock(self, device)

    def digests(self, streams: Collection[str]) -> dict[str, str]:
        parts = {part: self.digest(part) for part in needed_parts(streams)}
        return {stream: format.digest([parts[part] for part in STREAM_PARTS[stream]])[:32] for stream in streams}

    def digest(self, part: str) -> str:
        """A hash of one part's weights and arithmetic, however its files are named or sharded."""
        sizes = self.sizes
        settings = {
            "audio_tower": astuple(sizes.audio),
            "visual": (*astuple(sizes.vision), sizes.full_attention, sizes.window_pixels),
            "model": (*astuple(sizes.text), sizes.rotary_sections, sizes.rope_theta, sizes.epsilon),
        }[part]
        keys = sorted(key for key in needed_shapes(sizes) if key.startswith(f"thinker.{part}."))
        with ThreadPoolExecutor(THREADS) as pool:
            hashes = list(pool.map(lambda key: hub.hash_tensor(self.tensor(key)), keys))
        return hashlib.sha256(json.dumps([settings, hashes]).encode()).hexdigest()


def needed_shapes(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    return {key: shape for key, shape in checkpoint_shapes(sizes).items() if key not in UNUSED_KEYS}


class RandomCheckpoint(Checkpoint):
    """Weights that keep activations near unit size, so that attention is sharp and a wrong position shows."""

    random = True

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.config = sizes, config_from_sizes(sizes) | {RANDOM_MARK: True}
        self.width, self.depth, self._shapes = sizes.width, sizes.depth, checkpoint_shapes(sizes)

    def tensor(self, key: str) -> torch.Tensor:
        shape = self._shapes[key]
        count = math.prod(shape)
        # NumPy promises a stable raw bit stream, but not stable distributions.
        bits = np.random.PCG64(zlib.crc32(key.encode())).random_raw(-(-count // 4)).view("<i2")[:count]
        if len(shape) == 1:
            centre, spread = float(key.endswith("weight")), 0.2
        else:
            centre, spread = 0.0, math.sqrt(3 if "embed_tokens" in key else 3 * shape[0] / count)
        values = bits * np.float32(spread / 2**15)
        values += centre
        return torch.from_numpy(values).to(torch.bfloat16).reshape(shape)

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def save(self, folder: Path) -> None:
        """Write it in the hub's layout, a shard a part."""
        folder.mkdir(parents=True, exist_ok=True)
        parts = sorted({key.split(".")[1] for key in self._shapes})
        weight_map: dict[str, str] = {}
        for number, part in enumerate(parts, 1):
            name = f"model-{number:05d}-of-{len(parts):05d}.safetensors"
            keys = [key for key in self._shapes if key.split(".")[1] == part]
            with ThreadPoolExecutor(THREADS) as pool:
                save_file(dict(zip(keys, pool.map(self.tensor, keys), strict=True)), folder / name, {"format": "pt"})
            weight_map |= dict.fromkeys(keys, name)
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))


class FolderCheckpoint(Checkpoint):
    """A folder in the hub's layout. Opening it checks every key and shape from the headers alone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / "config.json"
        if not path.is_file():
            raise EgocacheError(f"{folder}: has no config.json, so it is not a checkpoint in the hub's layout")
        try:
            self.config = config = json.loads(path.read_bytes())
            self.sizes, self.random = sizes_from_config(config), bool(config.get(RANDOM_MARK))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise EgocacheError(f"{path}: is not a Qwen2.5-Omni config that can be run: {cause}") from None
        self.width, self.depth = self.sizes.width, self.sizes.depth
        self._files: dict[str, Path] = {}
        expected = checkpoint_shapes(self.sizes)
        for name in needed_shards(folder, self.sizes):
            for key, shape in hub.read_header(folder / name).items():
                if key.startswith("thinker.") and shape != expected.get(key):
                    wanted = f"the shape {expected[key]}" if key in expected else "no such key"
                    raise EgocacheError(f"{folder / name}: {key} has the shape {shape}; config.json implies {wanted}")
                self._files[key] = folder / name
        if missing := [key for key in needed_shapes(self.sizes) if key not in self._files]:
            raise EgocacheError(f"{folder}: lacks {len(missing)} of the Thinker's weights, first {missing[0]}")

    def tensor(self, key: str) -> torch.Tensor:
        return hub.read_tensor(self._files[key], key)

    def tokenize(self, text: str) -> list[int]:
        if not text:
            return []
        if not any((self.folder / name).is_file() for name in ("vocab.json", "tokenizer.json")):
            raise EgocacheError(f"{self.folder}: --query needs the tokenizer's files ({', '.join(TOKENIZER_FILES)})")
        from transformers import Qwen2Tokenizer

        ids = Qwen2Tokenizer.from_pretrained(self.folder)(text, add_special_tokens=False)["input_ids"]
        if max(ids, default=0) >= FIRST_CONTROL_TOKEN:
            raise EgocacheError(f"--query {text!r}: holds one of the model's control tokens; give plain text")
        return list(ids)


def needed_shards(folder: Path, sizes: Sizes) -> list[str]:
    if not (folder / INDEX).is_file():
        return ["model.safetensors"]
    try:
        weight_map = json.loads((folder / INDEX).read_bytes())["weight_map"]
        return sorted({str(weight_map[key]) for key in needed_shapes(sizes) if key in weight_map})
    except (KeyError, TypeError, ValueError):
        raise EgocacheError(f"{folder / INDEX}: is not a safetensors index") from None


def open_weights(release: Release, folder: str | Path | None) -> Checkpoint:
    assert isinstance(release.sizes, Sizes)
    if folder is None and release.repository is None:
        return RandomCheckpoint(release.sizes)
    if folder is None:
        folder = hub.fetch(release, "config.json").parent
        hub.fetch(release, INDEX)
        for name in (*TOKENIZER_FILES, *needed_shards(folder, release.sizes)):
            hub.fetch(release, name)
    return FolderCheckpoint(Path(folder))

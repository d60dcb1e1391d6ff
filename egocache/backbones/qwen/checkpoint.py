"""Weights by key name: from the hub, from a folder, or from a seed."""

import hashlib
import json
import math
import zlib
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from egocache.backbones import Release
from egocache.backbones.qwen.sizes import UNUSED_KEYS, Sizes, checkpoint_shapes, config_from_sizes, sizes_from_config
from egocache.errors import EgocacheError
from egocache.media.probe import LFS_CAUSE, is_lfs_pointer

INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer_config.json", "vocab.json", "merges.txt")
RANDOM_MARK = "egocache_random_weights"
FIRST_CONTROL_TOKEN = 151643
THREADS = 8


class Checkpoint(ABC):
    sizes: Sizes
    random: bool
    config: dict[str, Any]  # the content of config.json

    @abstractmethod
    def tensor(self, key: str) -> torch.Tensor: ...

    @abstractmethod
    def tokenize(self, text: str) -> list[int]: ...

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
            hashes = list(pool.map(lambda key: _hash_tensor(self.tensor(key)), keys))
        return hashlib.sha256(json.dumps([settings, hashes]).encode()).hexdigest()


def _hash_tensor(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy().data).hexdigest()


def needed_shapes(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    return {key: shape for key, shape in checkpoint_shapes(sizes).items() if key not in UNUSED_KEYS}


class RandomCheckpoint(Checkpoint):
    """Weights that keep activations near unit size, so that attention is sharp and a wrong position shows."""

    random = True

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.config = sizes, config_from_sizes(sizes) | {RANDOM_MARK: True}
        self._shapes = checkpoint_shapes(sizes)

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
        self._files: dict[str, Path] = {}
        expected = checkpoint_shapes(self.sizes)
        for name in needed_shards(folder, self.sizes):
            for key, shape in _read_header(folder / name).items():
                if key.startswith("thinker.") and shape != expected.get(key):
                    wanted = f"the shape {expected[key]}" if key in expected else "no such key"
                    raise EgocacheError(f"{folder / name}: {key} has the shape {shape}; config.json implies {wanted}")
                self._files[key] = folder / name
        if missing := [key for key in needed_shapes(self.sizes) if key not in self._files]:
            raise EgocacheError(f"{folder}: lacks {len(missing)} of the Thinker's weights, first {missing[0]}")

    def tensor(self, key: str) -> torch.Tensor:
        # Opened afresh, so that the pages of a 10-GB mapping don't stay resident.
        with safe_open(self._files[key], "pt") as file:
            return file.get_tensor(key)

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


def _read_header(path: Path) -> dict[str, tuple[int, ...]]:
    if not path.is_file():
        raise EgocacheError(f"{path}: is missing, and holds weights of the Thinker")
    if is_lfs_pointer(path):
        raise EgocacheError(f"{path}: is {LFS_CAUSE}")
    try:
        with safe_open(path, "pt") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise EgocacheError(f"{path}: is truncated or not safetensors: {error}") from None


def open_checkpoint(release: Release, weights: Path | None) -> Checkpoint:
    if weights is not None:
        return FolderCheckpoint(weights)
    return RandomCheckpoint(release.sizes) if release.repository is None else FolderCheckpoint(_download(release))


def _download(release: Release) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch(name: str) -> Path:
        try:
            return Path(hf_hub_download(str(release.repository), name, revision=release.revision))
        # The hub client's errors share no base class, and its HTTP library changes between versions.
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise EgocacheError(
                f"{release.repository}: can't download {name}: {cause}\nWith a copy on disk, give --weights DIR"
            ) from None

    folder = fetch("config.json").parent
    fetch(INDEX)
    for name in (*TOKENIZER_FILES, *needed_shards(folder, release.sizes)):
        fetch(name)
    return folder

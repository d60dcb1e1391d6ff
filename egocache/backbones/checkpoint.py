"""A backbone's weights by key name: from the hub, from a folder, or from a seed."""

import json
import math
import re
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from egocache.backbones.choice import ModelSettings, release_named, release_of
from egocache.backbones.interface import Model, Reference, Weights
from egocache.backbones.rows import Release
from egocache.backbones.transformer.kernel_choice import choose_ops
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.weights import hub
from egocache.backbones.weights.headers import INDEX, needed_shards, read_headers
from egocache.backbones.weights.layout import Layout
from egocache.backbones.weights.lora import PROJECTION, Adapter
from egocache.backbones.weights.tokenizer import TOKENIZER_FILES, tokenize
from egocache.errors import EgocacheError
from egocache.files.hashes import digest, hash_bytes

# What the audit's reference reads, where the checkpoint has them.
PROCESSOR_FILES = (*TOKENIZER_FILES, "chat_template.json", "preprocessor_config.json")
RANDOM_MARK = "egocache_random_weights"


class Checkpoint(Weights):
    """The weights of a backbone, which runs on our own layers."""

    def __init__(self, sizes: Layout, config: dict[str, Any]) -> None:
        self.sizes = sizes
        self.config = config
        self.shapes = sizes.shapes()
        self.width = sizes.width
        self.depth = sizes.depth
        self.random = bool(config.get(RANDOM_MARK))
        self.adapter: Adapter | None = None
        self._digests: dict[str, str] = {}  # of the parts that were hashed so far

    @abstractmethod
    def tensor(self, key: str) -> torch.Tensor: ...

    def merged(self, key: str) -> torch.Tensor:
        """One weight in float32, with the adapter's change added."""
        weight = self.tensor(key).float()
        found = re.fullmatch(PROJECTION.format(layers=r"\d+") + ".weight", key)
        if not (self.adapter and found):
            return weight
        pair = self.adapter.low_rank.pairs.get((int(found[1]), found[2]))
        if pair is None:
            return weight
        down, up = pair
        return weight + self.adapter.low_rank.scale * up @ down

    def has_files(self, *patterns: str) -> bool:
        return self.folder is not None and all(any(self.folder.glob(pattern)) for pattern in patterns)

    def choose_ops(self, device: torch.device, dtype: torch.dtype, plain: bool) -> Ops:
        return choose_ops(device, dtype, self.sizes, plain)

    def load(
        self, ops: Ops, streams: Collection[str], video: bool, query: str = "", loader: Callable[..., Loader] = Loader
    ) -> Model:
        parts = self.sizes.needed_parts(streams, video)
        load = partial(loader, self, ops)
        return resolve_name(self.sizes.model)(self.sizes, ops, parts, self.tokenize(query), load)

    def _reference(self, device: torch.device) -> Reference:
        return resolve_name(self.sizes.reference)(self, device)

    def identities(self, streams: Collection[str]) -> dict[str, dict[str, Any]]:
        parts = self._digests
        parts |= {part: self._digest(part) for part in self.sizes.needed_parts(streams) - parts.keys()}
        found: dict[str, dict[str, Any]] = {
            stream: {"weights": digest([parts[part] for part in self.sizes.stream_parts[stream]])[:32]}
            for stream in streams
        }
        if self.adapter and "global" in found:
            if self.adapter.base not in (None, found["global"]["weights"]):
                raise EgocacheError(f"{self.adapter.folder}: was trained on top of other weights than these")
            found["global"] |= {"adapter": self.adapter.digest, "adapter_saw": self.adapter.saw}
        return found

    def _digest(self, part: str) -> str:
        """A hash of one part's weights and arithmetic, however its files are named or sharded."""
        keys = sorted(key for key in self.sizes.needed_shapes() if key.startswith(f"{self.sizes.prefix}{part}."))
        # Not `digest`, whose JSON has no spaces: stored ids depend on this spelling.
        return hash_bytes(json.dumps([self.sizes.arithmetic(part), self._hashes(keys)]).encode())

    def _hashes(self, keys: Sequence[str]) -> list[str]:
        with ThreadPoolExecutor(hub.THREADS) as pool:
            return list(pool.map(lambda key: hub.hash_tensor(self.tensor(key)), keys))


class RandomCheckpoint(Checkpoint):
    """Weights that keep activations near unit size, so that attention is sharp and a wrong position shows."""

    def __init__(self, sizes: Layout) -> None:
        super().__init__(sizes, sizes.config() | {RANDOM_MARK: True})

    def tensor(self, key: str) -> torch.Tensor:
        shape = self.shapes[key]
        count = math.prod(shape)
        # NumPy promises a stable raw bit stream, but not stable distributions.
        bits = np.random.PCG64(zlib.crc32(key.encode())).random_raw(-(-count // 4)).view("<i2")[:count]
        if len(shape) == 1:
            centre = float(key.endswith("weight"))
            spread = 0.2
        else:
            centre = 0.0
            spread = math.sqrt(3 if "embed_tokens" in key else 3 * shape[0] / count)
        values = bits * np.float32(spread / 2**15)
        values += centre
        return torch.from_numpy(values).to(torch.bfloat16).reshape(shape)

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def save(self, folder: Path) -> None:
        """Write it in the hub's layout, a shard a part."""
        folder.mkdir(parents=True, exist_ok=True)
        part_of = {key: key.removeprefix(self.sizes.prefix).partition(".")[0] for key in self.shapes}
        parts = sorted(set(part_of.values()))
        weight_map: dict[str, str] = {}
        for number, part in enumerate(parts, 1):
            name = f"model-{number:05d}-of-{len(parts):05d}.safetensors"
            keys = [key for key in self.shapes if part_of[key] == part]
            with ThreadPoolExecutor(hub.THREADS) as pool:
                save_file(dict(zip(keys, pool.map(self.tensor, keys), strict=True)), folder / name, {"format": "pt"})
            weight_map |= dict.fromkeys(keys, name)
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))


class FolderCheckpoint(Checkpoint):
    """A folder in the hub's layout. Opening it checks every key and shape from the headers alone."""

    folder: Path

    def __init__(self, folder: Path, kind: type[Layout]) -> None:
        headers = read_headers(folder, kind)
        super().__init__(headers.sizes, headers.config)
        self.folder = folder
        self._places = headers.places

    def tensor(self, key: str) -> torch.Tensor:
        return hub.read_tensor(*self._places[key])

    def _hashes(self, keys: Sequence[str]) -> list[str]:
        places = [self._places[key] for key in keys]
        by_file = {
            path: hub.hash_tensors(path, [saved for file, saved in places if file == path])
            for path in dict.fromkeys(path for path, _ in places)
        }
        return [by_file[path][saved] for path, saved in places]

    def tokenize(self, text: str) -> list[int]:
        return tokenize(self.folder, text)


def _download(release: Release, needs_tokenizer: bool) -> Path:
    assert isinstance(release.sizes, Layout)
    folder = hub.fetch(release, "config.json").parent
    hub.fetch(release, INDEX)
    names = needed_shards(folder, release.sizes)
    if needs_tokenizer:
        names = [*TOKENIZER_FILES, *names]
    for name in names:
        hub.fetch(release, name)
    for name in PROCESSOR_FILES:
        with suppress(hub.AbsentError):
            hub.fetch(release, name, optional=True)
    return folder


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    release = release_of(settings)
    assert isinstance(release.sizes, Layout)
    folder = settings.weights
    if folder is None and release.repository:
        folder = _download(release, needs_tokenizer=bool(settings.query))
    checkpoint = FolderCheckpoint(Path(folder), type(release.sizes)) if folder else RandomCheckpoint(release.sizes)
    if settings.adapter is not None:
        checkpoint.adapter = Adapter(Path(settings.adapter))
        checkpoint.adapter.require_fit(checkpoint.sizes.text)
    checkpoint.tokenize(settings.query)  # a query that can't be used is refused before any work
    return checkpoint


def write_random_weights(backbone: str, folder: str | Path) -> None:
    """A checkpoint of a backbone's real sizes and layout, for benchmarks. It is marked as random."""
    sizes = release_named("backbone", backbone).sizes
    assert isinstance(sizes, Layout)
    if Path(folder).exists() and any(Path(folder).iterdir()):
        raise EgocacheError(f"{folder}: is not empty")
    RandomCheckpoint(sizes).save(Path(folder))

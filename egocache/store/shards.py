"""Reads and writes Zarr v3 shards directly, several times faster than zarr's general code.

Only the one codec chain that we write is accepted, so a cache can't name code to run.
"""

import io
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

import google_crc32c
import numpy as np

from egocache.files.validation import Malformed, entry, parse_json
from egocache.store.format import shard_file

INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *INTEGERS, "float16", "float32", "float64")
CHECKSUM_BYTES = 4
FILL_VALUES = {"f": np.nan, "i": -1, "b": False}  # plain zarr reads a missing shard as these, so none looks like data


@dataclass(frozen=True)
class ShardedArray:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    shard_rows: int
    chunk_rows: int

    @classmethod
    def parse(cls, name: str, metadata: bytes) -> "ShardedArray":
        """Raises `Malformed` on metadata that we would not have written."""
        content = parse_json(metadata)
        (codec,) = entry(content, "codecs", tuple[dict])
        sharding = entry(codec, "configuration")
        grid = entry(entry(content, "chunk_grid"), "configuration")
        shape = entry(content, "shape", list[int])
        shard = entry(grid, "chunk_shape", list[int])
        chunk = entry(sharding, "chunk_shape", list[int])
        chains = [[link.get("name") for link in entry(sharding, key, list[dict])] for key in ("codecs", "index_codecs")]
        if (
            chains != [["bytes", "crc32c"]] * 2
            or codec.get("name") != "sharding_indexed"
            or content.get("storage_transformers")
            or content.get("data_type") not in DTYPES
            or min(min(sizes, default=0) for sizes in (shape, shard, chunk)) < 1
            or not shape[1:] == shard[1:] == chunk[1:]
            or shard[0] % chunk[0]
        ):
            raise Malformed("an unknown dtype, codec or chunking")
        return cls(name, tuple(shape), np.dtype(content["data_type"]).newbyteorder("<"), shard[0], chunk[0])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def encode(self, shard: int, rows: np.ndarray) -> memoryview:
        """A shard's file: its chunks, then the offset and size of each. A checksum follows every part."""
        count = min(self.shard_rows, self.shape[0] - shard * self.shard_rows)
        padded = np.full((count + -count % self.chunk_rows, *self.shape[1:]), FILL_VALUES[self.dtype.kind], self.dtype)
        padded[:count] = rows
        chunks = padded.view(np.uint8).reshape(-1, self.chunk_rows * self.row_bytes)
        size = chunks.shape[1] + CHECKSUM_BYTES
        index = np.full((self.shard_rows // self.chunk_rows, 2), -1, "<i8")
        index[: len(chunks)] = [(number * size, size) for number in range(len(chunks))]
        pieces = []
        for part in (*chunks, index.view(np.uint8).ravel()):
            checksum = np.array([google_crc32c.value(part)], "<u4")
            pieces += [part, checksum.view(np.uint8)]
        return np.concatenate(pieces).data

    def file(self, shard: int) -> str:
        return shard_file(self.name, shard, len(self.shape))

    def shards(self, start: int, stop: int) -> range:
        return range(start // self.shard_rows, -(-stop // self.shard_rows))

    def read(self, start: int, stop: int, open_shard: Callable[[str], AbstractContextManager[BinaryIO]]) -> np.ndarray:
        """A failed checksum raises `Malformed` while its file is open."""
        chunk_bytes = self.chunk_rows * self.row_bytes
        chunks = range(start // self.chunk_rows, -(-stop // self.chunk_rows))
        per_shard = self.shard_rows // self.chunk_rows
        index_bytes = 16 * per_shard + CHECKSUM_BYTES  # two 8-byte numbers for each chunk
        out = np.empty((len(chunks), chunk_bytes), np.uint8)
        for shard in self.shards(start, stop):
            with open_shard(self.file(shard)) as file:
                length = file.seek(0, io.SEEK_END)
                file.seek(max(0, length - index_bytes))
                index = file.read()
                _check(index[:-CHECKSUM_BYTES], index[-CHECKSUM_BYTES:], len(index) == index_bytes)
                places = np.frombuffer(index, "<i8", 2 * per_shard).reshape(-1, 2).tolist()
                for chunk in range(max(chunks.start, shard * per_shard), min(chunks.stop, (shard + 1) * per_shard)):
                    offset, size = places[chunk % per_shard]
                    target = out[chunk - chunks.start]
                    file.seek(min(max(0, offset), length))
                    file.readinto(target.data)  # type: ignore[attr-defined]
                    _check(target, file.read(CHECKSUM_BYTES), size == chunk_bytes + CHECKSUM_BYTES)
        skipped = chunks.start * self.chunk_rows
        return out.view(self.dtype).reshape(-1, *self.shape[1:])[start - skipped : stop - skipped]


def _check(data: bytes | np.ndarray, checksum: bytes, right_size: bool) -> None:
    if not right_size or google_crc32c.value(data).to_bytes(CHECKSUM_BYTES, "little") != checksum:
        raise Malformed("fails its checksum")

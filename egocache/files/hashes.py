"""Hashes of files and of plain values. Caches and runs store these, so their definitions must never change."""

import hashlib
import json
from pathlib import Path
from typing import Any

SAMPLED_BYTES = 2**16


def hash_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_if_present(path: Path) -> str | None:
    return hash_file(path) if path.is_file() else None


def fingerprint(path: Path) -> str:
    """A quick hash of the start of each quarter of a file. Files that share it may still differ."""
    size = path.stat().st_size
    samples = hashlib.sha256()
    with path.open("rb") as file:
        for quarter in range(4):
            file.seek(quarter * size // 4)
            samples.update(file.read(SAMPLED_BYTES))
    return samples.hexdigest()[:16]


def digest(value: Any) -> str:
    """The hash of a value's JSON, with sorted keys and no spaces."""
    return hash_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())

"""Hashes of files and of plain values. Caches and runs store these, so their definitions must never change."""

import hashlib
import json
from pathlib import Path
from typing import Any


def hash_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """The hash of a value's JSON, with sorted keys and no spaces."""
    return hash_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())

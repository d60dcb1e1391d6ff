"""Holds a recording's files to the sizes and hashes that its recording.json lists."""

import hashlib
from collections.abc import Callable

from egocache.errors import EgocacheError
from egocache.files.hashes import hash_bytes
from egocache.store.folders import DamageError, Folder
from egocache.store.metadata import Record


def listed_size(folder: Folder, record: Record, name: str) -> int:
    if name not in record["files"]:
        raise EgocacheError(f"{folder / name}: was never finished; run the same `egocache extract` again")
    return record["files"][name]["size"]


def check_size(where: Folder, found: int, listed: int) -> None:
    if found != listed:
        raise DamageError(where, f"is truncated: {found} of {listed} bytes" if found < listed else "has grown")


def file_entry(data: bytes | memoryview) -> Record:
    return {"size": len(data), "sha256": hash_bytes(data)}


def read_listed(folder: Folder, record: Record, name: str) -> bytes:
    """A file's content, once it has matched its recorded size and hash."""
    pieces: list[bytes] = []
    check_listed(folder, record, name, pieces.append)
    return b"".join(pieces)


def damage_to(folder: Folder, record: Record, name: str) -> str | None:
    """How a listed file fails its recorded size or hash. None if it doesn't."""
    try:
        check_listed(folder, record, name)
    except DamageError as error:
        return error.problem
    return None


def check_listed(folder: Folder, record: Record, name: str, keep: Callable[[bytes], None] | None = None) -> None:
    """Hold a file to its recorded size and hash, a piece at a time."""
    size = listed_size(folder, record, name)
    found = 0
    hasher = hashlib.sha256()
    try:
        with folder.open(name) as file:
            while found <= size and (piece := file.read(2**20)):
                hasher.update(piece)
                found += len(piece)
                if keep:
                    keep(piece)
    except FileNotFoundError:
        raise DamageError(folder / name, "is missing") from None
    check_size(folder / name, found, size)
    if hasher.hexdigest() != record["files"][name]["sha256"]:
        raise DamageError(folder / name, "doesn't match its recorded hash")

"""WAV, AIFF and AVI files held to the lengths in their headers, which FFmpeg takes on trust."""

import struct
from pathlib import Path
from typing import Literal

from egocache.recordings import MediaError

BYTE_ORDERS: dict[str, Literal["little", "big"]] = {"wav": "little", "aiff": "big"}


def refuse_cut_riff(path: Path) -> None:
    """FFmpeg shortens a cut WAV or AVI in silence, which would shift every file placed after it."""
    size, position = path.stat().st_size, 0
    with path.open("rb") as file:
        # A large AVI is a row of RIFF chunks. A large WAV is an RF64, whose length comes later in the header.
        while len(header := file.read(28)) == 28 and header.startswith((b"RIFF", b"RF64")):
            kind, short, long = struct.unpack("<4sI12xQ", header)
            declared = long if kind == b"RF64" else short
            if not declared or (kind == b"RIFF" and declared >= 0x7FFF0000):  # written to a pipe
                return
            if position + declared > size:
                raise MediaError(f"{path}: is truncated: {size} of {position + declared + 8} bytes")
            position = file.seek(position + 8 + declared + declared % 2)


def bytes_unaccounted_for(path: Path, kind: str, sound_end: int) -> int:
    """How many follow the declared sound and are no chunk, tag or padding.

    A recorder that loses power leaves a header that it last updated long before.
    """
    size, position = path.stat().st_size, sound_end + sound_end % 2
    with path.open("rb") as file:
        while file.seek(position) + 8 <= size:
            name, length = file.read(4), int.from_bytes(file.read(4), BYTE_ORDERS[kind])
            if name.startswith(b"ID3"):
                return 0
            is_chunk = name.replace(b" ", b"").replace(b"_", b"").isalnum() and name not in (b"RIFF", b"FORM")
            if not is_chunk or position + 8 + length > size:
                file.seek(position)
                return size - position if any(part.strip(b"\0") for part in iter(lambda: file.read(2**20), b"")) else 0
            position += 8 + length + length % 2
    return 0

"""Decoded blocks in a temporary file, for a reader that takes a long recording's minutes in any order."""

import pickle
import shutil
import tempfile
import threading
from collections.abc import Generator, Iterable
from dataclasses import replace

import numpy as np

from egocache import plan
from egocache.media.blocks import Block
from egocache.recordings import Recording

# Reaching a place in a file means reading it from its start. Up to this length, that is quicker than the model.
LONG_SECONDS = 360
DISK_SHARE = 0.5  # of the free space in the temporary folder


def has_long_file(recording: Recording) -> bool:
    return any(source.end - source.start > LONG_SECONDS for source in (*recording.audio, *recording.video))


def spooled_bytes(recording: Recording, frame_size: tuple[int, int] | None) -> int:
    height, width = frame_size or (0, 0)
    sound_bytes = 4 * plan.BLOCK_SAMPLES * recording.channel_count
    frame_bytes = plan.BLOCK_SLOTS * height * width * 3
    return plan.count_blocks(recording.cutoffs) * (sound_bytes + frame_bytes)


def free_room() -> float:
    return DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free


class Spool:
    """The file has no name, so it goes when the process does, and nothing else can write to it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._places: dict[str, list[int]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def add(self, name: str, blocks: Iterable[Block]) -> None:
        """Store all of a recording's blocks. Nothing may be read until every recording is added."""
        places = self._places[name] = []
        for block in blocks:
            places.append(self._file.tell())
            pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)

    def read(self, name: str, blocks: range, earshot: int) -> Generator[Block, None, None]:
        """The same blocks as `read_blocks` gives."""
        before = [self._load(name, index).samples for index in range(max(0, blocks.start - earshot), blocks.start)]
        yield replace(self._load(name, blocks.start), earlier=np.concatenate(before) if before else None)
        yield from (self._load(name, index) for index in blocks[1:])

    def _load(self, name: str, index: int) -> Block:
        with self._lock:
            self._file.seek(self._places[name][index])
            return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()

"""Taking a recording: its lock, what is left to do in it, and its media decoding ahead of the model."""

import itertools
import os
from collections.abc import Callable, Collection, Generator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from egocache import plan
from egocache.errors import EgocacheError
from egocache.features.identity import Grid, can_pool, is_custom, layouts
from egocache.media.blocks import Block, read_blocks
from egocache.media.decoders import Decoders
from egocache.media.prefetch import Background
from egocache.media.video import is_large
from egocache.recordings import Recording
from egocache.settings import Settings, earshot_of, frame_size_of
from egocache.store.files import Lock
from egocache.store.folders import DamageError, LocalFolder
from egocache.store.format import CACHE_FILE, SHARD_BLOCKS, Stream
from egocache.store.metadata import read_index, read_record
from egocache.store.writer import RecordingWriter


@dataclass(frozen=True)
class ShardRun:
    """Consecutive missing shards, and the blocks before them that give their context."""

    lead_in: range
    shards: list[int]


@dataclass(frozen=True)
class Missing:
    """What is still missing in one recording."""

    writer: RecordingWriter
    streams: list[str]  # that need the model
    stretches: list[ShardRun]
    pool_again: list[int]  # shards of `people` to make from stored tokens


def shard_blocks(shard: int, recording: Recording) -> range:
    return range(shard * SHARD_BLOCKS, min((shard + 1) * SHARD_BLOCKS, plan.count_blocks(recording.cutoffs)))


def _current_streams(root: Path) -> Mapping[str, Stream]:
    """Another command may add a stream meanwhile. cache.json is long, so it is parsed only when it has changed."""
    with (root / CACHE_FILE).open("rb") as file:  # NFS may answer from memory about a file that isn't open
        stat = os.fstat(file.fileno())
    return _parsed_streams(root.absolute(), (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(maxsize=1)
def _parsed_streams(root: Path, _version: tuple[int, ...]) -> Mapping[str, Stream]:
    return read_index(LocalFolder(root)).streams


@dataclass
class Claim:
    """Locks a recording and starts to decode it in the background. Whoever does the last write releases the lock."""

    root: Path
    recording: Recording
    lock: Lock
    settings: Settings
    all_streams: Collection[str]
    lead_in: Callable[[int], int]
    decoders: Decoders
    grid: Grid | None  # where this pass has a custom encoder to measure it on

    def __post_init__(self) -> None:
        self.todo: Future[Missing | None] = Future()  # None where another process holds the recording
        ahead = 2 if is_large(frame_size_of(self.settings, self.recording.picture)) else SHARD_BLOCKS
        self.blocks = Background(self._decode(self.decoders.next_in_line()), ahead)

    def close(self) -> None:
        self.blocks.close()

    def _decode(self, place: int) -> Generator[Block, None, None]:
        try:
            self.todo.set_result(todo := self._take())
        except Exception as error:
            self.todo.set_exception(error)
            return
        if todo is None:
            return
        size = frame_size_of(self.settings, self.recording.picture) if todo.streams != ["audio"] else None
        sound = "global" in todo.streams or "audio" in todo.streams
        for stretch in todo.stretches:
            blocks = range(stretch.lead_in.start, shard_blocks(stretch.shards[-1], self.recording).stop)
            yield from read_blocks(self.recording, blocks, size, self.decoders, place, sound, earshot_of(self.settings))

    def _grid(self, streams: Mapping[str, Stream]) -> Grid | None:
        """The grid of a custom encoder's `visual` stream: as measured in its own pass, and else as it was stored."""
        if not ("visual" in streams and is_custom(streams["visual"].settings) and self.recording.picture):
            return None
        record = None
        with suppress(DamageError):
            record = read_record(LocalFolder(self.root), self.recording.id, streams)
        stored = record["streams"].get("visual", {}).get("grid") if record else None
        if "visual" not in self.settings.streams:
            return stored and (stored[0], stored[1])
        if record and stored and record["picture"] == list(self.recording.picture) and tuple(stored) != self.grid:
            raise EgocacheError(
                f"{self.root}: holds a grid of {stored[0]} x {stored[1]} for {self.recording.id}, and "
                f"{streams['visual'].backbone} now gives another; choose another folder for the cache"
            )
        return self.grid

    def _take(self) -> Missing | None:
        if not self.lock.take():
            return None
        streams = _current_streams(self.root)
        grid = self._grid(streams)
        arrays = {
            name: layouts(name, stream.backbone, stream.settings, stream.width, self.recording, grid)
            for name, stream in streams.items()
        }
        wanted = self.settings.streams
        writer = RecordingWriter(self.root, self.recording, streams, arrays, wanted, self.all_streams, grid)
        missing = {name: writer.missing_shards(name) for name in self.settings.streams}
        from_tokens = writer.stored().is_finished("visual") and can_pool(streams)
        pool_again = missing.pop("people", []) if from_tokens else []
        stretches = []
        shards = sorted({shard for shards in missing.values() for shard in shards})
        for _, run in itertools.groupby(shards, lambda shard: shard - shards.index(shard)):
            consecutive = list(run)
            first = consecutive[0] * SHARD_BLOCKS
            stretches.append(ShardRun(range(self.lead_in(first), first), consecutive))
        # Streams share batches, so mending one to the bit takes the others too. Adding one doesn't.
        mending = any(shards and writer.is_begun(name) for name, shards in missing.items())
        return Missing(writer, [name for name in missing if missing[name] or mending], stretches, pool_again)

"""Taking a recording: its lock, what is left to do in it, and its media decoding ahead of the model."""

import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from egocache import plan
from egocache.extraction.opening import open_writer
from egocache.extraction.passes import ModelWork, Output
from egocache.features.identity import can_pool
from egocache.files.locks import Lock
from egocache.media.blocks import Block, read_blocks
from egocache.media.decoders import Decoders
from egocache.media.prefetch import Background
from egocache.media.video import is_large
from egocache.recordings import Recording
from egocache.settings import earshot_of, frame_size_of
from egocache.store.format import SHARD_BLOCKS
from egocache.store.writer import RecordingWriter


@dataclass(frozen=True)
class ShardRun:
    """Consecutive missing shards, and the blocks before them that give their context."""

    lead_in: range
    shards: list[int]


@dataclass(frozen=True)
class Gap:
    """What one output still lacks in one recording."""

    model: int  # its place in the pass
    output: Output
    writer: RecordingWriter
    streams: list[str]  # that need the model
    shards: list[int]  # in which they do
    pool_again: list[int]  # shards of `people` to make from stored tokens


@dataclass(frozen=True)
class Missing:
    """What is still missing in one recording, in any of the caches."""

    gaps: list[Gap]
    stretches: list[ShardRun]
    sizes: dict[int, tuple[int, int] | None]  # of the frames, for each model that has to run


def shard_blocks(shard: int, recording: Recording) -> range:
    return range(shard * SHARD_BLOCKS, min((shard + 1) * SHARD_BLOCKS, plan.count_blocks(recording.cutoffs)))


@dataclass
class Claim:
    """Locks a recording in every cache, and starts to decode it. Whoever does the last write calls `release`."""

    recording: Recording
    locks: Mapping[Path, Lock]  # by cache
    models: Sequence[ModelWork]
    lead_in: Callable[[int], int]
    decoders: Decoders

    def __post_init__(self) -> None:
        self.todo: Future[Missing | None] = Future()  # None where another process holds the recording
        sizes = [size for each in self.models if (size := frame_size_of(each.settings, self.recording.picture))]
        self.blocks = Background(self._decode(self.decoders.next_in_line()), 2 if is_large(sizes) else SHARD_BLOCKS)

    def close(self) -> None:
        self.blocks.close()

    def release(self) -> None:
        for each in self.locks.values():
            each.release()

    def _decode(self, place: int) -> Generator[Block, None, None]:
        try:
            self.todo.set_result(todo := self._take())
        except Exception as error:
            self.todo.set_exception(error)
            return
        if todo is None:
            return
        sound = any(name in gap.streams for gap in todo.gaps for name in ("global", "audio"))
        earshot, sizes = max(earshot_of(each.settings) for each in self.models), list(filter(None, todo.sizes.values()))
        for stretch in todo.stretches:
            blocks = range(stretch.lead_in.start, shard_blocks(stretch.shards[-1], self.recording).stop)
            yield from read_blocks(self.recording, blocks, None, self.decoders, place, sound, earshot, sizes)

    def _take(self) -> Missing | None:
        # Every process takes them in the same order, so two can't each hold what the other waits for.
        if not all(self.locks[root].take() for root in sorted(self.locks, key=Path.resolve)):
            self.release()
            return None
        gaps = [gap for root in self.locks for gap in self._gaps_in(root)]
        stretches, shards = [], sorted({shard for gap in gaps for shard in gap.shards})
        for _, run in itertools.groupby(shards, lambda shard: shard - shards.index(shard)):
            consecutive = list(run)
            first = consecutive[0] * SHARD_BLOCKS
            stretches.append(ShardRun(range(self.lead_in(first), first), consecutive))
        seeing, picture = {gap.model for gap in gaps if set(gap.streams) - {"audio"}}, self.recording.picture
        running = sorted({gap.model for gap in gaps if gap.shards})
        sizes = {n: frame_size_of(self.models[n].settings, picture) if n in seeing else None for n in running}
        return Missing(gaps, stretches, sizes)

    def _gaps_in(self, root: Path) -> list[Gap]:
        outputs = [(n, each) for n, model in enumerate(self.models) for each in model.outputs if each.root == root]
        wanted = [name for _, each in outputs for name in each.settings.streams]
        maker = next((self.models[n] for n, each in outputs if "visual" in each.settings.streams), None)
        writer = open_writer(root, self.recording, wanted, outputs[0][1].all_streams, maker)
        from_tokens, gaps = writer.stored().is_finished("visual") and can_pool(writer.streams), []
        for number, output in outputs:
            missing = {name: writer.missing_shards(name) for name in output.settings.streams}
            pool_again = missing.pop("people", []) if from_tokens else []
            # Streams share batches, so mending one to the bit takes the others too. Adding one doesn't.
            mending = any(shards and writer.is_begun(name) for name, shards in missing.items())
            needed, shards = [name for name in missing if missing[name] or mending], set().union(*missing.values())
            gaps.append(Gap(number, output, writer, needed, sorted(shards), pool_again))
        return gaps

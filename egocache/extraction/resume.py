"""Taking a recording: its lock, what is left to do in it, and its media decoding ahead of the model."""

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
class Stretch:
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

    @property
    def global_name(self) -> str:
        """What its `global` array is called among the model's arrays, since each cache has its own."""
        return f"global of {self.output.root}"


@dataclass(frozen=True)
class Missing:
    """What is still missing in one recording, in any of the caches."""

    gaps: list[Gap]
    stretches: list[Stretch]
    sizes: dict[int, tuple[int, int] | None]  # of the frames, for each model that has to run

    @property
    def models(self) -> list[int]:
        """The models that have to run, by their place in the pass."""
        return list(self.sizes)


def shard_blocks(shard: int, recording: Recording) -> range:
    start = shard * SHARD_BLOCKS
    return range(start, min(start + SHARD_BLOCKS, plan.count_blocks(recording.cutoffs)))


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
        sizes = [frame_size_of(model.settings, self.recording.picture) for model in self.models]
        blocks_ahead = 2 if is_large([size for size in sizes if size]) else SHARD_BLOCKS
        self.blocks = Background(self._decode(self.decoders.next_in_line()), blocks_ahead)

    def close(self) -> None:
        self.blocks.close()

    def release(self) -> None:
        for lock in self.locks.values():
            lock.release()

    def _decode(self, place: int) -> Generator[Block, None, None]:
        try:
            todo = self._take()
        except Exception as error:
            self.todo.set_exception(error)
            return
        self.todo.set_result(todo)
        if todo is None:
            return
        sound = any(name in gap.streams for gap in todo.gaps for name in ("global", "audio"))
        earshot = max(earshot_of(model.settings) for model in self.models)
        sizes = [size for size in todo.sizes.values() if size]
        # No one frame size is given, because each model takes its own with `Block.at_size`.
        for stretch in todo.stretches:
            stop = shard_blocks(stretch.shards[-1], self.recording).stop
            blocks = range(stretch.lead_in.start, stop)
            yield from read_blocks(self.recording, blocks, None, self.decoders, place, sound, earshot, sizes)

    def _take(self) -> Missing | None:
        # Every process takes them in the same order, so two can't each hold what the other waits for.
        if not all(self.locks[root].take() for root in sorted(self.locks, key=Path.resolve)):
            self.release()
            return None
        gaps = [gap for root in self.locks for gap in self._gaps_in(root)]
        return Missing(gaps, self._stretches(gaps), self._frame_sizes(gaps))

    def _stretches(self, gaps: Sequence[Gap]) -> list[Stretch]:
        stretches: list[Stretch] = []
        for shard in sorted({shard for gap in gaps for shard in gap.shards}):
            if stretches and stretches[-1].shards[-1] == shard - 1:
                stretches[-1].shards.append(shard)
            else:
                first_block = shard * SHARD_BLOCKS
                stretches.append(Stretch(range(self.lead_in(first_block), first_block), [shard]))
        return stretches

    def _frame_sizes(self, gaps: Sequence[Gap]) -> dict[int, tuple[int, int] | None]:
        running = sorted({gap.model for gap in gaps if gap.shards})
        seeing = {gap.model for gap in gaps if set(gap.streams) - {"audio"}}
        return {
            model: frame_size_of(self.models[model].settings, self.recording.picture) if model in seeing else None
            for model in running
        }

    def _gaps_in(self, root: Path) -> list[Gap]:
        outputs: dict[int, Output] = {}  # by the model's place in the pass
        grid_of = None
        for number, model in enumerate(self.models):
            for output in model.outputs:
                if output.root == root:
                    outputs[number] = output
                    if "visual" in output.settings.streams:
                        grid_of = model.checkpoint.grid
        wanted = [name for output in outputs.values() for name in output.settings.streams]
        remade = next(iter(outputs.values())).all_streams
        writer = open_writer(root, self.recording, wanted, remade, grid_of)
        has_tokens = writer.stored().is_finished("visual") and can_pool(writer.streams)
        return [_gap(number, output, writer, has_tokens) for number, output in outputs.items()]


def _gap(model: int, output: Output, writer: RecordingWriter, has_tokens: bool) -> Gap:
    """With `has_tokens`, `people` can be pooled from the stored `visual`, and needs no model."""
    missing = {name: writer.missing_shards(name) for name in output.settings.streams}
    pool_again = missing.pop("people", []) if has_tokens else []
    # Rounding depends on which streams share a batch. So a stream that was begun goes on beside the same streams,
    # and gets the same bits as in an unbroken run. A new stream runs alone.
    is_resumed = any(shards and writer.is_begun(name) for name, shards in missing.items())
    streams = [name for name in missing if missing[name] or is_resumed]
    shards = sorted(set().union(*missing.values()))
    return Gap(model, output, writer, streams, shards, pool_again)

"""Blocks through the model in batches that fit the device, and their rows back to the host without a stall."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.choice import release_of
from egocache.errors import EgocacheError, log
from egocache.features.featurizer import Featurizer, History
from egocache.features.placement import BATCH_SIZES
from egocache.media.blocks import Block
from egocache.settings import Settings
from egocache.store.format import SHARD_BLOCKS
from egocache.terminal.wording import counted

TensorsByModel = Mapping[int, Mapping[str, Tensor]]  # by the model's place in the pass, and then by the array's name


class PendingRows:
    """A batch's features on their way to the host."""

    def __init__(self, tensors: TensorsByModel) -> None:
        self._tensors = {
            model: {name: _start_copy(name, tensor) for name, tensor in arrays.items()}
            for model, arrays in tensors.items()
        }
        self._copied = None
        if any(tensor.is_cuda for arrays in tensors.values() for tensor in arrays.values()):
            self._copied = torch.cuda.Event(blocking=True)
            self._copied.record()

    def wait(self, model: int) -> dict[str, np.ndarray]:
        """One model's rows, by the array's name."""
        if self._copied is not None:
            self._copied.synchronize()
        return {name: tensor.numpy() for name, tensor in self._tensors[model].items()}


def _start_copy(array: str, rows: Tensor) -> Tensor:
    if array == "visual":  # by far the largest, and stored as float16
        rows = rows.to(torch.float16)
    return rows.to("cpu", non_blocking=rows.is_cuda)


class Featurizers:
    """Several models over the same blocks, each at its own frame size. They are keyed by their place in the pass."""

    def __init__(self, featurizers: Mapping[int, Featurizer], sizes: Mapping[int, tuple[int, int] | None]) -> None:
        self._featurizers = featurizers
        self._sizes = sizes

    @property
    def history(self) -> list[History]:
        return [featurizer.history for featurizer in self._featurizers.values()]

    @history.setter
    def history(self, histories: Sequence[History]) -> None:
        for featurizer, history in zip(self._featurizers.values(), histories, strict=True):
            featurizer.history = history

    def __call__(self, blocks: Sequence[Block], context_only: bool = False) -> TensorsByModel:
        rows = {}
        for model, featurize in self._featurizers.items():
            resized = [block.at_size(self._sizes[model]) for block in blocks]
            rows[model] = featurize(resized, context_only)
        return rows


class Batcher:
    """Batches are aligned within a shard, so a resumed run repeats the shapes, and so the bits, of an unbroken one."""

    def __init__(self, settings: Settings, size: int) -> None:
        self.size = size
        self._context = settings.context
        architecture = release_of(settings).architecture
        self._unit = architecture.unit
        self._has_state = architecture.has_state

    def lead_in(self, block: int) -> int:
        """Where to start decoding so that `block` has its context."""
        if self._has_state:  # it is never stored, so it is made again from the recording's start
            return 0
        first_cutoff = block * plan.BLOCK_STEPS + 1
        window_start = plan.first_step(first_cutoff, self._context, self._unit)
        # The local streams look back a second, so they need the block before even where the window doesn't.
        needed = max(0, min(block - 1, window_start // plan.BLOCK_STEPS))
        blocks_into_batch = needed % SHARD_BLOCKS % self.size
        return needed - blocks_into_batch

    def run(
        self, featurize: Featurizers, blocks: Iterator[Block], span: range, context_only: bool = False
    ) -> Iterator[tuple[int, PendingRows]]:
        """Take the blocks of `span`. Yields each batch's count of cutoffs and its rows."""
        waiting: list[Block] = []
        start = span.start
        while start < span.stop:
            count = min(self.size, span.stop - start, SHARD_BLOCKS - start % SHARD_BLOCKS)
            waiting += itertools.islice(blocks, max(0, count - len(waiting)))
            rows = None
            history = featurize.history
            # Shrink outside the handler, whose traceback would keep the failed batch in memory.
            with contextlib.suppress(torch.OutOfMemoryError):
                rows = PendingRows(featurize(waiting[:count], context_only))
            if rows is None:
                featurize.history = history
                self._shrink(count)
                continue
            cutoffs = waiting[count - 1].stop - start * plan.BLOCK_STEPS
            yield cutoffs, rows
            start += count
            waiting = waiting[count:]

    def _shrink(self, failed: int) -> None:
        if self._has_state:  # it may have heard a part of the batch, so the batch can't be given again
            raise EgocacheError("out of GPU memory; free the card, or lower --batch. What was finished is kept")
        if failed == 1:
            raise EgocacheError(
                "out of GPU memory with one block a batch; free the card, or lower --frame-tokens or --context. "
                "What was finished is kept"
            )
        self.size = next(size for size in BATCH_SIZES if size < failed)
        log.warning(f"out of GPU memory; going on with {counted(self.size, 'block')} a batch")
        torch.cuda.empty_cache()

"""A model's calls as CUDA graphs. For one cutoff, launching the kernels takes longer than running them."""

import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.interface import Model
from egocache.backbones.transformer.tree import Packer, pack
from egocache.plan import FramePair, Segment, Sound


class GraphedModel(Model):
    """While `recording`, each new shape of call is recorded. Later, one that was not runs as usual."""

    def __init__(self, model: Model) -> None:
        self.ops = model.ops
        self.recording = False
        self._model = model
        self.hear = model.hear if model.hears_by_the_clock else self._hear
        self.see = self._see
        self.think = self._think
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Sequence[Tensor], list[Tensor]]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def summarise(self, heard: Sequence[Tensor]) -> Tensor:
        return self._model.summarise(heard)

    def _hear(self, samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> Sequence[Tensor]:
        key = "hear", len(samples), *((sound.start - first_step, sound.stop - first_step) for sound in sounds)
        return self._run(key, lambda placed: self._model.hear(placed, first_step, sounds), self.ops.upload(samples))

    def _see(self, frames: np.ndarray, first_slot: int, pairs: Sequence[FramePair]) -> Tensor:
        key = "see", frames.shape, *((pair.first - first_slot, pair.second - first_slot) for pair in pairs)
        return self._run(key, lambda placed: [self._model.see(placed, first_slot, pairs)], self.ops.upload(frames))[0]

    def _think(
        self, windows: Sequence[Sequence[Segment]], media: Mapping[Segment, Tensor], layers: int, pack: Packer = pack
    ) -> Tensor:
        window = windows[0]  # any other is a part of it
        shapes = tuple((type(segment), media[segment].shape) for segment in window)
        key = "think", layers, pack, shapes, *map(len, windows)

        def think(*tokens: Tensor) -> list[Tensor]:
            return [self._model.think(windows, dict(zip(window, tokens, strict=True)), layers, pack)]

        return self._run(key, think, *(media[segment] for segment in window))[0]

    def _run(self, key: Hashable, call: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
        if key not in self._graphs:
            if not self.recording:
                return call(*inputs)
            self._record(key, call, [tensor.clone() for tensor in inputs])
        graph, arguments, outputs, _ = self._graphs[key]
        torch._foreach_copy_(arguments, list(inputs))
        graph.replay()
        # The graphs share their memory, so the next may overwrite these.
        return [tensor.clone() for tensor in outputs]

    def _record(self, key: Hashable, call: Callable[..., Sequence[Tensor]], arguments: list[Tensor]) -> None:
        """A graph can't copy from the host. The tables that a call uploads follow from its key, so they are kept."""
        ops: Any = self.ops
        upload = ops.upload
        tables: list[Tensor] = []
        graph = torch.cuda.CUDAGraph()

        def keep(array: np.ndarray | Tensor) -> Tensor:
            tables.append(upload(array))
            return tables[-1]

        collecting = gc.isenabled()
        try:
            gc.disable()  # a collection could free an earlier model's graphs, which CUDA forbids while recording
            ops.upload = keep
            call(*arguments)
            again = iter(tables)
            ops.upload = lambda _: next(again)
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                outputs = call(*arguments)
        finally:
            del ops.upload
            if collecting:
                gc.enable()
        self._graphs[key] = graph, arguments, outputs, tables

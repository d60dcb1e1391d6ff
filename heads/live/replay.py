"""A head as a CUDA graph. For one row, launching its kernels takes far longer than running them."""

import gc

import torch
from torch import Tensor

from heads.batches.loading import Batch
from heads.models.parts import FusionHead


def can_replay(head: FusionHead, device: torch.device) -> bool:
    return device.type == "cuda" and head.use_cuda_graph and not head.settings.recurrent


class ReplayedHead:
    """Records the head on its first batch. A batch of other shapes, as when more people appear, is run as usual."""

    def __init__(self, head: FusionHead) -> None:
        self._head = head
        self._graph = torch.cuda.CUDAGraph()
        self._batch: Batch = {}

    def __call__(self, batch: Batch) -> Tensor:
        """The logits, which the next call may overwrite."""
        with torch.cuda.device(next(iter(batch.values())).device):
            if not self._batch:
                self._record(batch)
            if _shapes(batch) != _shapes(self._batch):
                return self._head.outputs(batch).logits
            for name, values in batch.items():
                self._batch[name].copy_(values)
            self._graph.replay()
        return self._logits

    def _record(self, batch: Batch) -> None:
        self._batch = {name: values.clone() for name, values in batch.items()}
        self._head.outputs(self._batch)  # it must run once before it can be recorded
        collecting = gc.isenabled()
        gc.disable()  # a collection could free an earlier graph, which CUDA forbids while recording
        try:
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._logits = self._head.outputs(self._batch).logits
        finally:
            if collecting:
                gc.enable()


def _shapes(batch: Batch) -> dict[str, torch.Size]:
    return {name: values.shape for name, values in batch.items()}

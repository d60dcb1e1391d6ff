"""Watches which keys of a checkpoint are read."""

import torch

from egocache.backbones.checkpoint import Checkpoint
from egocache.backbones.transformer.ops import Ops


def keys_read(sizes):
    class Shapes(Checkpoint):
        def tensor(self, key):
            read.add(key)
            return torch.empty(self.shapes[key], device="meta")

    read = set()
    Shapes(sizes, {}).load(Ops(torch.device("meta"), torch.bfloat16), sizes.stream_parts, video=True)
    return read

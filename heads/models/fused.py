"""The main head. It projects each input, concatenates them, and gives the result to one MLP."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from heads.batches.loading import Batch
from heads.batches.vectors import Shapes
from heads.fusions import vector_arrays
from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import LOCAL_WIDTH, BranchOutput, FusionHead, HeadOutput, Projection
from heads.models.recurrent import Carried, Memory
from heads.settings import Settings

GLOBAL_WIDTH = 2048
HIDDEN_WIDTH = 512
DROPOUT = 0.1


class Gate(nn.Module):
    """Adds a function of all inputs to the global vector, scaled by a gate that starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 1)
        self.change = nn.Sequential(
            nn.Linear(width, LOCAL_WIDTH),
            nn.GELU(),
            nn.Linear(LOCAL_WIDTH, GLOBAL_WIDTH + 1),
        )
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(self, joined: Tensor) -> Tensor:
        """The global vector, with its validity bit, comes first in `joined`."""
        normal = self.norm(joined)
        global_vector = joined[:, : GLOBAL_WIDTH + 1]
        return global_vector + self.gate(normal).tanh() * self.change(normal)


class MatchedBranch(Projection):
    """Reads the last layer of `global` again. It adds the parameters of an audio branch, but no information."""

    key = "matched"

    def __init__(self, settings: Settings, shapes: Shapes, context_width: int) -> None:
        super().__init__(shapes["global"][1:], LOCAL_WIDTH)

    def forward(self, context: Tensor, batch: Batch) -> BranchOutput:  # type: ignore[override]
        return BranchOutput(super().forward(batch["global"][:, -1], batch["global_valid"]))


class ConcatHead(FusionHead):
    """`branch` builds a module that adds one more vector. Its weights are stored under its `key`."""

    use_cuda_graph = True

    def __init__(self, settings: Settings, shapes: Shapes, branch: Callable[..., Any] | None = None) -> None:
        super().__init__(settings, shapes)
        width = 0  # of the vector that the parts so far give. Each input adds its validity bit too.
        self.branches = nn.ModuleDict()  # a projection for each array; the extra `branch` is not among them
        for array in vector_arrays(settings.arrays):
            projected = GLOBAL_WIDTH if array == "global" else LOCAL_WIDTH
            self.branches[array] = Projection(shapes[array], projected)
            width += projected + 1

        self._branch_key = None
        if branch:
            module = branch(settings, shapes, width)
            self.add_module(module.key, module)
            self._branch_key = module.key
            width += LOCAL_WIDTH + 1

        self.adapter = Gate(width) if settings.gated else None  # stored runs have the gate under this name
        if self.adapter:
            width = GLOBAL_WIDTH + 1

        self.memory = Memory(width, settings) if settings.recurrent else None
        if self.memory:
            width = self.memory.width

        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, HIDDEN_WIDTH),
            nn.GELU(),
            nn.Dropout(DROPOUT),
            nn.Linear(HIDDEN_WIDTH, HORIZONS * len(CLASSES)),
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch).logits

    def outputs(self, batch: Batch, carried: Carried | None = None) -> HeadOutput:
        """The logits are [rows, horizons, classes]. `joined` is [rows, width] throughout, and its width changes."""
        batch = self.normalised(batch)
        projected = [project(batch[array], batch[f"{array}_valid"]) for array, project in self.branches.items()]
        joined = torch.cat(projected, dim=1)
        attention = None
        speaking = None
        if self._branch_key:
            branch = self.get_submodule(self._branch_key)
            added, attention, speaking = branch(joined, batch)
            joined = torch.cat([joined, added], dim=1)
        if self.adapter:
            joined = self.adapter(joined)
        if self.memory:
            joined = self.memory(joined, carried)
        logits = self.mlp(joined).unflatten(1, (HORIZONS, len(CLASSES)))
        return HeadOutput(logits, attention, speaking)

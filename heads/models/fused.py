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

GLOBAL_WIDTH, HIDDEN_WIDTH = 2048, 512
DROPOUT = 0.1


class Gate(nn.Module):
    """Adds a function of all inputs to the global vector, scaled by a gate that starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(width), nn.Linear(width, 1)
        self.change = nn.Sequential(nn.Linear(width, LOCAL_WIDTH), nn.GELU(), nn.Linear(LOCAL_WIDTH, GLOBAL_WIDTH + 1))
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(self, joined: Tensor) -> Tensor:
        """The global vector, with its validity bit, comes first in `joined`."""
        normal = self.norm(joined)
        return joined[:, : GLOBAL_WIDTH + 1] + self.gate(normal).tanh() * self.change(normal)


class MatchedBranch(Projection):
    """Reads the last layer of `global` again. It adds the parameters of an audio branch, but no information."""

    key = "matched"

    def __init__(self, settings: Settings, shapes: Shapes, context_width: int) -> None:
        super().__init__(shapes["global"][1:], LOCAL_WIDTH)

    def forward(self, context: Tensor, batch: Batch) -> BranchOutput:  # type: ignore[override]
        return BranchOutput(super().forward(batch["global"][:, -1], batch["global_valid"]))


class FusedHead(FusionHead):
    """`branch` builds a module that adds one more vector. Its weights are stored under its `key`."""

    use_cuda_graph = True

    def __init__(self, settings: Settings, shapes: Shapes, branch: Callable[..., Any] | None = None) -> None:
        super().__init__(settings, shapes)
        widths = {name: GLOBAL_WIDTH if name == "global" else LOCAL_WIDTH for name in vector_arrays(settings.arrays)}
        self.branches = nn.ModuleDict({name: Projection(shapes[name], width) for name, width in widths.items()})
        joined, self._branch_key = sum(width + 1 for width in widths.values()), None
        if branch:
            module = branch(settings, shapes, joined)
            self.add_module(module.key, module)
            joined, self._branch_key = joined + LOCAL_WIDTH + 1, module.key
        self.adapter = Gate(joined) if settings.gated else None  # stored runs have the gate under this name
        joined = GLOBAL_WIDTH + 1 if self.adapter else joined
        self.memory = Memory(joined, settings) if settings.recurrent else None
        joined = self.memory.width if self.memory else joined
        self.mlp = nn.Sequential(
            nn.LayerNorm(joined),
            nn.Linear(joined, HIDDEN_WIDTH),
            nn.GELU(),
            nn.Dropout(DROPOUT),
            nn.Linear(HIDDEN_WIDTH, HORIZONS * len(CLASSES)),
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch).logits

    def outputs(self, batch: Batch, carried: Carried | None = None) -> HeadOutput:
        batch = self.normalised(batch)
        joined = torch.cat([branch(batch[name], batch[f"{name}_valid"]) for name, branch in self.branches.items()], 1)
        attention = speaking = None
        if self._branch_key:
            added, attention, speaking = self.get_submodule(self._branch_key)(joined, batch)
            joined = torch.cat([joined, added], dim=1)
        joined = self.adapter(joined) if self.adapter else joined
        logits = self.mlp(self.memory(joined, carried) if self.memory else joined)
        return HeadOutput(logits.unflatten(1, (HORIZONS, len(CLASSES))), attention, speaking)

"""The papers' head: a branch for each input, joined into one MLP."""

import torch
from torch import Tensor, nn

from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import LOCAL_WIDTH, Batch, Head, Output, Shapes, VectorBranch, VisualBranch
from heads.models.people import ActivityBranch, PeopleBranch
from heads.settings import Settings, fusion_of

GLOBAL_WIDTH, HIDDEN_WIDTH = 2048, 512
DROPOUT = 0.1


class Adapter(nn.Module):
    """z = g + gate * H(g, local evidence), with a gate that starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(width), nn.Linear(width, 1)
        self.change = nn.Sequential(nn.Linear(width, LOCAL_WIDTH), nn.GELU(), nn.Linear(LOCAL_WIDTH, GLOBAL_WIDTH + 1))
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(self, joined: Tensor) -> Tensor:
        """The global branch, with its validity bit, comes first in `joined`."""
        normal = self.norm(joined)
        return joined[:, : GLOBAL_WIDTH + 1] + self.gate(normal).tanh() * self.change(normal)


class Fused(Head):
    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        super().__init__()
        fusion = fusion_of(settings)
        widths = {name: GLOBAL_WIDTH if name == "global" else LOCAL_WIDTH for name in fusion.vectors}
        self.branches = nn.ModuleDict({name: VectorBranch(shapes[name], width) for name, width in widths.items()})
        joined = sum(width + 1 for width in widths.values())
        self.visual = VisualBranch(joined, shapes["visual"][0], fusion.slots) if fusion.slots else None
        self.people = PeopleBranch(settings, joined, shapes) if fusion.family == "people" else None
        self.activity = ActivityBranch() if fusion.family == "privileged" else None
        self.matched = VectorBranch(shapes["global"][1:], LOCAL_WIDTH) if fusion.family == "matched" else None
        joined += LOCAL_WIDTH + 1 if fusion.family else 0
        self.adapter = Adapter(joined) if settings.adapter else None
        joined = GLOBAL_WIDTH + 1 if self.adapter else joined
        self.mlp = nn.Sequential(
            nn.LayerNorm(joined),
            nn.Linear(joined, HIDDEN_WIDTH),
            nn.GELU(),
            nn.Dropout(DROPOUT),
            nn.Linear(HIDDEN_WIDTH, HORIZONS * len(CLASSES)),
        )

    def forward(self, batch: Batch) -> Output:
        joined = torch.cat([branch(batch[name], batch[f"{name}_valid"]) for name, branch in self.branches.items()], 1)
        added = attention = speaking = None
        if self.visual:
            added, attention = self.visual(joined, batch["visual"], batch["visual_valid"])
        elif self.people:
            added, speaking = self.people(joined, batch)
        elif self.activity:
            added = self.activity(batch["activity"])
        elif self.matched:
            added = self.matched(batch["global"][:, -1], batch["global_valid"])
        joined = joined if added is None else torch.cat([joined, added], dim=1)
        logits = self.mlp(self.adapter(joined) if self.adapter else joined)
        return Output(logits.unflatten(1, (HORIZONS, len(CLASSES))), attention, speaking)

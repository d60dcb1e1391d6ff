"""The head of the timing fusions. It is narrow, since it reads a few numbers for each of millions of cutoffs."""

import torch
from torch import Tensor, nn

from heads.batches.loading import Batch
from heads.batches.vectors import Shapes, steps_in
from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import FusionHead, HeadOutput
from heads.models.recurrent import Carried, Memory
from heads.settings import Settings

TALK_WIDTH = 64
TRACK_WIDTH = 32
HIDDEN_WIDTH = 128


class TimingHead(FusionHead):
    use_cuda_graph = True

    def __init__(self, settings: Settings, shapes: Shapes, per_person: bool) -> None:
        super().__init__(settings, shapes)
        bins = steps_in(settings.history)
        self.talk = nn.Sequential(nn.Linear(2 * bins, TALK_WIDTH), nn.GELU())
        self.tracks = Tracks(settings, bins) if per_person else None
        width = TALK_WIDTH + TRACK_WIDTH if per_person else TALK_WIDTH
        self.memory = Memory(width, settings) if settings.recurrent else None
        if self.memory:
            width = self.memory.width
        self.mlp = nn.Sequential(
            nn.Linear(width, HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(HIDDEN_WIDTH, HORIZONS * len(CLASSES)),
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch).logits

    def outputs(self, batch: Batch, carried: Carried | None = None) -> HeadOutput:
        talk = _centred(batch["talk"]).flatten(1)
        joined = self.talk(talk)
        if self.tracks:
            joined = torch.cat([joined, self.tracks(talk, batch, carried)], dim=1)
        if self.memory:
            joined = self.memory(joined, carried)
        return HeadOutput(self.mlp(joined).unflatten(1, (HORIZONS, len(CLASSES))))


class Tracks(nn.Module):
    """One network along each other person's speech, summed over those who have spoken so far."""

    def __init__(self, settings: Settings, bins: int) -> None:
        super().__init__()
        self.own = nn.Linear(bins, TRACK_WIDTH)  # reads the person's own speech; stored runs have this name
        self.everyone = nn.Linear(2 * bins, TRACK_WIDTH, bias=False)
        self.memory = Memory(TRACK_WIDTH, settings, TRACK_WIDTH, layers=1) if settings.recurrent else None
        width = self.memory.width if self.memory else TRACK_WIDTH
        self.out = nn.Sequential(nn.Linear(width, TRACK_WIDTH), nn.ReLU())

    def forward(self, talk: Tensor, batch: Batch, carried: Carried | None) -> Tensor:
        by_person = _centred(batch["each"]).mT
        tracks = (self.own(by_person) + self.everyone(talk)[:, None]).relu()
        if self.memory:
            tracks = self.memory(tracks, carried)
        return (self.out(tracks) * batch["heard"][..., None]).sum(1)


def _centred(shares: Tensor) -> Tensor:
    return 2 * shares.float() - 1

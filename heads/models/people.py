"""Branches over the people in view. All lanes share their weights, and no person's id reaches a head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from egocache.constants import STEPS_PER_SECOND
from heads.batches.loading import Batch
from heads.batches.privileged import ACTIVITY_BINS
from heads.batches.vectors import Shapes
from heads.models.parts import (
    ATTENTION_HEADS,
    LOCAL_WIDTH,
    BranchOutput,
    TokenAttention,
    last_state,
    time_code,
    with_validity,
)
from heads.settings import Settings


class PeopleBranch(nn.Module):
    """An MLP on each sighting, a GRU along each lane, and attention over the lanes.

    `merge` says when a slot's people are averaged into one lane: "first", "after the MLP", or never. With
    `each_hears`, every sighting attends to the audio; otherwise the context does. Neither changes the parameters.
    """

    key = "people"

    def __init__(
        self, settings: Settings, shapes: Shapes, context_width: int, merge: str | None, each_hears: bool
    ) -> None:
        super().__init__()
        self._merge = merge
        self._each_hears = each_hears
        self.person = nn.Linear(shapes["person"][0], LOCAL_WIDTH)
        self.detail = nn.Linear(1, LOCAL_WIDTH, bias=False)
        self.refine = nn.Sequential(
            nn.LayerNorm(LOCAL_WIDTH),
            nn.Linear(LOCAL_WIDTH, 2 * LOCAL_WIDTH),
            nn.GELU(),
            nn.Linear(2 * LOCAL_WIDTH, LOCAL_WIDTH),
        )
        self.cell = nn.GRUCell(LOCAL_WIDTH, LOCAL_WIDTH)
        self.sound = nn.Linear(shapes["audio"][0], LOCAL_WIDTH)
        # The added key is there to attend to when all sound is masked.
        self.hearing = nn.MultiheadAttention(LOCAL_WIDTH, ATTENTION_HEADS, add_bias_kv=True, batch_first=True)
        self.attention = TokenAttention(context_width, LOCAL_WIDTH)
        self.speaking = nn.Linear(LOCAL_WIDTH, 1) if settings.asd_weight else None

    def forward(self, context: Tensor, batch: Batch) -> BranchOutput:
        """`batch["person"]` is [rows, slots, lanes, width], newest slot first."""
        valid = batch["person_valid"]
        detail = torch.where(valid, batch["person_detail"], 0)[..., None]
        people = self.person(batch["person"]) + self.detail(detail)
        people = people + time_code(batch["person_lag"], LOCAL_WIDTH)[:, :, None]
        if self._merge == "first":
            people, valid = _merged(people, valid)
        if self._each_hears:
            people = people + self._hear(people.flatten(1, 2), batch).view_as(people)
        people = people + self.refine(people)
        newest = people[:, 0]
        if self._merge == "after the MLP":
            people, valid = _merged(people, valid)
        states = last_state(self.cell, people.flip(1), valid.flip(1))
        shown = valid.any(1)
        attended, _ = self.attention(context, states, shown)
        if not self._each_hears:
            query = self.attention.query(context)[:, None]
            attended = attended + self._hear(query, batch)[:, 0]
        speaking = None
        if self.speaking:
            # Merged lanes have no state for each person, so the newest sightings stand in.
            by_person = newest if self._merge else states
            speaking = self.speaking(by_person)[..., 0]
        return BranchOutput(with_validity(attended, shown), speaking=speaking)

    def _hear(self, queries: Tensor, batch: Batch) -> Tensor:
        valid = batch["sound_valid"]
        lags = torch.arange(valid.shape[1], device=valid.device) / STEPS_PER_SECOND
        sound = self.sound(batch["sound"]) + time_code(lags, LOCAL_WIDTH)
        return self.hearing(queries, sound, sound, key_padding_mask=~valid, need_weights=False)[0]


def _merged(people: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's mean, as one lane."""
    counts = valid.sum(2, keepdim=True)
    total = (people * valid[..., None]).sum(2, keepdim=True)
    return total / counts.clamp(min=1)[..., None], counts > 0


class ActivityBranch(nn.Module):
    """For the privileged fusions: one small network over each lane's last second, summed over the lanes."""

    key = "activity"

    def __init__(self, settings: Settings, shapes: Shapes, context_width: int) -> None:
        super().__init__()
        self.shared = nn.Sequential(
            nn.Linear(2 * ACTIVITY_BINS, LOCAL_WIDTH),
            nn.GELU(),
            nn.Linear(LOCAL_WIDTH, LOCAL_WIDTH),
        )

    def forward(self, context: Tensor, batch: Batch) -> BranchOutput:
        activity = batch["activity"]
        shown = activity[..., 0].any(1)
        by_lane = activity.transpose(1, 2).flatten(2).float()
        lanes = functional.layer_norm(self.shared(by_lane), [LOCAL_WIDTH])
        return BranchOutput(with_validity((lanes * shown[..., None]).sum(1), shown))

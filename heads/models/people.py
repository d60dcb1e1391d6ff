"""Branches over the people in view. A lane is a place in a row's arrays; it has no weights, and no id reaches here."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from heads.batches.privileged import ACTIVITY_BINS
from heads.labels.targets import BINS_PER_SECOND
from heads.models.parts import (
    ATTENTION_HEADS,
    LOCAL_WIDTH,
    Batch,
    Shapes,
    TokenAttention,
    last_state,
    normalised,
    time_code,
)
from heads.settings import Settings, fusion_of


class PeopleBranch(nn.Module):
    """The person ladder. Every rung has the same weights and history; they differ in when people are merged."""

    def __init__(self, settings: Settings, context_width: int, shapes: Shapes) -> None:
        super().__init__()
        self._rung, self._identity = settings.fusion, fusion_of(settings).identity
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

    def forward(self, context: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """[rows, 257], and with the active-speaker loss each lane's logit. `person` is [rows, slots, lanes, width]."""
        valid = batch["person_valid"]
        detail = torch.where(valid, batch["person_detail"], 0)[..., None]
        people = self.person(normalised(batch["person"], valid)) + self.detail(detail)
        people = people + time_code(batch["person_lag"], LOCAL_WIDTH)[:, :, None]
        if self._rung == "temporal":
            people, valid = _merged(people, valid)
        if self._rung == "person-audio":
            people = people + self._hear(people.flatten(1, 2), batch).view_as(people)
        people = people + self.refine(people)
        each = people[:, 0]
        if self._rung == "person-set":
            people, valid = _merged(people, valid)
        states, shown = last_state(self.cell, people.flip(1), valid.flip(1)), valid.any(1)
        attended, _ = self.attention(context, states, shown)
        if self._rung != "person-audio":
            attended = attended + self._hear(self.attention.query(context)[:, None], batch)[:, 0]
        speaking = self.speaking(states if self._identity else each)[..., 0] if self.speaking else None
        return torch.cat([attended, shown.any(1, keepdim=True).float()], dim=1), speaking

    def _hear(self, queries: Tensor, batch: Batch) -> Tensor:
        valid = batch["sound_valid"]
        lags = torch.arange(valid.shape[1], device=valid.device) / BINS_PER_SECOND
        sound = self.sound(normalised(batch["sound"], valid)) + time_code(lags, LOCAL_WIDTH)
        return self.hearing(queries, sound, sound, key_padding_mask=~valid, need_weights=False)[0]


def _merged(people: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's mean, as one lane."""
    counts = valid.sum(2, keepdim=True)
    return (people * valid[..., None]).sum(2, keepdim=True) / counts.clamp(min=1)[..., None], counts > 0


class ActivityBranch(nn.Module):
    """The privileged audit: one small network over each lane's last second, summed over the lanes."""

    def __init__(self) -> None:
        super().__init__()
        self.shared = nn.Sequential(
            nn.Linear(2 * ACTIVITY_BINS, LOCAL_WIDTH), nn.GELU(), nn.Linear(LOCAL_WIDTH, LOCAL_WIDTH)
        )

    def forward(self, activity: Tensor) -> Tensor:
        """[rows, bins, lanes, 2], of visible and of visible and speaking, to [rows, 257]."""
        shown = activity[..., 0].any(1)
        lanes = functional.layer_norm(self.shared(activity.transpose(1, 2).flatten(2).float()), [LOCAL_WIDTH])
        return torch.cat([(lanes * shown[..., None]).sum(1), shown.any(1, keepdim=True).float()], dim=1)

"""EgoSpeak's three models (Kim et al. 2025), at their sizes.

Each row has its own history, newest step first. With `--recurrent` it has one step, and the rows form spans.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heads.batches.loading import Batch
from heads.batches.readers import WORKING_STEPS
from heads.batches.vectors import Shapes
from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import FusionHead, HeadOutput, time_code
from heads.models.recurrent import Carried
from heads.settings import Settings

WIDE, NARROW, ATTENTION_HEADS = 2048, 1024, 16
COMPRESSION = ((16, 1), (32, 2))  # queries and layers of each stage of the long memory
DROPOUT = 0.2


class EgoSpeakHead(FusionHead):
    """`network` maps [rows, steps, inputs], and which steps lie in the recording, to [rows, horizons, its width]."""

    def __init__(self, settings: Settings, shapes: Shapes, network: Callable[[int], Any]) -> None:
        super().__init__(settings, shapes)
        self.temporal = network(sum(shapes[array][0] for array in settings.arrays))
        self.classes = nn.Linear(self.temporal.width, len(CLASSES))

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch).logits

    def outputs(self, batch: Batch, carried: Carried | None = None) -> HeadOutput:
        batch, network = self.normalised(batch), self.temporal
        steps = torch.cat([batch[array] for array in self.reads], dim=2)
        if not self.settings.recurrent:
            return HeadOutput(self.classes(network(steps, batch["begun"])))
        states = network.along(network.front(steps[:, 0]), carried or Carried())
        return HeadOutput(self.classes(network.horizons(states)))


def _front(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(), nn.Dropout(DROPOUT))


def _horizons(width: int) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), nn.Linear(width, HORIZONS * width), nn.ReLU(), nn.Unflatten(1, (HORIZONS, width)))


class Gru(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.width, self.front = NARROW, _front(inputs, WIDE)
        self.gru, self.horizons = nn.GRU(WIDE, NARROW, batch_first=True), _horizons(NARROW)

    def forward(self, steps: Tensor, begun: Tensor) -> Tensor:
        rows, last = torch.arange(len(steps), device=steps.device), begun.sum(1) - 1
        oldest_first = (last[:, None] - torch.arange(steps.shape[1], device=steps.device)).clamp(min=0)
        return self.horizons(self.gru(self.front(steps)[rows[:, None], oldest_first])[0][rows, last])

    def along(self, rows: Tensor, carried: Carried) -> Tensor:
        return carried.run(self.gru, rows)


class Mamba(nn.Module):
    def __init__(self, inputs: int) -> None:
        from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

        super().__init__()
        self.width, self.front, self.horizons = WIDE, _front(inputs, WIDE), _horizons(WIDE)
        self.block = MambaMixer(MambaConfig(hidden_size=WIDE, state_size=16, conv_kernel=4, expand=2), 0)

    def forward(self, steps: Tensor, begun: Tensor) -> Tensor:
        return self.horizons(self.latest(self.front(steps), begun))

    def latest(self, steps: Tensor, begun: Tensor) -> Tensor:
        """The block's output at the newest step, as one sum. The stock scan's backward pass takes quadratic time."""
        block, inside = self.block, begun[..., None]
        to_signal, to_gate = block.in_proj.weight.chunk(2)
        oldest_first = (functional.linear(steps, to_signal) * inside).flip(1).mT
        signal = functional.silu(block.conv1d(oldest_first)[..., : steps.shape[1]]).mT.flip(1) * inside
        size = block.A_log.shape[1]
        low_rank, written, read = block.x_proj(signal).split([block.dt_proj.in_features, size, size], dim=-1)
        delta = functional.softplus(block.dt_proj(low_rank))
        elapsed, drive = delta.cumsum(1) - delta, delta * signal
        output = block.D * signal[:, 0]
        for rate, weight in zip(block.A_log.exp().T, (written * read[:, :1]).unbind(-1), strict=True):
            output = output + (weight[:, None] @ ((-rate * elapsed).exp() * drive))[:, 0]
        return block.out_proj(output * functional.silu(functional.linear(steps[:, 0], to_gate)))

    def along(self, rows: Tensor, carried: Carried) -> Tensor:
        """The block's output at every step. The state is the convolution's last inputs, and the scan's sums."""
        block, size = self.block, self.block.A_log.shape[1]
        raw, gate = block.in_proj(rows).unflatten(0, (carried.spans, -1)).chunk(2, dim=-1)
        zeros = raw.new_zeros(len(raw), 1, raw.shape[2])
        fresh = zeros.expand(-1, block.conv1d.padding[0], -1), zeros.mT
        tail, state = (each[: carried.spans] for each in carried.states.get(self, fresh))
        raw = torch.cat([tail, raw], dim=1)
        signal = functional.silu(block.conv1d(raw.mT)[..., tail.shape[1] : raw.shape[1]]).mT
        low_rank, written, read = block.x_proj(signal).split([block.dt_proj.in_features, size, size], dim=-1)
        delta = functional.softplus(block.dt_proj(low_rank))[..., None]
        decays, drives, states = (-delta * block.A_log.exp()).exp(), delta * signal[..., None] * written[:, :, None], []
        for decay, drive in zip(decays.unbind(1), drives.unbind(1), strict=True):
            states.append(state := drive.addcmul(decay, state))
        carried.states[self] = raw[:, -tail.shape[1] :], state
        output = (torch.stack(states, dim=1) @ read[..., None])[..., 0] + block.D * signal
        return block.out_proj(output * functional.silu(gate)).flatten(0, 1)


def _decoder(layers: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.TransformerDecoderLayer(NARROW, ATTENTION_HEADS, NARROW, DROPOUT, batch_first=True) for _ in range(layers)
    )


class Lstr(nn.Module):
    """A long memory is compressed. The working memory, and a token for each horizon, then attend to it."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.width, self.long, self.working = NARROW, _front(inputs, NARROW), _front(inputs, NARROW)
        self.queries = nn.ParameterList(torch.randn(count, NARROW) for count, _ in COMPRESSION)
        self.stages = nn.ModuleList(_decoder(layers) for _, layers in COMPRESSION)
        self.future, self.decoder = nn.Parameter(torch.randn(HORIZONS, NARROW)), _decoder(2)

    def forward(self, steps: Tensor, begun: Tensor) -> Tensor:
        rows, places = len(steps), time_code(torch.arange(steps.shape[1], device=steps.device), NARROW)
        # One empty place stays in view, since at first the long memory has nothing else.
        memory = functional.pad(self.long(steps[:, WORKING_STEPS:]) + places[WORKING_STEPS:], (0, 0, 1, 0))
        hidden: Tensor | None = functional.pad(~begun[:, WORKING_STEPS:], (1, 0))
        for queries, stage in zip(self.queries, self.stages, strict=True):
            compressed = queries.expand(rows, -1, -1)
            for layer in stage.children():
                compressed = layer(compressed, memory, memory_key_padding_mask=hidden)
            memory, hidden = compressed, None
        recent = self.working(steps[:, :WORKING_STEPS]) + places[:WORKING_STEPS]
        tokens = torch.cat([self.future.expand(rows, -1, -1), recent], dim=1)
        hidden = functional.pad(~begun[:, :WORKING_STEPS], (HORIZONS, 0))
        for layer in self.decoder:
            tokens = layer(tokens, memory, tgt_key_padding_mask=hidden)
        return tokens[:, :HORIZONS]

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

WIDE = 2048
NARROW = 1024
ATTENTION_HEADS = 16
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
        batch = self.normalised(batch)
        network = self.temporal
        steps = torch.cat([batch[array] for array in self.reads], dim=2)
        if not self.settings.recurrent:
            return HeadOutput(self.classes(network(steps, batch["begun"])))
        states = network.along(network.front(steps[:, 0]), carried or Carried())
        return HeadOutput(self.classes(network.horizons(states)))


def _front(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(), nn.Dropout(DROPOUT))


def _horizons(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ReLU(),
        nn.Linear(width, HORIZONS * width),
        nn.ReLU(),
        nn.Unflatten(1, (HORIZONS, width)),
    )


class Gru(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.width = NARROW
        self.front = _front(inputs, WIDE)
        self.gru = nn.GRU(WIDE, NARROW, batch_first=True)
        self.horizons = _horizons(NARROW)

    def forward(self, steps: Tensor, begun: Tensor) -> Tensor:
        """The GRU starts at each row's oldest step inside the recording, and is read where it reaches the newest."""
        rows = torch.arange(len(steps), device=steps.device)
        places = torch.arange(steps.shape[1], device=steps.device)
        last = begun.sum(1) - 1
        oldest_first = (last[:, None] - places).clamp(min=0)
        states, _ = self.gru(self.front(steps)[rows[:, None], oldest_first])
        return self.horizons(states[rows, last])

    def along(self, rows: Tensor, carried: Carried) -> Tensor:
        return carried.run(self.gru, rows)


class Mamba(nn.Module):
    def __init__(self, inputs: int) -> None:
        # This import takes seconds, and no other head needs it.
        from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

        super().__init__()
        self.width = WIDE
        self.front = _front(inputs, WIDE)
        self.horizons = _horizons(WIDE)
        self.block = MambaMixer(MambaConfig(hidden_size=WIDE, state_size=16, conv_kernel=4, expand=2), 0)

    def forward(self, steps: Tensor, begun: Tensor) -> Tensor:
        return self.horizons(self.latest(self.front(steps), begun))

    def latest(self, steps: Tensor, begun: Tensor) -> Tensor:
        """The block's output at the newest step, as one sum. The stock scan's backward pass takes quadratic time."""
        block = self.block
        inside = begun[..., None]
        to_signal, to_gate = block.in_proj.weight.chunk(2)
        oldest_first = (functional.linear(steps, to_signal) * inside).flip(1).mT
        convolved = block.conv1d(oldest_first)[..., : steps.shape[1]]
        signal = functional.silu(convolved).mT.flip(1) * inside
        delta, written, read = self._selection(signal)
        elapsed = delta.cumsum(1) - delta
        drive = delta * signal
        output = block.D * signal[:, 0]
        rates = block.A_log.exp().T
        weights = (written * read[:, :1]).unbind(-1)
        for rate, weight in zip(rates, weights, strict=True):
            decayed = (-rate * elapsed).exp() * drive
            output = output + (weight[:, None] @ decayed)[:, 0]
        gate = functional.linear(steps[:, 0], to_gate)
        return block.out_proj(output * functional.silu(gate))

    def along(self, rows: Tensor, carried: Carried) -> Tensor:
        """The block's output at every step. The state is the convolution's last inputs, and the scan's sums."""
        block = self.block
        raw, gate = block.in_proj(rows).unflatten(0, (carried.spans, -1)).chunk(2, dim=-1)
        overlap = block.conv1d.padding[0]
        zeros = raw.new_zeros(len(raw), 1, raw.shape[2])
        fresh = zeros.expand(-1, overlap, -1), zeros.mT
        tail, state = (part[: carried.spans] for part in carried.states.get(self, fresh))

        raw = torch.cat([tail, raw], dim=1)
        convolved = block.conv1d(raw.mT)[..., overlap : raw.shape[1]]
        signal = functional.silu(convolved).mT
        delta, written, read = self._selection(signal)
        delta = delta[..., None]
        decays = (-delta * block.A_log.exp()).exp()
        drives = delta * signal[..., None] * written[:, :, None]
        states = []
        for decay, drive in zip(decays.unbind(1), drives.unbind(1), strict=True):
            state = drive.addcmul(decay, state)
            states.append(state)
        carried.states[self] = raw[:, -overlap:], state

        output = (torch.stack(states, dim=1) @ read[..., None])[..., 0] + block.D * signal
        return block.out_proj(output * functional.silu(gate)).flatten(0, 1)

    def _selection(self, signal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Mamba's delta, B and C at each step: how long it lasts, what it writes to the state, and what it reads."""
        block = self.block
        state_size = block.A_log.shape[1]
        sizes = [block.dt_proj.in_features, state_size, state_size]
        low_rank, written, read = block.x_proj(signal).split(sizes, dim=-1)
        return functional.softplus(block.dt_proj(low_rank)), written, read


def _decoder(layers: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.TransformerDecoderLayer(NARROW, ATTENTION_HEADS, NARROW, DROPOUT, batch_first=True) for _ in range(layers)
    )


class Lstr(nn.Module):
    """A long memory is compressed. The working memory, and a token for each horizon, then attend to it."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.width = NARROW
        self.long = _front(inputs, NARROW)
        self.working = _front(inputs, NARROW)
        self.queries = nn.ParameterList(torch.randn(count, NARROW) for count, _ in COMPRESSION)
        self.stages = nn.ModuleList(_decoder(layers) for _, layers in COMPRESSION)
        self.future = nn.Parameter(torch.randn(HORIZONS, NARROW))
        self.decoder = _decoder(2)

    def forward(self, steps: Tensor, begun: Tensor) -> Tensor:
        rows = len(steps)
        places = time_code(torch.arange(steps.shape[1], device=steps.device), NARROW)
        distant = self.long(steps[:, WORKING_STEPS:]) + places[WORKING_STEPS:]
        # One empty place stays in view, since at first the long memory has nothing else.
        memory = functional.pad(distant, (0, 0, 1, 0))
        hidden: Tensor | None = functional.pad(~begun[:, WORKING_STEPS:], (1, 0))
        for queries, stage in zip(self.queries, self.stages, strict=True):
            compressed = queries.expand(rows, -1, -1)
            for layer in stage.children():
                compressed = layer(compressed, memory, memory_key_padding_mask=hidden)
            memory = compressed
            hidden = None
        recent = self.working(steps[:, :WORKING_STEPS]) + places[:WORKING_STEPS]
        tokens = torch.cat([self.future.expand(rows, -1, -1), recent], dim=1)
        hidden = functional.pad(~begun[:, :WORKING_STEPS], (HORIZONS, 0))
        for layer in self.decoder:
            tokens = layer(tokens, memory, tgt_key_padding_mask=hidden)
        return tokens[:, :HORIZONS]

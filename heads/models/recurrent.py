"""The memory of a recurrent head, and the state that it carries from one batch to the next."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from egocache import without_cudnn
from heads.batches.vectors import steps_in
from heads.settings import Settings

MEMORY_WIDTH = 128
MEMORY_LAYERS = 2

Layer = Callable[[Tensor, Any], tuple[Tensor, Any]]  # from inputs and a state to outputs and the next state


@dataclass
class Carried:
    """Says that a batch is `spans` runs of consecutive cutoffs, one after another, and holds where each left off.

    A new one starts every span afresh. Between two batches `spans` may shrink, which drops the last ones.
    """

    spans: int = 1
    states: dict[nn.Module, Any] = field(default_factory=dict)

    def run(self, network: nn.RNNBase, inputs: Tensor) -> Tensor:
        """Go on with a batch-first GRU or LSTM. Takes and gives [rows, width], or [rows, tracks, width]."""
        steps = inputs.unflatten(0, (self.spans, -1)).movedim(1, -2)
        flat = steps.flatten(0, -3)
        before = self.states.get(network)

        def fitted(state: Tensor) -> Tensor:
            # A streamed load has as many tracks as its largest recording, so their number can change either way.
            return functional.pad(state, (0, 0, 0, len(flat) - state.shape[1])).contiguous()

        if isinstance(before, tuple):  # an LSTM's state has two parts
            before = tuple(map(fitted, before))
        elif before is not None:
            before = fitted(before)
        # With cuDNN's rounding, live scores would drift from offline ones.
        with nullcontext() if network.training else without_cudnn():
            outputs, self.states[network] = network(flat, before)
        return outputs.unflatten(0, steps.shape[:-2]).movedim(-2, 1).flatten(0, 1)


class Carrier:
    """Serves the calls of `Head.carry` in one `forward`. Each call has its own state, which may be anything."""

    def __init__(self, carried: Carried, head: nn.Module) -> None:
        self.calls = 0
        self._spans = carried.spans
        self._first_spans, self._states = carried.states.setdefault(head, (carried.spans, {}))

    def run(self, layer: Layer, inputs: Tensor) -> Tensor:
        steps = inputs.unflatten(0, (self._spans, -1))
        # We can't cut the spans that have ended out of a state that we don't know, so the first stands in for them.
        ended = steps[:1].expand(self._first_spans - self._spans, *steps.shape[1:])
        outputs, self._states[self.calls] = layer(torch.cat([steps, ended]), self._states.get(self.calls))
        self.calls += 1
        return outputs[: self._spans].flatten(0, 1)


class Memory(nn.Module):
    """Appends to each row what an LSTM remembers up to it. On a CPU, PyTorch's LSTM is much faster than its GRU."""

    def __init__(self, inputs: int, settings: Settings, width: int | None = None, layers: int = MEMORY_LAYERS) -> None:
        super().__init__()
        width = width or MEMORY_WIDTH
        self.width = inputs + width
        self.front: nn.Module = nn.Identity()
        if inputs > width:
            self.front = nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, width))
        self.lstm = nn.LSTM(min(inputs, width), width, layers, batch_first=True)
        # The units start with memories from one step up to a whole span. By default all would forget in a few steps.
        # A stored head is rebuilt on the meta device, where this arithmetic would import PyTorch's whole compiler.
        lasting = torch.linspace(0, 1, width, device="cpu") * math.log(steps_in(settings.span))
        input_and_forget_gates = torch.cat([-lasting / 2, lasting])
        with torch.no_grad():
            for layer in range(layers):
                bias = getattr(self.lstm, f"bias_ih_l{layer}")
                bias[: 2 * width] = input_and_forget_gates

    def forward(self, inputs: Tensor, carried: Carried | None) -> Tensor:
        remembered = (carried or Carried()).run(self.lstm, self.front(inputs))
        return torch.cat([inputs, functional.layer_norm(remembered, remembered.shape[-1:])], dim=-1)

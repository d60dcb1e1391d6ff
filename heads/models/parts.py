"""What heads are made of."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

LOCAL_WIDTH, ATTENTION_HEADS = 256, 4

Batch = dict[str, Tensor]
Shapes = Mapping[str, tuple[int, ...]]  # of one vector of each array


class Output(NamedTuple):
    logits: Tensor  # [rows, horizons, classes]
    attention: Tensor | None = None  # [rows, 1 + tokens], the null token first; the mean over the attention's heads
    speaking: Tensor | None = None  # [rows, lanes]: logits for the active-speaker loss


class Head(nn.Module):
    """Maps a batch to an `Output`."""


def normalised(values: Tensor, valid: Tensor) -> Tensor:
    """Each vector at zero mean and unit variance; zeros where masked, even if it held NaN."""
    kept = torch.where(valid.view(*valid.shape, *[1] * (values.ndim - valid.ndim)), values, 0)
    return functional.layer_norm(kept.float(), values.shape[-1:])


def time_code(lags: Tensor, width: int) -> Tensor:
    """[..., width] of sines and cosines, from 10 radians a unit of lag down to a thousandth."""
    angles = lags[..., None] * torch.logspace(1, -3, width // 2, device=lags.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1) / 2


def last_state(cell: nn.GRUCell, steps: Tensor, valid: Tensor) -> Tensor:
    """[rows, steps, places, width], oldest first, to [rows, places, width]. A masked step leaves the state alone."""
    state = torch.zeros_like(steps[:, 0])
    for step, shown in zip(steps.unbind(1), valid.unbind(1), strict=True):
        state = torch.where(shown[..., None], cell(step.flatten(0, 1), state.flatten(0, 1)).view_as(state), state)
    return functional.layer_norm(state, state.shape[-1:])


class VectorBranch(nn.Module):
    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(math.prod(shape), width)

    def forward(self, values: Tensor, valid: Tensor) -> Tensor:
        """[rows, ..., width in] and [rows] to [rows, width + 1]. Layers differ in size, so each has its own norm."""
        bit = valid[:, None].float()
        return torch.cat([self.projection(normalised(values, valid).flatten(1)) * bit, bit], dim=1)


class TokenAttention(nn.Module):
    """One query over the tokens and a learned null token.

    The key projection is applied to the query, and the value projection to the weighted sum. That equals projecting
    every token, at a small part of the cost.
    """

    def __init__(self, query_width: int, token_width: int) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(query_width), nn.Linear(query_width, LOCAL_WIDTH))
        self.key = nn.Linear(token_width, LOCAL_WIDTH, bias=False)
        self.value = nn.Linear(token_width, LOCAL_WIDTH, bias=False)
        self.null = nn.Parameter(torch.zeros(token_width))

    def forward(self, context: Tensor, tokens: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, query width], finite [rows, tokens, token width] and [rows, tokens] to [rows, 256] and the weights."""
        query = self.query(context).unflatten(1, (ATTENTION_HEADS, -1))
        key, value = (linear.weight.unflatten(0, (ATTENTION_HEADS, -1)) for linear in (self.key, self.value))
        probe = torch.einsum("rhc,hcd->rhd", query, key) / math.sqrt(query.shape[-1])
        scores = (probe @ tokens.mT).masked_fill(~valid[:, None], -torch.inf)
        weights = torch.cat([probe @ self.null[:, None], scores], dim=-1).softmax(-1)
        mixed = weights[..., :1] * self.null + weights[..., 1:] @ tokens
        return torch.einsum("rhd,hcd->rhc", mixed, value).flatten(1), weights.detach().mean(1)


class GridGRU(nn.Module):
    """One GRU, shared by the grid's positions, over each position's valid slots."""

    def __init__(self, token_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(token_width, LOCAL_WIDTH)
        self.cell = nn.GRUCell(LOCAL_WIDTH, LOCAL_WIDTH)

    def forward(self, tokens: Tensor, valid: Tensor) -> Tensor:
        """[rows, slots, tokens, width] and [rows, slots, tokens] to [rows, tokens, 256]."""
        return last_state(self.cell, self.projection(tokens), valid)


class VisualBranch(nn.Module):
    def __init__(self, query_width: int, token_width: int, slots: int) -> None:
        super().__init__()
        self.temporal = GridGRU(token_width) if slots > 1 else None
        self.attention = TokenAttention(query_width, LOCAL_WIDTH if self.temporal else token_width)

    def forward(self, context: Tensor, tokens: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, 257], and the attention's weights."""
        tokens = normalised(tokens, valid)
        grid = self.temporal(tokens, valid) if self.temporal else tokens[:, 0]
        shown = valid.any(1)
        attended, weights = self.attention(context, grid, shown)
        return torch.cat([attended, shown.any(1, keepdim=True).float()], dim=1), weights

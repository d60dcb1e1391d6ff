"""The interface of a head, and the layers that several heads share."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from heads.batches.feed import Feed
from heads.batches.loading import Batch
from heads.batches.vectors import Shapes
from heads.losses import LOSSES, multi_positive
from heads.models.recurrent import Carried, Carrier, Layer
from heads.settings import Settings

LOCAL_WIDTH = 256
ATTENTION_HEADS = 4

# These are set while a user's code runs, so that nothing of ours is kept on their module.
CARRIER: ContextVar[Carrier] = ContextVar("carrier")
RUN_LOSS: ContextVar[Callable[[Tensor, Tensor], Tensor]] = ContextVar("run_loss")  # of logits and targets


class HeadOutput(NamedTuple):
    logits: Tensor  # [rows, horizons, classes]
    attention: Tensor | None = None  # [rows, 1 + tokens], with the null token first, averaged over attention heads
    speaking: Tensor | None = None  # [rows, lanes]: logits for the active-speaker loss
    own_loss: Callable[[Batch, Tensor], Tensor] | None = None  # a user's; takes the labels and the classes' shares


class Head(nn.Module):
    """A forecasting head. Subclass it, and give your class as the `fusion`: see docs/your-own-idea.md.

    It is built as `YourHead(shapes)`, where `shapes[array]` is the shape of that array at one step. `forward(batch)`
    gets `batch[array]` as [rows, steps, *shape], oldest step first, and a mask `batch[array + "_valid"]`. It returns
    logits as [rows, 10 horizons, 3 classes], or a tuple of them and anything else that `loss` needs. The classes are
    background, wearer and others.
    """

    reads: tuple[str, ...] = ()  # such as "global", "audio", "pooled", "visual", "person", "signals" and "timing"
    history: float | None = None  # the seconds of steps that end at the cutoff; with None there is no axis of steps

    def __init__(self, shapes: Shapes | None = None) -> None:
        super().__init__()

    def loss(self, output: Any, batch: Batch) -> Tensor:
        """The run's `--loss`, or outside a fit the default one. Replace it, or add to `super().loss(output, batch)`.

        `output` is what `forward` gave. Only here does `batch` also hold `targets`, `targets_valid`, `future` and
        `future_per_person`.
        """
        logits = output[0] if isinstance(output, tuple) else output
        compute = RUN_LOSS.get(lambda logits, targets: multi_positive(logits, targets, torch.empty(0)))
        return compute(logits.float(), batch["targets"].bool())

    def carry(self, layer: Layer, inputs: Tensor) -> Tensor:
        """Run a layer with state along each recording, for `--recurrent`. Takes and gives [rows, ...].

        It calls `layer(inputs, state)` as for a batch-first GRU: with [spans, steps, ...] and at first None, for its
        outputs and its next state. If you call the head yourself, the rows are one span from an empty state.
        """
        return CARRIER.get(Carrier(Carried(), self)).run(layer, inputs)


class FusionHead(Head):
    """A head with what training and scoring need besides its logits. One that has no parameters is not trained."""

    use_cuda_graph = False  # replaying a training step helps a head that has many small kernels

    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        super().__init__()
        self.settings = settings
        self.reads = settings.arrays
        self.history = settings.history
        self.scales = nn.ModuleDict()
        for array in settings.row.standardised:
            self.scales[array] = Standardiser(shapes[array][-1])

    @property
    def stored(self) -> nn.Module:
        """The module whose state a run stores."""
        return self

    def prepare(self, feed: Feed, shares: Tensor) -> None:
        """Called before training, with its rows and with how often each class is active: [horizons, classes]."""
        for array, (mean, deviation) in feed.moments.items():
            self.scales[array].load_state_dict({"mean": mean, "deviation": deviation})

    def normalised(self, batch: Batch) -> Batch:
        """The batch with its vectors on a common scale. A masked vector becomes zeros, even if it held NaN."""
        standardisers: dict[str, Any] = dict(self.scales.items())
        scaled = dict(batch)
        for name, values in batch.items():
            valid = batch.get(f"{name}_valid")
            if valid is None:
                continue
            array = "audio" if name == "sound" else name  # `sound` is the history of `audio`
            scale = standardisers.get(array, normalised)
            scaled[name] = scale(values, valid)
        return scaled

    def outputs(self, batch: Batch, carried: Carried | None = None) -> HeadOutput:
        """A recurrent head goes on from `carried`, and updates it. Without that, the batch is one fresh span."""
        return HeadOutput(self(batch))

    def probabilities(self, logits: Tensor) -> Tensor:
        return LOSSES[self.settings.loss].scores(logits)


class Standardiser(nn.Module):
    """Scales each entry by its spread in training. Normalising each vector would erase a feature of one number."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(width))
        self.deviation = nn.Buffer(torch.ones(width))

    def forward(self, values: Tensor, valid: Tensor) -> Tensor:
        usable = valid[..., None] & (self.deviation > 0)
        return torch.where(usable, (values - self.mean) / self.deviation, 0)


class BranchOutput(NamedTuple):
    """What a branch adds to `ConcatHead`. It takes the head's other vectors, joined, and a normalised batch."""

    vector: Tensor  # [rows, LOCAL_WIDTH + 1]; the last entry is 1 if the branch had any valid input
    attention: Tensor | None = None
    speaking: Tensor | None = None


def with_validity(vector: Tensor, shown: Tensor) -> Tensor:
    """Append to [rows, width] whether any of `shown` [rows, places] is true."""
    return torch.cat([vector, shown.any(1, keepdim=True).float()], dim=1)


def normalised(values: Tensor, valid: Tensor) -> Tensor:
    """Give each vector zero mean and unit variance. Layers of `global` differ in scale, so each counts alone."""
    vector_axes = values.ndim - valid.ndim
    mask = valid.view(valid.shape + (1,) * vector_axes)
    kept = torch.where(mask, values, 0)
    return functional.layer_norm(kept.float(), values.shape[-1:])


def time_code(lags: Tensor, width: int) -> Tensor:
    """Encode each lag as `width` sines and cosines, at frequencies from 10 down to 0.001 radians per unit."""
    angles = lags[..., None] * torch.logspace(1, -3, width // 2, device=lags.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1) / 2


def last_state(cell: nn.GRUCell, steps: Tensor, valid: Tensor) -> Tensor:
    """Run a GRU over [rows, steps, places, width], oldest step first. A masked step leaves the state alone."""
    state = torch.zeros_like(steps[:, 0])
    for step, shown in zip(steps.unbind(1), valid.unbind(1), strict=True):
        updated = cell(step.flatten(0, 1), state.flatten(0, 1)).view_as(state)
        state = torch.where(shown[..., None], updated, state)
    return functional.layer_norm(state, state.shape[-1:])


class Projection(nn.Module):
    """Projects one vector for each row."""

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(math.prod(shape), width)

    def forward(self, values: Tensor, valid: Tensor) -> Tensor:
        """Takes [rows, *shape] and its mask [rows]. Gives [rows, width + 1], whose last entry is the mask."""
        bit = valid[:, None].float()
        return torch.cat([self.projection(values.flatten(1)) * bit, bit], dim=1)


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
        """Takes [rows, width], finite [rows, tokens, width] and their mask. Gives [rows, 256] and the weights."""
        by_head = (ATTENTION_HEADS, -1)
        query = self.query(context).unflatten(1, by_head)
        key = self.key.weight.unflatten(0, by_head)
        value = self.value.weight.unflatten(0, by_head)
        # The axes are r for rows, h for attention heads, c for one head's channels, and d for a token's.
        probe = torch.einsum("rhc,hcd->rhd", query, key) / math.sqrt(query.shape[-1])
        scores = (probe @ tokens.mT).masked_fill(~valid[:, None], -torch.inf)
        null_score = probe @ self.null[:, None]
        weights = torch.cat([null_score, scores], dim=-1).softmax(-1)
        mixed = weights[..., :1] * self.null + weights[..., 1:] @ tokens
        attended = torch.einsum("rhd,hcd->rhc", mixed, value).flatten(1)
        return attended, weights.detach().mean(1)


class GridGRU(nn.Module):
    """One GRU, shared by the grid's positions, over each position's valid slots."""

    def __init__(self, token_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(token_width, LOCAL_WIDTH)
        self.cell = nn.GRUCell(LOCAL_WIDTH, LOCAL_WIDTH)

    def forward(self, tokens: Tensor, valid: Tensor) -> Tensor:
        """Takes [rows, slots, tokens, width] and their mask. Gives [rows, tokens, 256]."""
        return last_state(self.cell, self.projection(tokens), valid)


class VisualBranch(nn.Module):
    """Attention over one frame's tokens (SVA), or over a GRU's summary of several frames (TSVA)."""

    key = "visual"

    def __init__(self, settings: Settings, shapes: Shapes, context_width: int, slots: int) -> None:
        super().__init__()
        (token_width,) = shapes["visual"]
        self.temporal = GridGRU(token_width) if slots > 1 else None
        self.attention = TokenAttention(context_width, LOCAL_WIDTH if self.temporal else token_width)

    def forward(self, context: Tensor, batch: Batch) -> BranchOutput:
        valid = batch["visual_valid"]
        tokens = batch["visual"]
        shown = valid.any(1)
        grid = self.temporal(tokens, valid) if self.temporal else tokens[:, 0]
        attended, weights = self.attention(context, grid, shown)
        return BranchOutput(with_validity(attended, shown), weights)

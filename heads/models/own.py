"""Runs a user's own `Head`, and checks what it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from egocache import EgocacheError, running, without_cudnn
from heads.batches.feed import Feed
from heads.batches.loading import Batch, plain_copy
from heads.batches.readers import row_shapes
from heads.batches.vectors import Shapes
from heads.devices import matmul_precision
from heads.labels.targets import CLASSES, HORIZONS, has_target
from heads.losses import LOSSES
from heads.models.parts import CARRIER, RUN_LOSS, FusionHead, HeadOutput
from heads.models.recurrent import Carried, Carrier
from heads.notices import log
from heads.settings import Settings

TRIAL_ROWS = 64
ROUNDING = 1e-4


def trial_batch(feed: Feed) -> Batch:
    longest = max(feed.recordings, key=lambda recording: recording.cutoffs)
    last_rows = range(longest.cutoffs)[-TRIAL_ROWS:]
    return feed.load([(longest.id, last_rows)]).batch(slice(None))


class OwnHead(FusionHead):
    """Runs the user's class. A run stores that class's own state dict, so it can be loaded without us."""

    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        assert settings.row.code is not None
        self._name = settings.row.code.name
        kind = settings.row.code.value
        self._sizes_checked: set[int] = set()  # of the batches in which every pair of rows was tried
        self._lengths_checked: set[int] = set()  # of the spans that were tried one step at a time
        self._random = torch.Generator().manual_seed(0)
        with running(self._name):
            if settings.history != kind.history:  # its __init__ may size a layer by the history
                kind = type(kind.__name__, (kind,), {"history": settings.history})
            self.head = kind(row_shapes(settings, shapes))
        if "_modules" not in vars(self.head):
            raise EgocacheError(f"{self._name}: its __init__ must call super().__init__()")
        if (self.head.reads, self.head.history) != (kind.reads, kind.history):
            raise EgocacheError(f"{self._name}: set reads and history in the class's body, and not in its __init__")

    @property
    def stored(self) -> torch.nn.Module:
        return self.head

    @torch.no_grad()
    def prepare(self, feed: Feed, shares: Tensor) -> None:
        """Try it on a few rows, so that a mistake shows before the training. This also sizes any lazy layers."""
        batch = trial_batch(feed)
        self.eval()
        if not self(batch).isfinite().all():
            raise EgocacheError(f"{self._name}: gives logits that are not finite, before any training")
        for array in self.settings.row.added:
            spoilt = batch | {array: batch[array] * torch.nan}
            if self.logits(spoilt).isfinite().all():
                log.warning(f"{self._name} doesn't seem to use batch[{array!r}], which --with adds")
        self.train()

    def require_sized(self) -> None:
        for name, weight in self.head.named_parameters():
            if torch.nn.parameter.is_lazy(weight):
                layer, _, _ = name.rpartition(".")
                raise EgocacheError(f"{self._name}: its forward never calls its lazy layer {layer}; remove that")

    def train(self, mode: bool = True) -> "OwnHead":
        self._sizes_checked.clear()  # training may open a path between rows
        self._lengths_checked.clear()
        return super().train(mode)

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch).logits

    def outputs(self, batch: Batch, carried: Carried | None = None) -> HeadOutput:
        carried = carried if carried and self.settings.recurrent else Carried()
        if self.training:
            return self.training_outputs(batch, carried)
        if self.settings.recurrent:
            # With TF32 or cuDNN, pieces would round differently from the whole.
            with matmul_precision("ieee"), without_cudnn():
                return HeadOutput(self._checked_along_spans(batch, carried))
        logits = self.logits(batch)
        self._require_apart(batch, logits, len(logits), carried)
        return HeadOutput(logits)

    def training_outputs(self, batch: Batch, carried: Carried) -> HeadOutput:
        rows = _count_rows(batch)
        copies = 2 if rows == 1 else 1  # batch normalisation can't train on an epoch's last row alone
        batch = _repeated(batch, copies)
        logits, output = self._call(batch, carried)
        if not logits.requires_grad:
            raise EgocacheError(f"{self._name}: its logits have no gradient, so its parameters can't be trained")
        if not self.settings.row.has_own_loss:
            return HeadOutput(logits[:rows])

        def own_loss(labels: Batch, shares: Tensor) -> Tensor:
            return self._call_loss(output, batch | _repeated(_for_own_loss(labels), copies), shares)

        return HeadOutput(logits[:rows], own_loss=own_loss)

    def logits(self, batch: Batch, carried: Carried | None = None) -> Tensor:
        """The logits of the user's `forward`, without the check that its rows are apart."""
        logits, _ = self._call(batch, carried or Carried())
        return logits

    def _call(self, batch: Batch, carried: Carried) -> tuple[Tensor, Any]:
        """The logits, and all that the user's `forward` gave."""
        carrier = Carrier(carried, self)
        with _set(CARRIER, carrier), running(self._name):
            output = self.head(plain_copy(batch))
        if carrier.calls and not self.settings.recurrent:
            raise EgocacheError(f"{self._name}: carries state with self.carry, so give --recurrent")
        if self.settings.recurrent and not carrier.calls:
            raise EgocacheError(f"--recurrent has nothing to act on in {self._name}, which doesn't call self.carry")
        logits = output[0] if isinstance(output, tuple) and output else output
        due = [_count_rows(batch), HORIZONS, len(CLASSES)]
        if not _is_floats(logits, due):
            raise EgocacheError(
                f"{self._name}: forward gave {_described(logits)}; return logits as a tensor of floats {due}, "
                "or a tuple that starts with them"
            )
        return logits.float(), output

    def _call_loss(self, output: Any, batch: Batch, shares: Tensor) -> Tensor:
        compute = LOSSES[self.settings.loss].compute
        with _set(RUN_LOSS, lambda logits, targets: compute(logits, targets, shares)), running(self._name):
            loss = self.head.loss(output, plain_copy(batch))
        if not _is_floats(loss, []):
            raise EgocacheError(f"{self._name}: loss gave {_described(loss)}; return one number, as a tensor []")
        if not loss.requires_grad:
            raise EgocacheError(f"{self._name}: its loss has no gradient, so its parameters can't be trained")
        return loss.float()

    def _checked_along_spans(self, batch: Batch, carried: Carried) -> Tensor:
        if _count_rows(batch) == 1:  # as in live use, where there is nothing else to see
            return self.logits(batch, carried)
        before = self._copy_of(carried)
        logits = self.logits(batch, carried)
        self._require_pieces_equal_whole(batch, logits, before)
        self._require_apart(batch, logits, carried.spans, before)
        return logits

    def _copy_of(self, carried: Carried) -> Carried:
        """With only this head's state. A user's layer may change that in place."""
        return Carried(carried.spans, {head: deepcopy(state) for head, state in carried.states.items() if head is self})

    def _require_pieces_equal_whole(self, batch: Batch, logits: Tensor, before: Carried) -> None:
        """The prefix test: a piece is run before the next is shown, so it can't have used that.

        The first spans of each length are cut at every step, and later ones once, at random.
        """
        places = torch.arange(len(logits), device=logits.device).view(before.spans, -1)
        steps = places.shape[1]
        if steps == 1:
            return
        cuts = list(range(1, steps))
        if steps in self._lengths_checked:
            cuts = [int(torch.randint(1, steps, (), generator=self._random))]
        self._lengths_checked.add(steps)
        carried = self._copy_of(before)
        for piece in places.tensor_split(cuts, dim=1):
            chosen = piece.flatten()
            if not are_close(self.logits(_take(batch, chosen), carried), logits[chosen]):
                raise EgocacheError(
                    f"{self._name}: gives other forecasts for a recording in pieces than for all of it at once, so it "
                    "could see the future. Look for a layer that is bidirectional or lacks batch_first=True, or for "
                    "anything that passes between rows or calls outside the state of self.carry"
                )

    def _halves(self, rows: int) -> Iterator[Tensor]:
        """Ways to cut a batch in two, as masks.

        Two rows differ in some bit of their numbers, so cutting by each bit parts every pair. That takes many calls,
        so later batches of the same size are cut once, at random.
        """
        if rows in self._sizes_checked:
            yield torch.randperm(rows, generator=self._random) % 2 == 0
        else:
            self._sizes_checked.add(rows)
            for bit in range((rows - 1).bit_length()):
                yield (torch.arange(rows) >> bit) % 2 == 0

    def _require_apart(self, batch: Batch, logits: Tensor, spans: int, before: Carried) -> None:
        """The later rows of a batch are the future of its earlier ones. So replace some, and see if the rest change.

        A span is replaced whole, and is one row unless the head is recurrent. A training batch needs no such check,
        since none of its logits is scored.
        """
        if spans == 1:
            return
        places = torch.arange(spans, device=logits.device)
        rows_of = torch.arange(len(logits), device=logits.device).view(spans, -1)
        halves = (half.to(logits.device) for half in self._halves(spans))
        for kept in chain.from_iterable((half, ~half) for half in halves):
            # Real rows stand in, since a head may refuse others. They come from far away, since neighbours are alike.
            donors = places[kept].roll(spans // 4 + 1)
            chosen = torch.where(kept, places, donors[places * len(donors) // spans])
            again = self.logits(_take(batch, rows_of[chosen].flatten()), self._copy_of(before))
            if not are_close(again[rows_of[kept]], logits[rows_of[kept]]):
                raise EgocacheError(
                    f"{self._name}: its forecast for one row changes with the batch's other rows, or from call to "
                    "call, so it could see the future. Look for a layer without batch_first=True, a mean over axis 0, "
                    "state that is kept between calls, or dropout that ignores self.training"
                )


def are_close(logits: Tensor, others: Tensor) -> bool:
    return torch.allclose(logits, others, rtol=ROUNDING, atol=ROUNDING, equal_nan=True)


def _for_own_loss(labels: Batch) -> Batch:
    """Where there is no target, as past a recording's end or in the padding of a span, all of them are zero."""
    valid = has_target(labels["targets"])
    masked = {name: labels[name].float() * valid[..., None] for name in ("targets", "future", "future_per_person")}
    return masked | {"targets_valid": valid}


def _count_rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _take(batch: Batch, chosen: Tensor) -> Batch:
    return {name: rows[chosen] for name, rows in batch.items()}


def _repeated(batch: Batch, copies: int) -> Batch:
    return batch if copies == 1 else {name: torch.cat([rows] * copies) for name, rows in batch.items()}


def _is_floats(value: object, shape: list[int]) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and list(value.shape) == shape


def _described(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

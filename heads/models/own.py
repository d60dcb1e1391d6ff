"""Runs a user's own `Head`, and checks what it does."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from egocache import EgocacheError, running
from heads.batches.feed import Feed
from heads.batches.loading import Batch, plain_copy
from heads.batches.readers import row_shapes
from heads.batches.vectors import Shapes
from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import FusionHead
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
                raise EgocacheError(f"{self._name}: never calls its lazy layer {layer}; remove that")

    def train(self, mode: bool = True) -> "OwnHead":
        self._sizes_checked.clear()  # training may open a path between rows
        return super().train(mode)

    def forward(self, batch: Batch) -> Tensor:
        rows = len(batch[self.reads[0]])
        if self.training and rows == 1:  # batch normalisation can't train on an epoch's last row alone
            doubled = {name: torch.cat([row, row]) for name, row in batch.items()}
            return self.logits(doubled)[:1]
        logits = self.logits(batch)
        if not self.training and rows > 1:
            self._require_rows_apart(batch, logits)
        return logits

    def logits(self, batch: Batch) -> Tensor:
        """The user's `forward`, without the check that its rows are apart."""
        with running(self._name):
            logits = self.head(plain_copy(batch))
        due = [len(batch[self.reads[0]]), HORIZONS, len(CLASSES)]
        if not (isinstance(logits, Tensor) and logits.is_floating_point() and list(logits.shape) == due):
            found = f"{logits.dtype} {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise EgocacheError(f"{self._name}: forward gave {found}; return logits as a tensor of floats {due}")
        if self.training and not logits.requires_grad:
            raise EgocacheError(f"{self._name}: its logits have no gradient, so its parameters can't be trained")
        return logits.float()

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

    def _require_rows_apart(self, batch: Batch, logits: Tensor) -> None:
        """The later rows of a batch are the future of its earlier ones. So replace some, and see if the rest change.

        A training batch needs no such check. Its rows are shuffled, and none of its logits is scored.
        """
        places = torch.arange(len(logits), device=logits.device)
        halves = (half.to(logits.device) for half in self._halves(len(logits)))
        for kept in chain.from_iterable((half, ~half) for half in halves):
            # Real rows stand in, since a head may refuse others. They come from far away, since neighbours are alike.
            donors = places[kept].roll(len(places) // 4 + 1)
            chosen = torch.where(kept, places, donors[places * len(donors) // len(places)])
            again = self.logits({name: rows[chosen] for name, rows in batch.items()})
            if not torch.allclose(again[kept], logits[kept], rtol=ROUNDING, atol=ROUNDING, equal_nan=True):
                raise EgocacheError(
                    f"{self._name}: its forecast for one row changes with the batch's other rows, or from call to "
                    "call, so it could see the future. Look for a layer without batch_first=True, a mean over axis 0, "
                    "state that is kept between calls, or dropout that ignores self.training"
                )

"""Runs a user's own `Head`, and checks what it does."""

import torch
from torch import Tensor

from egocache import EgocacheError, running
from heads.batches.feed import Feed
from heads.batches.loading import Batch, plain_copy
from heads.batches.readers import row_shapes
from heads.batches.vectors import Shapes
from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import FusionHead
from heads.settings import Settings
from heads.wording import log

TRIAL_ROWS = 64
ROUNDING = 1e-4


class OwnHead(FusionHead):
    """Runs the user's class. A run stores that class's own state dict, so it can be loaded without us."""

    def __init__(self, settings: Settings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        assert settings.row.code is not None
        self._name, kind = settings.row.code.name, settings.row.code.value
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
        longest = max(feed.recordings, key=lambda each: each.cutoffs)
        batch = feed.load([(longest.id, range(longest.cutoffs)[-TRIAL_ROWS:])]).batch(slice(None))
        if not self.eval()(batch).isfinite().all():
            raise EgocacheError(f"{self._name}: gives logits that are not finite, before any training")
        if lazy := [name for name, each in self.head.named_parameters() if torch.nn.parameter.is_lazy(each)]:
            raise EgocacheError(f"{self._name}: never calls its lazy layer {lazy[0].rpartition('.')[0]}; remove that")
        for array in self.settings.row.added:
            if self._logits(batch | {array: batch[array] * torch.nan}).isfinite().all():
                log.warning(f"{self._name} doesn't seem to use batch[{array!r}], which --with adds")
        self.train()

    def forward(self, batch: Batch) -> Tensor:
        rows = len(batch[self.reads[0]])
        if self.training and rows == 1:  # batch normalisation can't train on an epoch's last row alone
            return self._logits({name: torch.cat([each, each]) for name, each in batch.items()})[:1]
        logits = self._logits(batch)
        if not self.training and rows > 1:
            self._require_rows_apart(batch, logits)
        return logits

    def _logits(self, batch: Batch) -> Tensor:
        with running(self._name):
            logits = self.head(plain_copy(batch))
        due = [len(batch[self.reads[0]]), HORIZONS, len(CLASSES)]
        if not (isinstance(logits, Tensor) and logits.is_floating_point() and list(logits.shape) == due):
            found = f"{logits.dtype} {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise EgocacheError(f"{self._name}: forward gave {found}; return logits as a tensor of floats {due}")
        if self.training and not logits.requires_grad:
            raise EgocacheError(f"{self._name}: its logits have no gradient, so its parameters can't be trained")
        return logits.float()

    def _require_rows_apart(self, batch: Batch, logits: Tensor) -> None:
        """The later rows of a batch are the future of its earlier ones. So replace some, and see if the rest change."""
        places = torch.arange(len(logits), device=logits.device)
        for kept in (places % 2 == 0, places % 2 == 1):
            again = self._logits({name: each[places * kept] for name, each in batch.items()})
            if not torch.allclose(again[kept], logits[kept], ROUNDING, ROUNDING, equal_nan=True):
                raise EgocacheError(
                    f"{self._name}: its forecast for one row changes with the batch's other rows, or from call to "
                    "call, so it could see the future. Look for a layer without batch_first=True, a mean over axis 0, "
                    "state that is kept between calls, or dropout that ignores self.training"
                )

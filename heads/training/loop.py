"""The training loop: a fixed number of epochs of AdamW. All seeds train from one reading of the features."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from tqdm import tqdm

from egocache import progress_bar
from heads.batches.feed import Feed
from heads.batches.loading import LoadedRows
from heads.batches.spans import shuffled_spans
from heads.devices import seeded, training_on
from heads.models.parts import FusionHead
from heads.models.recurrent import Carried
from heads.training.objective import class_shares, objective

ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.05}
MIN_GRAPH_STEPS = 20
WARM_UP = 0.05  # as a share of the training


def learning_rate(peak: float, progress: float) -> float:
    """A linear warm-up, then half a cosine down to zero."""
    return peak * min(progress / WARM_UP, (1 + math.cos(math.pi * progress)) / 2)


class AdamW:
    """PyTorch's fused update. Its own optimizer class takes seconds to import a compiler that we never use."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._means, self._squares = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
        self._steps = [each.new_zeros(()) for each in parameters]
        self.lr = parameters[0].new_zeros(())

    @property
    def state(self) -> list[Tensor]:
        return [*self._means, *self._squares, *self._steps]

    def step(self, loss: Tensor) -> None:
        self.apply([each.contiguous() for each in torch.autograd.grad(loss, self._parameters, materialize_grads=True)])

    def apply(self, gradients: list[Tensor]) -> None:
        with torch.no_grad():
            state: tuple[Any, Any, Any, Any] = self._means, self._squares, [], self._steps
            adamw(self._parameters, gradients, *state, fused=True, amsgrad=False, maximize=False, lr=self.lr, **ADAMW)


class SeedTrainer:
    """Trains the head of one seed."""

    def __init__(self, head: FusionHead, seed: int, feed: Feed, shares: Tensor) -> None:
        self._head, self._seed, self._shares = head, seed, shares
        self._settings, self._device = feed.settings, feed.device
        self._seen, self._total = 0, feed.rows * feed.settings.epochs
        self._optimizer = AdamW(trainable(head))
        self._summed_loss = torch.zeros((), device=feed.device)

    def learn(self, loaded: LoadedRows, bar: tqdm) -> None:
        """Take one pass over the loaded rows, in a random order."""
        settings, step = self._settings, partial(self._step, loaded)
        with seeded(self._device, self._seed, self._seen + 1):
            steps, counts = self._order(loaded)
            as_graph = self._device.type == "cuda" and self._head.use_cuda_graph and len(steps) > MIN_GRAPH_STEPS
            # Whole spans can make a step larger than was asked for. Adam's rate grows with the root of a step's size.
            peak = settings.lr * math.sqrt(max(1, steps[0].numel() / settings.batch_size))
            full_step: Callable[[Tensor], None] = step
            for number, (chosen, count) in enumerate(zip(steps, counts, strict=True)):
                if number == 1 and as_graph:
                    full_step = _as_graph(step, chosen)
                progress = (self._seen + count / 2) / self._total
                self._optimizer.lr.fill_(peak if settings.schedule == "constant" else learning_rate(peak, progress))
                (full_step if len(chosen) == len(steps[0]) else step)(chosen)
                self._seen += count
                bar.update(count)

    def _order(self, loaded: LoadedRows) -> tuple[Sequence[Tensor], list[int]]:
        """The rows of each step, as [rows] or as an arrangement of spans, and how many there are."""
        if not self._settings.recurrent:
            steps = torch.randperm(len(loaded)).to(self._device).split(self._settings.batch_size)
            return steps, list(map(len, steps))
        spans = shuffled_spans(loaded.stretches(), self._settings)
        counts = [int((each >= 0).sum()) for each in spans]
        return torch.cat(list(spans)).to(self._device).split(len(spans[0])), counts

    def _step(self, loaded: LoadedRows, chosen: Tensor) -> None:
        batch, labels = loaded.batch(rows := chosen.flatten()), loaded.labels(rows)
        if self._settings.recurrent:
            inside = rows[:, None] >= 0
            labels |= {"targets": labels["targets"] & inside[..., None], "inside": inside}
        loss = objective(self._head.outputs(batch, Carried(len(chosen))), batch, labels, self._settings, self._shares)
        self._summed_loss.add_(loss.detach() * (rows >= 0).sum())
        self._optimizer.step(loss)

    def take_loss(self) -> float:
        """The sum of the rows' losses since the last call."""
        summed = float(self._summed_loss)
        self._summed_loss.zero_()
        return summed


def trainable(head: FusionHead) -> list[Tensor]:
    return [each for each in head.parameters() if each.requires_grad]


def _as_graph(step: Callable[[Tensor], None], like: Tensor) -> Callable[[Tensor], None]:
    """Record a step that has run once, to replay it: launching its small kernels takes longer than running them."""
    graph, argument = torch.cuda.CUDAGraph(), like.clone()
    # Other threads are reading the next load meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step(argument)

    def replay(chosen: Tensor) -> None:
        argument.copy_(chosen)
        graph.replay()

    return replay


def train(
    feed: Feed, progress: bool, after_epoch: Callable[[int, list[FusionHead], list[float]], None]
) -> list[FusionHead]:
    """A head for each seed, as it is after the last epoch. `after_epoch` gets each epoch's heads and mean losses."""
    settings, device, heads, seen = feed.settings, feed.device, [], 0
    shares = class_shares(feed.recordings).to(device)
    for seed in settings.seeds:
        with seeded(device, seed):
            heads.append(settings.row.model(settings, feed.shapes).to(device))
            heads[-1].prepare(feed, shares)
    if trainable(heads[0]):
        trainers = [SeedTrainer(head, seed, feed, shares) for head, seed in zip(heads, settings.seeds, strict=True)]
        total = feed.rows * settings.epochs * len(trainers)
        with training_on(device), progress_bar("training", "rows", total=total, shown=progress) as bar:
            for loaded in feed.loads(settings.epochs, shuffle=True):
                for head, trainer in zip(heads, trainers, strict=True):
                    head.train()
                    trainer.learn(loaded, bar)
                if not (seen := seen + len(loaded)) % feed.rows:
                    losses = [trainer.take_loss() / feed.rows for trainer in trainers]
                    bar.set_postfix(loss=f"{sum(losses) / len(losses):.4f}", refresh=False)
                    after_epoch(seen // feed.rows, [head.eval() for head in heads], losses)
    return [head.eval() for head in heads]

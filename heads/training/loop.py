"""Fixed epochs of AdamW, for several seeds from one reading of the features."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from tqdm import tqdm

from heads.batches.feed import Feed, Window
from heads.models import build_head
from heads.models.parts import Head, Shapes
from heads.models.rules import Prior
from heads.settings import Settings, fusion_of
from heads.training.losses import class_shares, objective

ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.05}
MIN_GRAPH_STEPS = 20
WARM_UP = 0.05  # of the training


def learning_rate(peak: float, progress: float) -> float:
    """A linear warm-up, then half a cosine down to zero."""
    return peak * min(progress / WARM_UP, (1 + math.cos(math.pi * progress)) / 2)


@contextmanager
def seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """A seed's randomness depends neither on the seeds beside it nor on the caller's, which it leaves alone."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        with torch.cuda.device(device):
            yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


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

    def descend(self, loss: Tensor) -> None:
        self.apply([each.contiguous() for each in torch.autograd.grad(loss, self._parameters)])

    def apply(self, gradients: list[Tensor]) -> None:
        with torch.no_grad():
            state: tuple[Any, Any, Any, Any] = self._means, self._squares, [], self._steps
            adamw(self._parameters, gradients, *state, fused=True, amsgrad=False, maximize=False, lr=self.lr, **ADAMW)


class Learner:
    def __init__(self, shapes: Shapes, settings: Settings, seed: int, device: torch.device, feed: Feed) -> None:
        self._settings, self._seed, self._device = settings, seed, device
        self._seen, self._total = 0, feed.rows * settings.epochs
        self._shares = class_shares(feed.examples).to(device)
        with seeded(device, seed):
            self.head = build_head(settings, shapes).to(device)
        self._optimizer = AdamW(list(self.head.parameters()))

    def learn(self, window: Window, bar: tqdm) -> None:
        settings, size = self._settings, self._settings.batch_size
        # EgoSpeak's models have kernels long enough to hide their launches.
        as_graph = self._device.type == "cuda" and fusion_of(settings).family != "egospeak"

        def step(chosen: Tensor) -> None:
            batch = window.batch(chosen)
            self._optimizer.descend(objective(self.head(batch), batch, window.targets(chosen), settings, self._shares))

        with seeded(self._device, self._seed, self._seen + 1):
            full_step: Callable[[Tensor], None] = step
            for number, chosen in enumerate(torch.randperm(len(window)).to(self._device).split(size)):
                if number == 1 and as_graph and len(window) > MIN_GRAPH_STEPS * size:
                    full_step = _as_graph(step, chosen)
                progress = (self._seen + len(chosen) / 2) / self._total
                self._optimizer.lr.fill_(learning_rate(self._settings.lr, progress))
                (full_step if len(chosen) == size else step)(chosen)
                self._seen += len(chosen)
                bar.update(len(chosen))


def _as_graph(step: Callable[[Tensor], None], like: Tensor) -> Callable[[Tensor], None]:
    """Record a step that has run once, to replay it: launching its small kernels takes longer than running them."""
    graph, argument = torch.cuda.CUDAGraph(), like.clone()
    # Other threads are reading the next window meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step(argument)

    def replay(chosen: Tensor) -> None:
        argument.copy_(chosen)
        graph.replay()

    return replay


def train(shapes: Shapes, feed: Feed, settings: Settings, device: torch.device, progress: bool) -> list[Head]:
    """A head for each seed, as it stands after the last epoch."""
    if fusion_of(settings).family == "rule":
        if isinstance(rule := build_head(settings, shapes).to(device), Prior):
            rule.shares.copy_(class_shares(feed.examples))
        return [rule] * len(settings.seeds)
    learners = [Learner(shapes, settings, seed, device, feed) for seed in settings.seeds]
    total = feed.rows * settings.epochs * len(learners)
    with training_on(device), tqdm(total=total, desc="training", unit=" rows", disable=not progress) as bar:
        for window in feed.windows(settings.epochs, shuffle=True):
            for learner in learners:
                learner.learn(window, bar)
    return [learner.head.eval() for learner in learners]

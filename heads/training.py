"""Fixed epochs of AdamW, for several seeds from one reading of the features."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from heads.batches import Feed, Window
from heads.corpus import Corpus
from heads.model import Head
from heads.settings import FUSIONS, Settings

WEIGHT_DECAY = 0.05
WARM_UP = 0.05  # of the training


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    """EgoSpeak's multi-positive cross-entropy: the target over its L2 norm weighs the log-softmax, pair by pair."""
    positives = targets.sum(-1, keepdim=True)
    return -(targets * positives.clamp(min=1).rsqrt() * logits.log_softmax(-1)).sum() / (positives > 0).sum().clamp(
        min=1
    )


def learning_rate(peak: float, progress: float) -> float:
    """A linear warm-up, then half a cosine down to zero."""
    return peak * min(progress / WARM_UP, (1 + math.cos(math.pi * progress)) / 2)


@contextmanager
def _seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """A seed's randomness depends neither on the seeds beside it nor on the caller's, which it leaves alone."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


@contextmanager
def _tensor_cores(device: torch.device) -> Iterator[None]:
    before = torch.backends.cuda.matmul.fp32_precision
    if device.type == "cuda":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


class Learner:
    def __init__(self, corpus: Corpus, settings: Settings, seed: int, device: torch.device, rows: int) -> None:
        self._settings, self._seed, self._device = settings, seed, device
        self._seen, self._total = 0, rows * settings.epochs
        with _seeded(device, seed):
            self.head = Head(FUSIONS[settings.fusion], corpus.shapes).to(device)
        self._optimizer = torch.optim.AdamW(self.head.parameters(), weight_decay=WEIGHT_DECAY, fused=True)

    def learn(self, window: Window, bar: tqdm) -> None:
        with _seeded(self._device, self._seed, self._seen + 1):
            order = torch.randperm(len(window)).to(self._device)
            for chosen in order.tensor_split(math.ceil(len(window) / self._settings.batch_size)):
                progress = (self._seen + len(chosen) / 2) / self._total
                self._optimizer.param_groups[0]["lr"] = learning_rate(self._settings.lr, progress)
                batch = window.batch(chosen)
                loss(self.head(batch), batch["targets"]).backward()
                self._optimizer.step()
                self._optimizer.zero_grad()
                self._seen += len(chosen)
                bar.update(len(chosen))


def train(corpus: Corpus, feed: Feed, settings: Settings, device: torch.device, progress: bool) -> list[Head]:
    """A head for each seed, as it stands after the last epoch."""
    learners = [Learner(corpus, settings, seed, device, feed.rows) for seed in settings.seeds]
    total = feed.rows * settings.epochs * len(learners)
    with _tensor_cores(device), tqdm(total=total, desc="training", unit=" rows", disable=not progress) as bar:
        for window in feed.windows(settings.epochs, shuffle=True):
            for learner in learners:
                learner.learn(window, bar)
    return [learner.head.eval() for learner in learners]


@torch.no_grad()
def predict(heads: Sequence[Head], feed: Feed, batch_size: int, device: torch.device) -> np.ndarray:
    """Probabilities, [heads, rows, horizons, classes]."""
    parts = []
    for window in feed.windows(1, shuffle=False):
        for chosen in torch.arange(len(window), device=device).split(batch_size):
            batch = window.batch(chosen)
            parts.append(torch.stack([head(batch).softmax(-1) for head in heads]))
    return torch.cat(parts, dim=1).cpu().numpy()

"""Trains a LoRA adapter and its head. The minutes of media are shuffled into groups, with a checkpoint after each."""

import math
from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from egocache import EgocacheError, Tunable, TuningPass, progress_bar
from egocache.constants import BLOCK_STEPS
from heads.batches.feed import Feed
from heads.batches.loading import LoadedRows
from heads.devices import seeded, training_on
from heads.labels.targets import ROWS_PER_MINUTE
from heads.models.parts import FusionHead
from heads.settings import Tuning
from heads.training.checkpoint import TuningCheckpoint
from heads.training.loop import AdamW, learning_rate
from heads.training.losses import class_shares, objective

GROUP_MINUTES = 12  # their tokens take 1.3 GB with qwen3b
MAX_GRADIENT_NORM = 1.0


class LoraTrainer:
    def __init__(self, model: Tunable, head: FusionHead, feed: Feed, tuning: Tuning) -> None:
        self.model, self.head, self._feed, self._settings, self._tuning = model, head, feed, feed.settings, tuning
        head.to(model.device).train(not tuning.fixed_head).requires_grad_(not tuning.fixed_head)
        self.parameters = [*model.parameters.values(), *(each for each in head.parameters() if each.requires_grad)]
        self._optimizer, self._shares = AdamW(self.parameters), class_shares(feed.recordings).to(model.device)
        self._rows = {
            (recording.id, start // ROWS_PER_MINUTE): range(recording.cutoffs)[start:][:ROWS_PER_MINUTE]
            for recording in feed.recordings
            for start in range(0, recording.cutoffs, ROWS_PER_MINUTE)
        }
        minutes, random = list(self._rows), np.random.default_rng(feed.settings.seeds[0])
        self._groups = [
            [minutes[index] for index in group]
            for _ in range(tuning.epochs)
            for group in np.array_split(random.permutation(len(minutes)), math.ceil(len(minutes) / GROUP_MINUTES))
        ]
        self.losses: list[float] = []  # the mean of each finished group

    def run(self, checkpoint: TuningCheckpoint, progress: bool) -> None:
        """Train to the end, going on from the checkpoint if there is one."""
        state = [*self.parameters, *self._optimizer.state]
        if checkpoint.path.exists():
            self.losses = checkpoint.restore(state)
        device, done = self.model.device, len(self.losses)
        total = self._feed.rows * self._tuning.epochs
        self.seen = sum(len(self._rows[minute]) for group in self._groups[:done] for minute in group)
        bar = progress_bar("tuning", "cutoffs", total=total, done=self.seen, shown=progress)
        with bar, training_on(device), closing(self.model.passes(self._groups[done:])) as groups:
            for number in range(done, len(self._groups)):
                with seeded(device, self._settings.seeds[0], number):
                    self.losses.append(self._learn(next(groups), total, bar))
                if not (math.isfinite(self.losses[-1]) and all(each.isfinite().all() for each in self.parameters)):
                    checkpoint.path.unlink(missing_ok=True)
                    raise EgocacheError(f"the tuning diverged; give a lower --lr than {self._tuning.lr:g}")
                bar.set_postfix(loss=f"{self.losses[-1]:.4f}")
                checkpoint.save(state, self.losses)
        self.head.eval()

    def _learn(self, passes: Sequence[TuningPass], total: int, bar: tqdm) -> float:
        """Train on one group and give its mean loss. A pass is one block, and a step adds up random passes."""
        loaded, device = self._feed.load([(each.recording, each.rows) for each in passes]), self.model.device
        rows = torch.arange(len(loaded), device=device).split([len(each.rows) for each in passes])
        pairs = [int(loaded.labels(own)["targets"].any(2).sum()) for own in rows]
        summed = torch.zeros((), device=device)
        for step in torch.randperm(len(passes)).split(max(1, round(self._settings.batch_size / BLOCK_STEPS))):
            chosen, gradients = step.tolist(), [torch.zeros_like(each) for each in self.parameters]
            counted, cutoffs = max(1, sum(pairs[index] for index in chosen)), sum(len(rows[index]) for index in chosen)
            for index in chosen:
                loss, own = self._differentiate(passes[index], loaded, rows[index])
                torch._foreach_add_(gradients, own, alpha=pairs[index] / counted)
                summed += loss * pairs[index]
            torch._foreach_mul_(gradients, (MAX_GRADIENT_NORM / torch.nn.utils.get_total_norm(gradients)).clamp(max=1))
            self._optimizer.lr.fill_(learning_rate(self._tuning.lr, (self.seen + cutoffs / 2) / total))
            self._optimizer.apply(gradients)
            self.seen += cutoffs
            bar.update(cutoffs)
        return float(summed) / max(1, sum(pairs))

    def _differentiate(self, one: TuningPass, loaded: LoadedRows, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        def attempt() -> tuple[Tensor, list[Tensor]]:
            batch = loaded.batch(rows)
            batch["global"] = one.states()[:, -batch["global"].shape[1] :]
            loss = objective(self.head.outputs(batch), batch, loaded.labels(rows), self._settings, self._shares)
            return loss.detach(), list(torch.autograd.grad(loss, self.parameters))

        # Try again outside the handler, whose traceback would keep the failed pass in memory.
        with suppress(torch.OutOfMemoryError):
            return attempt()
        if not self.model.save_memory():
            raise EgocacheError("out of GPU memory; free the card, or adapt fewer layers with --upper")
        return self._differentiate(one, loaded, rows)

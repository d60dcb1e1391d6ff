"""Trains a LoRA adapter and its head. The minutes of media are shuffled into groups, with a checkpoint after each."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from egocache import EgocacheError, Tunable, TuningPass, counted, progress_bar
from egocache.constants import BLOCK_STEPS
from heads.batches.feed import Feed
from heads.batches.loading import LoadedRows
from heads.devices import seeded, training_on
from heads.labels.targets import ROWS_PER_MINUTE
from heads.models.parts import FusionHead
from heads.notices import log
from heads.settings import Tuning
from heads.training.checkpoint import TuningCheckpoint
from heads.training.loop import AdamW, learning_rate
from heads.training.objective import class_shares, objective

GROUP_MINUTES = 12  # their tokens take 1.3 GB with qwen3b
MAX_GRADIENT_NORM = 1.0


class _Block(NamedTuple):
    shown: TuningPass
    rows: Tensor  # among those that are loaded
    pairs: int  # of a cutoff and a horizon that have a target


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
        self._at_once = model.passes_at_once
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
        """Train on one group and give its mean loss. A step adds up random blocks."""
        loaded, device = self._feed.load([(each.recording, each.rows) for each in passes]), self.model.device
        rows = torch.arange(len(loaded), device=device).split([len(each.rows) for each in passes])
        blocks = [
            _Block(each, own, int(loaded.labels(own)["targets"].any(2).sum()))
            for each, own in zip(passes, rows, strict=True)
        ]
        summed = torch.zeros((), device=device)
        for step in torch.randperm(len(blocks)).split(max(1, round(self._settings.batch_size / BLOCK_STEPS))):
            chosen = [blocks[index] for index in step.tolist()]
            gradients, cutoffs = list(map(torch.zeros_like, self.parameters)), sum(len(each.rows) for each in chosen)
            for pairs, loss, own in self._in_turns(chosen, loaded):
                torch._foreach_add_(gradients, own, alpha=pairs / _count_pairs(chosen))
                summed += loss * pairs
            torch._foreach_mul_(gradients, (MAX_GRADIENT_NORM / torch.nn.utils.get_total_norm(gradients)).clamp(max=1))
            self._optimizer.lr.fill_(learning_rate(self._tuning.lr, (self.seen + cutoffs / 2) / total))
            self._optimizer.apply(gradients)
            self.seen += cutoffs
            bar.update(cutoffs)
        return float(summed) / _count_pairs(blocks)

    def _in_turns(self, waiting: Sequence[_Block], loaded: LoadedRows) -> Iterator[tuple[int, Tensor, list[Tensor]]]:
        """Take as many blocks at a time as fit. Yields their count of pairs, their mean loss and its gradients."""
        while together := waiting[: self._at_once]:
            found = None
            # Try again outside the handler, whose traceback would keep the failed pass in memory.
            with suppress(torch.OutOfMemoryError):
                found = self._differentiate(together, loaded)
            if found:
                yield _count_pairs(together), *found
                waiting = waiting[len(together) :]
            elif len(together) > 1:
                self._at_once = len(together) - 1
                log.warning(f"out of GPU memory; going on with {counted(self._at_once, 'block')} at a time")
            elif not self.model.save_memory():
                raise EgocacheError("out of GPU memory; free the card, or adapt fewer layers with --upper")

    def _differentiate(self, blocks: Sequence[_Block], loaded: LoadedRows) -> tuple[Tensor, list[Tensor]]:
        """The head takes one block at a time, so that its dropout and its losses don't depend on how many fit."""
        losses = []
        for block, states in zip(blocks, self.model.states([each.shown for each in blocks]), strict=True):
            batch, labels = loaded.batch(block.rows), loaded.labels(block.rows)
            batch["global"] = states[:, -batch["global"].shape[1] :]
            own = objective(self.head.outputs(batch), batch, labels, self._settings, self._shares)
            losses.append(own * (block.pairs / _count_pairs(blocks)))
        loss = torch.stack(losses).sum()
        return loss.detach(), list(torch.autograd.grad(loss, self.parameters))


def _count_pairs(blocks: Sequence[_Block]) -> int:
    """At least 1, since it is divided by."""
    return max(1, sum(block.pairs for block in blocks))

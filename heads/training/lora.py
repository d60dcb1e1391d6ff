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
from heads.labels.targets import ROWS_PER_MINUTE, has_target
from heads.models.parts import FusionHead
from heads.notices import log
from heads.settings import Tuning
from heads.training.checkpoint import TuningCheckpoint
from heads.training.loop import AdamW, learning_rate, trainable
from heads.training.objective import class_shares, objective

GROUP_MINUTES = 12  # their tokens take 1.3 GB with qwen3b
MAX_GRADIENT_NORM = 1.0


class _Minute(NamedTuple):
    recording: str
    number: int


class _Block(NamedTuple):
    shown: TuningPass
    rows: Tensor  # among those that are loaded
    pairs: int  # of a cutoff and a horizon that have a target


class LoraTrainer:
    def __init__(self, model: Tunable, head: FusionHead, feed: Feed, tuning: Tuning) -> None:
        self.model = model
        self.head = head
        self._feed = feed
        self._settings = feed.settings
        self._tuning = tuning
        head.to(model.device)
        head.train(not tuning.fixed_head)
        head.requires_grad_(not tuning.fixed_head)
        self.parameters = [*model.parameters.values(), *trainable(head)]
        self._optimizer = AdamW(self.parameters)
        self._shares = class_shares(feed.recordings).to(model.device)
        self._cutoffs_in = _minutes_of(feed)
        self._groups = _shuffled_groups(list(self._cutoffs_in), tuning.epochs, feed.settings.seeds[0])
        self._at_once = model.passes_at_once
        self.losses: list[float] = []  # the mean of each finished group

    def run(self, checkpoint: TuningCheckpoint, progress: bool) -> None:
        """Train to the end, going on from the checkpoint if there is one."""
        state = [*self.parameters, *self._optimizer.state]
        if checkpoint.path.exists():
            self.losses = checkpoint.restore(state)
        device = self.model.device
        done = len(self.losses)
        total = self._feed.rows * self._tuning.epochs
        self.seen = sum(self._cutoffs_in[minute] for group in self._groups[:done] for minute in group)
        bar = progress_bar("tuning", "cutoffs", total=total, done=self.seen, shown=progress)
        with bar, training_on(device), closing(self.model.passes(self._groups[done:])) as groups:
            for number in range(done, len(self._groups)):
                with seeded(device, self._settings.seeds[0], number):
                    loss = self._learn(next(groups), total, bar)
                self.losses.append(loss)
                if self._has_diverged(loss):
                    checkpoint.path.unlink(missing_ok=True)
                    raise EgocacheError(f"the tuning diverged; give a lower --lr than {self._tuning.lr:g}")
                bar.set_postfix(loss=f"{loss:.4f}")
                checkpoint.save(state, self.losses)
        self.head.eval()

    def _has_diverged(self, loss: float) -> bool:
        return not math.isfinite(loss) or not all(parameter.isfinite().all() for parameter in self.parameters)

    def _learn(self, passes: Sequence[TuningPass], total: int, bar: tqdm) -> float:
        """Train on one group and give its mean loss. A step adds up random blocks."""
        kept = {recording.id: recording.cutoffs for recording in self._feed.recordings}
        passes = [shown for shown in passes if shown.rows.stop <= kept[shown.recording]]  # `--hours` may cut a minute
        loaded = self._feed.load([(shown.recording, shown.rows) for shown in passes])
        blocks = self._blocks_of(passes, loaded)
        blocks_a_step = max(1, round(self._settings.batch_size / BLOCK_STEPS))
        summed_loss = torch.zeros((), device=self.model.device)
        for step in torch.randperm(len(blocks)).split(blocks_a_step):
            chosen = [blocks[index] for index in step.tolist()]
            gradients = [torch.zeros_like(parameter) for parameter in self.parameters]
            for pairs, loss, turn_gradients in self._in_turns(chosen, loaded):
                torch._foreach_add_(gradients, turn_gradients, alpha=pairs / _count_pairs(chosen))
                summed_loss += loss * pairs
            _clip(gradients)

            cutoffs = sum(len(block.rows) for block in chosen)
            progress = (self.seen + cutoffs / 2) / total
            self._optimizer.lr.fill_(learning_rate(self._tuning.lr, progress))
            self._optimizer.apply(gradients)
            self.seen += cutoffs
            bar.update(cutoffs)
        return float(summed_loss) / _count_pairs(blocks)

    def _blocks_of(self, passes: Sequence[TuningPass], loaded: LoadedRows) -> list[_Block]:
        all_rows = torch.arange(len(loaded), device=self.model.device)
        sizes = [len(shown.rows) for shown in passes]
        blocks = []
        for shown, rows in zip(passes, all_rows.split(sizes), strict=True):
            scored = has_target(loaded.labels(rows)["targets"])
            blocks.append(_Block(shown, rows, int(scored.sum())))
        return blocks

    def _in_turns(self, waiting: Sequence[_Block], loaded: LoadedRows) -> Iterator[tuple[int, Tensor, list[Tensor]]]:
        """Take as many blocks at a time as fit. Yields their count of pairs, their mean loss and its gradients."""
        while waiting:
            together = waiting[: self._at_once]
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
        all_states = self.model.states([block.shown for block in blocks])
        for block, states in zip(blocks, all_states, strict=True):
            batch = loaded.batch(block.rows)
            labels = loaded.labels(block.rows)
            layers = batch["global"].shape[1]
            batch["global"] = states[:, -layers:]
            block_loss = objective(self.head.outputs(batch), batch, labels, self._settings, self._shares)
            losses.append(block_loss * (block.pairs / _count_pairs(blocks)))
        loss = torch.stack(losses).sum()
        return loss.detach(), list(torch.autograd.grad(loss, self.parameters))


def _minutes_of(feed: Feed) -> dict[_Minute, int]:
    """Each minute of each recording, with its number of cutoffs."""
    minutes = {}
    for recording in feed.recordings:
        for number, start in enumerate(range(0, recording.cutoffs, ROWS_PER_MINUTE)):
            minutes[_Minute(recording.id, number)] = min(ROWS_PER_MINUTE, recording.cutoffs - start)
    return minutes


def _shuffled_groups(minutes: Sequence[_Minute], epochs: int, seed: int) -> list[list[_Minute]]:
    random = np.random.default_rng(seed)
    groups_an_epoch = math.ceil(len(minutes) / GROUP_MINUTES)
    groups = []
    for _ in range(epochs):
        order = random.permutation(len(minutes))
        for indices in np.array_split(order, groups_an_epoch):
            groups.append([minutes[index] for index in indices])
    return groups


def _clip(gradients: list[Tensor]) -> None:
    norm = torch.nn.utils.get_total_norm(gradients)
    torch._foreach_mul_(gradients, (MAX_GRADIENT_NORM / norm).clamp(max=1))


def _count_pairs(blocks: Sequence[_Block]) -> int:
    """At least 1, since it is divided by."""
    return max(1, sum(block.pairs for block in blocks))

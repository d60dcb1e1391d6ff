"""The training of adapter and head. Minutes are shuffled into groups, and each group ends in a checkpoint."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from tqdm import tqdm

from egocache import EgocacheError, Tunable
from heads.batches.feed import Feed, Window
from heads.batches.vectors import BLOCK_ROWS
from heads.labels.targets import ROWS_PER_MINUTE
from heads.models.parts import Head
from heads.runs.destination import is_checkpoint_of
from heads.settings import Settings, Tuning
from heads.training.loop import AdamW, learning_rate, seeded, training_on
from heads.training.losses import class_shares, objective

GROUP_MINUTES = 12  # their tokens take 1.3 GB with the 3B
MAX_GRADIENT_NORM = 1.0


class Descent:
    def __init__(self, model: Tunable, head: Head, feed: Feed, settings: Settings, tuning: Tuning) -> None:
        self._model, self._head, self._feed, self._settings, self._tuning = model, head, feed, settings, tuning
        head.to(model.device).train(not tuning.fixed_head).requires_grad_(not tuning.fixed_head)
        self.parameters = [*model.parameters.values(), *(each for each in head.parameters() if each.requires_grad)]
        self._optimizer, self._shares = AdamW(self.parameters), class_shares(feed.examples).to(model.device)
        self._rows = {
            (example.id, start // ROWS_PER_MINUTE): range(len(example.targets))[start:][:ROWS_PER_MINUTE]
            for example in feed.examples
            for start in range(0, len(example.targets), ROWS_PER_MINUTE)
        }
        minutes, random = list(self._rows), np.random.default_rng(settings.seeds[0])
        self._groups = [
            [minutes[index] for index in group]
            for _ in range(tuning.epochs)
            for group in np.array_split(random.permutation(len(minutes)), math.ceil(len(minutes) / GROUP_MINUTES))
        ]
        self.losses: list[float] = []  # the mean of each finished group

    def run(self, checkpoint: Path, identity: Mapping[str, Any], progress: bool) -> None:
        if checkpoint.exists():
            self._restore(checkpoint, identity)
        device, done = self._model.device, len(self.losses)
        total = self._feed.rows * self._tuning.epochs
        self.seen = sum(len(self._rows[minute]) for group in self._groups[:done] for minute in group)
        bar = tqdm(total=total, initial=self.seen, desc="tuning", unit=" cutoffs", disable=not progress)
        with bar, training_on(device), closing(self._model.passes(self._groups[done:])) as groups:
            for number in range(done, len(self._groups)):
                with seeded(device, self._settings.seeds[0], number):
                    self.losses.append(self._learn(next(groups), total, bar))
                if not (math.isfinite(self.losses[-1]) and all(each.isfinite().all() for each in self.parameters)):
                    checkpoint.unlink(missing_ok=True)
                    raise EgocacheError(f"the tuning diverged; give a lower --lr than {self._tuning.lr:g}")
                bar.set_postfix(loss=f"{self.losses[-1]:.4f}")
                self._save(checkpoint, identity)
        self._head.eval()

    def _learn(self, passes: Sequence[Any], total: int, bar: tqdm) -> float:
        """A step takes blocks from all over the group, a pass each."""
        window, device = self._feed.load([(each.recording, each.rows) for each in passes]), self._model.device
        rows = torch.arange(len(window), device=device).split([len(each.rows) for each in passes])
        pairs = [int(window.targets(own)["targets"].any(2).sum()) for own in rows]
        summed = torch.zeros((), device=device)
        for step in torch.randperm(len(passes)).split(max(1, round(self._settings.batch_size / BLOCK_ROWS))):
            chosen, gradients = step.tolist(), [torch.zeros_like(each) for each in self.parameters]
            counted, cutoffs = max(1, sum(pairs[index] for index in chosen)), sum(len(rows[index]) for index in chosen)
            for index in chosen:
                loss, own = self._differentiate(passes[index], window, rows[index])
                torch._foreach_add_(gradients, own, alpha=pairs[index] / counted)
                summed += loss * pairs[index]
            torch._foreach_mul_(gradients, (MAX_GRADIENT_NORM / torch.nn.utils.get_total_norm(gradients)).clamp(max=1))
            self._optimizer.lr.fill_(learning_rate(self._tuning.lr, (self.seen + cutoffs / 2) / total))
            self._optimizer.apply(gradients)
            self.seen += cutoffs
            bar.update(cutoffs)
        return float(summed) / max(1, sum(pairs))

    def _differentiate(self, one: Any, window: Window, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        def attempt() -> tuple[Tensor, list[Tensor]]:
            batch = window.batch(rows)
            batch["global"] = one.states()[:, -batch["global"].shape[1] :]
            loss = objective(self._head(batch), batch, window.targets(rows), self._settings, self._shares)
            return loss.detach(), list(torch.autograd.grad(loss, self.parameters))

        # Try again outside the handler, whose traceback would keep the failed pass in memory.
        with suppress(torch.OutOfMemoryError):
            return attempt()
        if not self._model.save_memory():
            raise EgocacheError("out of GPU memory; free the card, or adapt fewer layers with --upper")
        return self._differentiate(one, window, rows)

    def _state(self) -> dict[str, Tensor]:
        return {str(number): each.detach() for number, each in enumerate([*self.parameters, *self._optimizer.state])}

    def _save(self, path: Path, identity: Mapping[str, Any]) -> None:
        partial = path.with_name(f".{path.name}.partial")
        notes = {"identity": json.dumps(identity), "losses": json.dumps(self.losses)}
        try:
            partial.write_bytes(save(self._state(), notes))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _restore(self, path: Path, identity: Mapping[str, Any]) -> None:
        try:
            with safe_open(path, "pt") as file:
                notes, state = file.metadata() or {}, self._state()
                if not is_checkpoint_of(path, identity):
                    raise EgocacheError(
                        f"{path}: is of a tuning with other settings; delete it or choose another --out"
                    )
                self.losses = msgspec.json.decode(notes.get("losses", ""), type=list[float])
                for name, tensor in state.items():
                    tensor.copy_(file.get_tensor(name))
        except (SafetensorError, msgspec.DecodeError):
            raise EgocacheError(f"{path}: is damaged; delete it to start again") from None

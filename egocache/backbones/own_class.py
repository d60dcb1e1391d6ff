"""The user's own class as an encoder with state. Each recording gets a new instance, which hears each step once.

Instances could still share state, through the class or a global. So new ones are given old inputs again.
"""

import inspect
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.choice import ModelSettings
from egocache.backbones.custom import noise_for
from egocache.backbones.fixed_inputs import fixed_inputs_in_a_row, with_channels
from egocache.backbones.function import Function, Instance, results_for, split_into_steps
from egocache.backbones.interface import Listener, Model, Reference
from egocache.backbones.transformer.ops import Ops
from egocache.errors import EgocacheError
from egocache.own_code.loading import Code
from egocache.store.behaviour import condense, results_disagreement

OPENING_STEPS = 15  # at a recording's start, which a new instance hears again before rows are stored
Opening = list[tuple[np.ndarray, np.ndarray]]  # each step's samples and row


class OwnClass(Function):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        kind = self._code.value
        if not any("__call__" in vars(base) for base in kind.__mro__):
            raise EgocacheError(f"{self.name}: needs a method __call__(self, samples), which returns one vector")
        try:
            inspect.signature(kind).bind()
        except TypeError as error:
            raise EgocacheError(f"{self.name}: is built with no arguments, so give each a default ({error})") from None
        self._openings: list[Opening] = []  # of the first recording and of the latest

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        self._require_same_behaviour()  # a worker imports the class afresh, without what a script has changed
        self._openings.clear()
        model = Model()
        model.ops = ops
        model.listen = lambda: self._listen(ops)
        return model

    def _listen(self, ops: Ops) -> Listener:
        instance = Instance(self._code)
        opening: Opening = []
        self._openings[1:] = [opening]

        def listener(samples: np.ndarray) -> Tensor:
            rows = []
            for step in split_into_steps(samples):
                row = instance(step)
                self._require_usable(row, step, None, f"the sound before {instance.seconds:g} s")
                rows.append(row)
                if len(opening) < OPENING_STEPS:
                    opening.append((step.copy(), row))
            return ops.upload(np.stack(rows).astype(np.float32))

        return listener

    def require_unchanged(self) -> None:
        for opening in filter(None, self._openings):
            steps, rows = zip(*opening, strict=True)
            again = Instance(self._code).hear(np.concatenate(steps))
            self._refuse(results_disagreement(_as_record(np.concatenate(rows)), _as_record(again)))
        self._require_same_behaviour()

    def _require_no_leak(self) -> None:
        """One instance hears the fixed sounds again, while a second is built and hears other sound in between."""
        instance = Instance(self._code)
        other = cache(lambda: Instance(self._code))
        noise = with_channels(noise_for(None)[: plan.STEP_SAMPLES], self._channels)

        def hear_and_disturb(sound: np.ndarray) -> np.ndarray:
            rows = instance.hear(sound)
            other()(noise)
            return rows

        results = results_for(hear_and_disturb, fixed_inputs_in_a_row(self._channels))
        self._refuse(results_disagreement(self.behaviour["results"], results))

    def _refuse(self, cause: str | None) -> None:
        if cause:
            raise EgocacheError(
                f"{self.name}: two instances gave different results for the same sound ({cause}), so one recording "
                "could leak into another's features. Make every list, array or model that changes in __init__, and not "
                "in the class's body or a global. It must use no randomness, such as dropout or unseeded weights"
            )

    def rows_for(self, samples: np.ndarray, first_step: int, cutoffs: range) -> np.ndarray:
        assert first_step == 0
        return _FromTheStart(self._code).rows(samples[: cutoffs[-1] * plan.STEP_SAMPLES])[cutoffs[0] - 1 :]

    def _encode(self, inputs: Sequence[np.ndarray], device: torch.device) -> Sequence[np.ndarray]:
        """Only the trial comes here, to learn the width."""
        return [Instance(self._code)(sound[: plan.STEP_SAMPLES]) for sound in inputs]

    def _reference(self, device: torch.device) -> Reference:
        return _FromTheStart(self._code)


class _FromTheStart(Reference):
    def __init__(self, code: Code) -> None:
        self._code = code

    def rows(self, samples: np.ndarray) -> np.ndarray:
        return Instance(self._code).hear(samples).reshape(len(samples) // plan.STEP_SAMPLES, -1)

    def audio_from_start(self, samples: np.ndarray) -> Tensor:
        return torch.from_numpy(self.rows(samples)).float()


def _as_record(rows: np.ndarray) -> dict[str, list[float]]:
    return {"real media": condense(rows)}

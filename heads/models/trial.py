"""Tries a user's head on made-up inputs, to recognise it later and to find state that a run would lose."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from egocache import EgocacheError, without_cudnn
from heads.batches.loading import Batch
from heads.batches.readers import row_shapes
from heads.batches.vectors import Shapes, steps_in
from heads.devices import device_name, matmul_precision, seeded
from heads.fusions import MAX_OTHERS, has_own_units, stream_of, vector_arrays
from heads.labels.targets import HORIZONS
from heads.models.own import TRIAL_ROWS, OwnHead, are_close
from heads.models.parts import FusionHead
from heads.models.recurrent import Carried
from heads.models.responses import Behaviour, Response, agree, as_response
from heads.models.state import rebuild, state_of
from heads.settings import Settings

# Stored runs hold responses to these inputs, so they must never change. NumPy keeps `RandomState` fixed for good.
NOISE = np.random.RandomState(0).uniform(-1, 1, 10_007).astype(np.float32)
STORED_ROWS = 6
LOUD = 8  # how much louder every third row is
PEOPLE_IN_VIEW = 3
NUDGE = 0.5  # how far the weights are moved, in proportion to a usual initialisation
FUTURES = ((0.1, 0.4), (0.9, 0.7))  # two made-up ones, by how often the wearer and the others speak


class Trial:
    """The made-up inputs follow from the run's shapes and its streams' settings alone, so they reveal no data."""

    def __init__(
        self,
        settings: Settings,
        shapes: Shapes,
        stream_settings: Mapping[str, Mapping[str, Any]],
        device: torch.device,
    ) -> None:
        self._settings = settings
        self._shapes = shapes
        self._stream_settings = stream_settings
        self._device = device
        self._seed = settings.seeds[0]
        self._untrained: tuple[OwnHead, Response] | None = None

    def response(self, head: FusionHead, batch: Batch | None = None) -> Response:
        """Its logits for the stored batch, or for another."""
        assert isinstance(head, OwnHead)
        with self._exactly():
            return as_response(head.logits(batch or self._stored_batch).cpu().numpy())

    def require_rows_apart(self, head: FusionHead, batch: Batch | None = None) -> None:
        with self._exactly():
            head(batch or self._stored_batch)

    def rehearse(self) -> Behaviour:
        """Describe the untrained head, and refuse it now if a little use already gives it state that is not saved."""
        self._require_our_seeds()
        untrained = self._nudged_head()
        scoring = self.response(untrained)
        self._untrained = untrained, scoring

        head = self._nudged_head()
        others = self._batch(TRIAL_ROWS, start=1000)
        self._require_still_while_scored(head, others)
        head.head.train()
        training = self.response(head)
        self.response(head, others)  # more use, so that any state that it keeps has moved
        self.require_saved(head.eval(), self._seed)
        behaviour: Behaviour = {
            "device": device_name(self._device),
            "scoring": scoring,
            "training": training,
            "trained": {},
        }
        if self._settings.row.has_own_loss:
            loss, _ = self._after_loss(state_of(untrained), self._seed, self._stored_batch, FUTURES[0])
            behaviour["loss"] = as_response(loss.cpu().numpy()[None])
        return behaviour

    def require_saved(
        self, head: FusionHead, seed: int, state: Mapping[str, Tensor] | None = None, real: Sequence[Batch] = ()
    ) -> None:
        """Refuse a head that is not the same once it is built again from its `state`. `real` are more batches.

        What its loss keeps is state too, so this also refuses a head whose forward reads any of the future from that.
        """
        again = rebuild(self._settings, self._shapes, seed, state or state_of(head), self._device)
        if again is None:
            self._refuse("the names or shapes in its state_dict change as it runs")
        for batch in (*real, self._stored_batch):
            if not agree(self.response(head, batch), self.response(again, batch)):
                self._refuse("it gives other logits once it is built again from its state_dict")
        # State in a class or a module is shared with the copy above, but it also changes a head that was never used.
        if self._untrained:
            unused, first_response = self._untrained
            if not agree(first_response, self.response(unused)):
                self._refuse("using one head changes the logits of another, so it keeps state in its class or module")
        if self._settings.row.has_own_loss:
            for batch in (*real, self._stored_batch):
                self._require_future_stays_in_loss(state or state_of(head), seed, batch)

    def _require_future_stays_in_loss(self, state: Mapping[str, Tensor], seed: int, batch: Batch) -> None:
        """Show two copies' losses different futures. No weight is updated, so their forecasts must still agree."""
        (_, first), (_, second) = (self._after_loss(state, seed, batch, future) for future in FUTURES)
        if not are_close(first, second):
            raise EgocacheError(
                f"{self._settings.fusion}: its loss keeps something of the future that its forward then uses. Let "
                "loss change no attribute, buffer or global that forward reads"
            )

    def _after_loss(
        self, state: Mapping[str, Tensor], seed: int, batch: Batch, future: tuple[float, float]
    ) -> tuple[Tensor, Tensor]:
        """A copy's loss for a made-up future, and the logits that it then gives in scoring and in training mode."""
        head = rebuild(self._settings, self._shapes, seed, state, self._device)
        assert isinstance(head, OwnHead)
        with self._exactly():
            with torch.enable_grad():
                output = head.train().outputs(batch, Carried())
                assert output.own_loss
                labels = self._labels(len(output.logits), future)
                loss = output.own_loss(labels, torch.full_like(output.logits[0], 0.5))
            scoring = head.eval().logits(batch)
            training = head.train().logits(batch)
        return loss.detach(), torch.cat([scoring, training])

    def _labels(self, rows: int, future: tuple[float, float]) -> Batch:
        chance = self._noise((rows, HORIZONS, 2), start=0).abs()
        speaks = chance < chance.new_tensor(future)
        silent = ~speaks.any(-1, keepdim=True)
        per_person = chance.new_zeros(rows, HORIZONS, MAX_OTHERS)
        per_person[..., 0] = speaks[..., 1]
        return {"targets": torch.cat([silent, speaks], -1), "future": speaks.float(), "future_per_person": per_person}

    def _require_still_while_scored(self, head: OwnHead, batch: Batch) -> None:
        before = state_of(head)
        self.require_rows_apart(head, batch)
        for key, tensor in state_of(head).items():
            if key not in before or not _is_unchanged(before[key], tensor):
                raise EgocacheError(
                    f"{self._settings.fusion}: changes its {key} while it is scored, so it could see the future. "
                    "Change state only if self.training"
                )

    def _require_our_seeds(self) -> None:
        """A head that seeds itself starts alike every time, so its interval would leave out the luck of its start."""
        seeds = self._settings.seeds
        if len(seeds) < 2:
            return
        for seed in seeds[:2]:
            with seeded(self._device, seed):
                ours = torch.initial_seed()
                self._settings.row.model(self._settings, self._shapes)
                if torch.initial_seed() != ours:
                    raise EgocacheError(
                        f"{self._settings.fusion}: sets PyTorch's seed itself, so every seed would start from the "
                        "same weights. Remove that call, and let --seeds set it"
                    )

    def _refuse(self, cause: str) -> NoReturn:
        raise EgocacheError(
            f"{self._settings.fusion}: {cause}, so a saved run would not repeat its scores. Keep all that it learns, "
            "or draws without PyTorch's seed, in a parameter or a persistent buffer that __init__ makes"
        )

    def _nudged_head(self) -> OwnHead:
        """A new head with noise on its weights, so that a layer behind a gate of zero shows too."""
        with self._exactly():
            head = self._settings.row.model(self._settings, self._shapes).to(self._device).eval()
            lazy = {name for name, weight in head.named_parameters() if is_lazy(weight)}
            head.logits(self._batch(TRIAL_ROWS, loud=1))
            head.require_sized()
            for number, (name, weight) in enumerate(head.named_parameters()):
                if not weight.requires_grad:  # a frozen part may be shared with the user's other models
                    continue
                if name in lazy:  # these were drawn on the device, and devices draw other numbers
                    weight.zero_()
                noise = NUDGE * self._noise(weight.shape, number)
                # A weight that isn't zero only shrinks, since it may be a scale or a probability.
                shrunk = weight * (1 - noise.abs())
                drawn = noise / math.sqrt(math.prod(weight.shape[1:]))
                weight.copy_(torch.where(weight == 0, drawn, shrunk))
        return head

    @cached_property
    def _stored_batch(self) -> Batch:
        return self._batch(STORED_ROWS)

    def _batch(self, rows: int, start: int = 0, loud: int = LOUD) -> Batch:
        """Rows that are positive, of both signs, and loud, in turn. Every other one has only half its history."""
        settings = self._settings
        shapes = row_shapes(settings, self._shapes)
        steps = (steps_in(settings.history),) if settings.history else ()
        batch: Batch = {}
        in_order = vector_arrays(settings.arrays)
        in_order += [array for array in ("visual", "person") if array in shapes]
        in_order += settings.row.timing
        for number, array in enumerate(in_order):
            values = self._noise((rows, *steps, *shapes[array]), start + number)
            values[::3].abs_()
            if array in settings.row.timing:  # these are shares
                values.abs_()
            elif not has_own_units(self._stream_settings.get(stream_of(array), {})):  # such values may index a table
                values[2::3] *= loud
            places = values.shape[: -len(self._shapes.get(array, shapes[array]))]
            valid = torch.ones(places, dtype=torch.bool, device=self._device)
            if steps:
                valid[1::2, : steps[0] // 2] = False
            if array == "person":
                valid[..., PEOPLE_IN_VIEW:] = False
                corner = self._noise((*valid.shape, 2), start).abs() / 2
                boxes = torch.cat([corner, 1.5 * corner + 0.2], -1) * valid[..., None]
                batch = {"person_box": boxes, **batch}  # first, as in a real batch
            values[~valid] = 0
            batch |= {array: values, f"{array}_valid": valid}
        return batch

    def _noise(self, shape: Sequence[int], start: int) -> Tensor:
        noise = np.resize(np.roll(NOISE, -997 * start), tuple(shape))
        return torch.from_numpy(noise).to(self._device)

    @contextmanager
    def _exactly(self) -> Iterator[None]:
        """Without gradients or TF32, and with the same random numbers each time."""
        with matmul_precision("ieee"), torch.no_grad(), without_cudnn(), seeded(self._device, self._seed):
            yield


def _is_unchanged(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and torch.equal(before.nan_to_num(), after.nan_to_num())

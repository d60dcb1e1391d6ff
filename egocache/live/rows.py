"""Each model over the current block as it grows, with the featurizer that extraction uses."""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

from egocache import plan
from egocache.auditing.loading import load_model
from egocache.backbones.fixed_inputs import with_channels
from egocache.backbones.interface import Model, open_weights
from egocache.backbones.rows import Picture
from egocache.devices import choose_devices
from egocache.errors import EgocacheError, log
from egocache.features.featurizer import Featurizer
from egocache.features.identity import require_same
from egocache.features.placement import place
from egocache.features.retrying import with_retries
from egocache.live.cuda_graphs import GraphedModel
from egocache.live.resuming import Resuming
from egocache.media.blocks import Block
from egocache.media.video import resize
from egocache.settings import Execution, Settings, frame_size_of
from egocache.store.format import Stream
from egocache.store.pooling import mean_over_people, under_box

Corners = Sequence[float]
Resized = Mapping[Picture, np.ndarray]  # a frame at each size that a model takes


@dataclass(frozen=True)
class Cutoff:
    """What one cutoff adds to a cache."""

    time: float  # on the caller's clock
    number: int  # from 1, since the last reset
    rows: Mapping[str, np.ndarray]  # by array. `frame_valid` and `visual` are there when it is the first to see a slot.
    people: Mapping[Hashable, tuple[Corners, np.ndarray]]  # in that slot: box, in fractions of the picture, and vector
    skipped: bool  # then `global` is invalid


class RowMaker:
    """Turns each 200 ms of sound, and the frames before it, into the rows of one cutoff."""

    def __init__(
        self, streams: Mapping[str, Stream], parts: Sequence[Settings], picture: Picture | None, execution: Execution
    ) -> None:
        self._streams = streams
        self._picture = picture
        self._channels = max((settings.channels for settings in parts), default=1)
        self._device = choose_devices(execution.devices)[0]
        self._models: list[tuple[Settings, Model, np.ndarray | None]] = []
        self._resuming: list[Resuming] = []
        self._graphed: list[GraphedModel] = []
        try:
            with torch.accelerator.device_index(self._device.index):
                self._models += (self._load(settings, execution.plain) for settings in parts)
            if self._graphed:
                self._record(self._graphed, max(settings.context for settings in parts))
        except torch.OutOfMemoryError:
            raise EgocacheError(f"{self._device}: out of GPU memory while loading the weights") from None

    def _load(self, settings: Settings, plain: bool) -> tuple[Settings, Model, np.ndarray | None]:
        """Load one model, and set aside room for one block's frames at its size."""
        log.info(place(settings, str(self._device), Execution(batch=1, plain=plain)))
        checkpoint = open_weights(settings, [self._picture])
        require_same(self._streams, settings, checkpoint, "the run")
        loaded, _ = load_model(checkpoint, settings, self._device, [self._picture], plain, audit=False)
        model = copy(loaded)  # which stays as it is, for retries
        if self._device.type == "cuda" and settings.backbone and not plain:
            model = GraphedModel(loaded)
            self._graphed.append(model)
        if "global" in settings.streams:
            model.think = Resuming(model.think, loaded.language, settings)
            self._resuming.append(model.think)
        model = with_retries(model, loaded)
        size = frame_size_of(settings, self._picture)
        if size is None or list(settings.streams) == ["audio"]:
            return settings, model, None
        return settings, model, np.zeros((plan.BLOCK_SLOTS, *size, 3), np.uint8)

    def _record(self, models: Sequence[GraphedModel], context: int) -> None:
        # A graph holds the address of the kept keys, so their store first grows to its full size.
        self._rehearse(context, skip=True)
        for model in models:
            model.recording = True
        self._rehearse(context, skip=False)
        for model in models:
            model.recording = False

    def _rehearse(self, context: int, skip: bool) -> None:
        """Every shape of call comes up before the window has moved on by a block."""
        self.restart(Fraction(0))
        silence = with_channels(np.zeros(plan.STEP_SAMPLES, np.float32), self._channels)
        for _ in range((context + 2 * plan.BLOCK_SECONDS) * plan.STEPS_PER_SECOND):
            self.take(silence, real=True, skip=skip)

    def restart(self, zero: Fraction) -> None:
        self._zero = zero
        self._taken = 0
        self._done = 0
        self._featurizers = [Featurizer(model, settings, settings.streams) for settings, model, _ in self._models]
        for think in self._resuming:
            think.forget()
        self._frame_valid = np.zeros(plan.BLOCK_SLOTS, bool)
        self._boxes: list[Mapping[Hashable, Corners] | None] = [None] * plan.BLOCK_SLOTS
        self._in_view: list[list[np.ndarray]] = [[], []]  # the vectors in the last two slots

    def resized(self, picture: np.ndarray) -> Resized:
        sizes = {frames.shape[1:3] for _, _, frames in self._models if frames is not None}
        return {size: resize(picture, size) for size in sizes}

    def show(self, slot: int, picture: Resized | None, boxes: Mapping[Hashable, Corners] | None) -> None:
        index = slot % plan.BLOCK_SLOTS
        self._frame_valid[index] = picture is not None
        self._boxes[index] = boxes
        for frames in (frames for _, _, frames in self._models if frames is not None):
            frames[index] = 0 if picture is None else picture[frames.shape[1:3]]

    def take(self, samples: np.ndarray, real: bool, skip: bool) -> list[Cutoff]:
        """Take one step's sound. Any new slot that its cutoff sees must have been shown first."""
        step = self._taken % plan.BLOCK_STEPS
        if not step:
            self._sound = np.zeros((plan.BLOCK_STEPS, *samples.shape), np.float32)
            self._real = np.zeros(plan.BLOCK_STEPS, bool)
        self._sound[step] = samples
        self._real[step] = real
        self._taken = self._taken + 1
        # A held run reads `global` at the boundary for the next two seconds.
        if skip and self._taken % plan.BLOCK_STEPS:
            return []
        passed = self._compute(self._taken - 1, skipped=True) if self._done < self._taken - 1 else []
        return passed + self._compute(self._taken, skipped=False)

    def _compute(self, stop: int, skipped: bool) -> list[Cutoff]:
        arrays: dict[str, np.ndarray] = {}
        index = plan.count_blocks(stop) - 1
        samples = np.concatenate(list(self._sound))
        tokens = None
        with torch.accelerator.device_index(self._device.index):
            for (settings, _, frames), featurize in zip(self._models, self._featurizers, strict=True):
                block = Block(index, stop, samples, self._real, frames, self._frame_valid)
                for name, rows in featurize([block], skipped, self._done).items():
                    if name in ("audio", "visual"):
                        rows = rows.half()
                    rows = rows.cpu()
                    if name == "visual" and "people" in settings.streams:
                        tokens = rows.numpy()
                    if name != "visual" or name in settings.streams:
                        arrays[name] = rows.numpy()
        stream = self._streams.get("global")
        if skipped and stream:
            arrays["global"] = np.zeros((stop - self._done, stream.settings["layers"], stream.width), np.float32)
            arrays["global_valid"] = np.zeros(stop - self._done, bool)
        cutoffs = [self._cutoff(number, arrays, tokens, skipped) for number in range(self._done + 1, stop + 1)]
        self._done = stop
        return cutoffs

    def _cutoff(
        self, number: int, arrays: Mapping[str, np.ndarray], tokens: np.ndarray | None, skipped: bool
    ) -> Cutoff:
        of_slots = arrays.keys() & {"frame_valid", "visual"}
        people = {}
        rows = {name: arrays[name][number - self._done - 1] for name in arrays.keys() - of_slots}
        slot = plan.new_slot(number)
        if slot is not None:
            index = slot - plan.count_slots(self._done)
            rows |= {name: arrays[name][index] for name in of_slots}
            if tokens is not None and rows["frame_valid"]:
                people = self._people(tokens[index], self._boxes[slot % plan.BLOCK_SLOTS])
            self._in_view = [self._in_view[1], [vector for _, vector in people.values()]]
            if self._boxes[slot % plan.BLOCK_SLOTS] is None:  # the whole frame was pooled, and it is nobody
                people = {}
        stream = self._streams.get("people")
        if stream:
            rows["pooled"] = mean_over_people(self._in_view, stream.width).astype(np.float16)
            rows["pooled_valid"] = np.array(any(self._in_view))
        return Cutoff(float(self._zero + Fraction(number, plan.STEPS_PER_SECOND)), number, rows, people, skipped)

    def _people(
        self, tokens: np.ndarray, boxes: Mapping[Hashable, Corners] | None
    ) -> dict[Hashable, tuple[Corners, np.ndarray]]:
        assert self._picture is not None
        height, width = self._picture
        if boxes is None:
            boxes = {0: (0, 0, width, height)}
        people = {}
        for person, box in boxes.items():
            vector = under_box(tokens, self._picture, box)
            if vector is not None:
                fractions = np.divide(box, (width, height, width, height)).clip(0, 1)
                people[person] = fractions.tolist(), vector
        return people

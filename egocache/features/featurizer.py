"""Decoded blocks to features, a batch at a time."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.interface import Model
from egocache.media.blocks import Block
from egocache.plan import FramePair, Segment, Sound
from egocache.settings import Settings, earshot_of, release_of


@dataclass(frozen=True)
class History:
    """All that is carried from one batch to the next."""

    samples: np.ndarray  # of the last whole blocks, as far back as the model hears
    real_audio: np.ndarray  # of the last whole block
    tokens: Mapping[Segment, Tensor]  # of the completed blocks still in context


class Encoded(NamedTuple):
    """Some cutoffs after the towers and before the language model."""

    rows: dict[str, Tensor]  # of every array but `global`
    windows: list[list[Segment]]  # of each cutoff, for one variant after another
    tokens: Mapping[Segment, Tensor]


class Featurizer:
    """Runs over consecutive blocks of one recording.

    `variants` gives several `global` arrays at once, by name. Their settings may differ in context, refresh and layers.
    A call of the language model is about as large as the largest variant's alone, divided by `split`.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        streams: Collection[str],
        variants: Mapping[str, Settings] | None = None,
        split: float = 1,
    ) -> None:
        self._model, self._streams, self._split = model, streams, split
        self._variants = (variants or {"global": settings}) if "global" in streams else {}
        self._unit = release_of(settings).architecture.unit
        silence = np.zeros(max(1, earshot_of(settings)) * plan.BLOCK_SAMPLES, np.float32)
        self.history = History(silence, np.zeros(plan.BLOCK_STEPS, bool), {})

    @torch.inference_mode()
    def __call__(self, blocks: Sequence[Block], context_only: bool = False, done: int = 0) -> dict[str, Tensor]:
        """The blocks' rows of each array before storage, on the device.

        With `context_only`, `global` is left out, so the blocks before these need not have been seen. The cutoffs up
        to `done` were given before, when the first block was shorter.
        """
        rows, windows, tokens = self.encode(blocks, done)
        if windows and not context_only:
            count = len(windows) // len(self._variants)
            states = self._think(windows, tokens, count).split(count)
            rows |= {
                name: own[:, -each.layers :] for (name, each), own in zip(self._variants.items(), states, strict=True)
            }
            rows["global_valid"] = torch.ones(count, dtype=torch.bool)
        return rows

    def _think(self, windows: list[list[Segment]], tokens: Mapping[Segment, Tensor], count: int) -> Tensor:
        """Windows that start at the same time share their tokens, whatever their variant, so they share a call."""
        layers = max(each.layers for each in self._variants.values())
        if len(self._variants) == self._split == 1:
            return self._model.think(windows, tokens, layers)
        lengths = {segment: own.shape[:-1].numel() for segment, own in tokens.items()}

        def by_start(chosen: Iterable[Sequence[Segment]]) -> Iterator[tuple[list[Sequence[Segment]], int]]:
            for together in (list(each) for _, each in itertools.groupby(chosen, _start)):
                yield together, sum(map(lengths.__getitem__, set().union(*together)))

        alone = (windows[first : first + count] for first in range(0, len(windows), count))
        limit = max(sum(size for _, size in by_start(own)) for own in alone) / self._split
        distinct, calls, room = sorted(dict.fromkeys(map(tuple, windows)), key=_start), [], 0.0
        for together, size in by_start(distinct):
            if size > room:
                calls.append(list[Sequence[Segment]]())
                room = limit
            calls[-1] += together
            room -= size
        states = torch.cat([self._model.think(call, tokens, layers) for call in calls])
        places = {window: place for place, window in enumerate(distinct)}
        return states[self._model.ops.upload(np.array([places[tuple(window)] for window in windows]))]

    @torch.no_grad()
    def encode(self, blocks: Sequence[Block], done: int = 0) -> Encoded:
        streams, video = self._streams, blocks[0].frames is not None
        first_step, first_slot = blocks[0].index * plan.BLOCK_STEPS, blocks[0].index * plan.BLOCK_SLOTS
        cutoffs = range(max(first_step, done) + 1, blocks[-1].stop + 1)
        slots = range(plan.count_slots(cutoffs[0] - 1), plan.count_slots(cutoffs[-1]))
        windows = [
            plan.window(cutoff, each.context, each.refresh, video, self._unit)
            for each in self._variants.values()
            for cutoff in cutoffs
        ]
        recent, doubled = [], []
        if "audio" in streams:
            recent = [plan.recent_sound(cutoff) for cutoff in cutoffs]
        if video and ("visual" in streams or "people" in streams):
            doubled = [FramePair(slot, slot) for slot in slots]
        tokens = dict(self.history.tokens)
        shown = dict.fromkeys(segment for window in windows for segment in window if segment not in tokens)
        new_sounds = (each for each in shown if isinstance(each, Sound) and each.start >= first_step)
        new_pairs = (each for each in shown if isinstance(each, FramePair) and each.first >= first_slot)
        sounds, pairs = list(dict.fromkeys([*new_sounds, *recent])), list(dict.fromkeys([*doubled, *new_pairs]))

        frame_valid = np.concatenate([block.frame_valid for block in blocks])[slots.start - first_slot :][: len(slots)]
        rows = {"frame_valid": torch.from_numpy(frame_valid)}
        before = self.history.samples
        if blocks[0].earlier is not None:
            before = np.concatenate([before, blocks[0].earlier])[-len(before) :]
        samples = np.concatenate([before, *(block.samples for block in blocks)])
        if sounds:
            real = np.concatenate([self.history.real_audio, *(block.real_audio for block in blocks)])
            origin = first_step - plan.BLOCK_STEPS
            heard = self._model.hear(samples, first_step - len(before) // plan.STEP_SAMPLES, sounds)
            tokens.update(zip(sounds, heard, strict=True))
            if recent:
                valid = np.array([real[sound.start - origin : sound.stop - origin].any() for sound in recent])
                means = self._model.summarise([tokens[sound] for sound in recent])
                rows |= {"audio": self._zero_invalid(means, valid), "audio_valid": torch.from_numpy(valid)}
        if pairs:
            frames = np.concatenate([block.frames for block in blocks if block.frames is not None])
            seen = self._model.see(frames, first_slot, pairs)
            tokens.update(zip(pairs, seen, strict=True))
            if doubled:
                rows["visual"] = self._zero_invalid(seen[: len(doubled)], frame_valid)

        # A variant's last window holds every completed unit that a later one can. Its tail is never shown again.
        last = windows[len(cutoffs) - 1 :: len(cutoffs)]
        committed = {segment: tokens[segment] for window in last for segment in window if segment in tokens}
        if blocks[-1].stop % plan.BLOCK_STEPS:
            self.history = History(before, self.history.real_audio, committed)
        else:
            self.history = History(samples[-len(before) :], blocks[-1].real_audio, committed)
        return Encoded(rows, windows, tokens)

    def _zero_invalid(self, rows: Tensor, valid: np.ndarray) -> Tensor:
        return torch.where(self._model.ops.upload(valid).view(-1, *[1] * (rows.ndim - 1)), rows, 0)


def _start(window: Sequence[Segment]) -> int:
    return next(segment.start for segment in window if isinstance(segment, Sound))

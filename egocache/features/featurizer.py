"""Decoded blocks to features, a batch at a time."""

from collections.abc import Collection, Mapping, Sequence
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
    windows: list[list[Segment]]
    tokens: Mapping[Segment, Tensor]


class Featurizer:
    """Runs over consecutive blocks of one recording."""

    def __init__(self, model: Model, settings: Settings, streams: Collection[str]) -> None:
        self._model, self._settings, self._streams = model, settings, streams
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
            rows["global"] = self._model.think(windows, tokens, self._settings.layers)
            rows["global_valid"] = torch.ones(len(windows), dtype=torch.bool)
        return rows

    @torch.no_grad()
    def encode(self, blocks: Sequence[Block], done: int = 0) -> Encoded:
        settings, streams, video = self._settings, self._streams, blocks[0].frames is not None
        first_step, first_slot = blocks[0].index * plan.BLOCK_STEPS, blocks[0].index * plan.BLOCK_SLOTS
        cutoffs = range(max(first_step, done) + 1, blocks[-1].stop + 1)
        slots = range(plan.count_slots(cutoffs[0] - 1), plan.count_slots(cutoffs[-1]))
        windows, recent, doubled = [], [], []
        if "global" in streams:
            windows = [plan.window(cutoff, settings.context, settings.refresh, video, self._unit) for cutoff in cutoffs]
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

        # The last window holds every completed unit that a later one can. Its tail is never shown again.
        committed = {segment: tokens[segment] for segment in (windows[-1] if windows else ()) if segment in tokens}
        if blocks[-1].stop % plan.BLOCK_STEPS:
            self.history = History(before, self.history.real_audio, committed)
        else:
            self.history = History(samples[-len(before) :], blocks[-1].real_audio, committed)
        return Encoded(rows, windows, tokens)

    def _zero_invalid(self, rows: Tensor, valid: np.ndarray) -> Tensor:
        return torch.where(self._model.ops.upload(valid).view(-1, *[1] * (rows.ndim - 1)), rows, 0)

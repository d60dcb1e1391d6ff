"""Decoded blocks to features, a batch at a time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.interface import Model
from egocache.media.blocks import Block
from egocache.plan import FramePair, Segment, Sound
from egocache.settings import Settings


@dataclass(frozen=True)
class History:
    """All that is carried from one batch to the next."""

    samples: np.ndarray  # of the last block
    real_audio: np.ndarray
    tokens: Mapping[Segment, Tensor]  # of the completed blocks still in context


class Featurizer:
    """Runs over consecutive blocks of one recording."""

    def __init__(self, model: Model, settings: Settings, streams: Collection[str]) -> None:
        self._model, self._settings, self._streams = model, settings, streams
        self.history = History(np.zeros(plan.BLOCK_SAMPLES, np.float32), np.zeros(plan.BLOCK_STEPS, bool), {})

    @torch.inference_mode()
    def __call__(self, blocks: Sequence[Block], context_only: bool = False) -> dict[str, Tensor]:
        """The blocks' rows of each array before storage, on the device.

        With `context_only`, `global` is left out, so the blocks before these need not have been seen.
        """
        settings, streams, video = self._settings, self._streams, blocks[0].frames is not None
        first_step, first_slot = blocks[0].index * plan.BLOCK_STEPS, blocks[0].index * plan.BLOCK_SLOTS
        cutoffs = range(first_step + 1, blocks[-1].stop + 1)
        slots = range(first_slot, plan.count_slots(cutoffs[-1]))
        windows, recent, doubled = [], [], []
        if "global" in streams:
            windows = [plan.window(cutoff, settings.context, settings.refresh, video) for cutoff in cutoffs]
        if "audio" in streams:
            recent = [plan.recent_sound(cutoff) for cutoff in cutoffs]
        if video and ("visual" in streams or "people" in streams):
            doubled = [FramePair(slot, slot) for slot in slots]
        shown = dict.fromkeys(segment for window in windows for segment in window)
        sounds = list(dict.fromkeys([*(s for s in shown if isinstance(s, Sound) and s.start >= first_step), *recent]))
        pairs = list(
            dict.fromkeys([*doubled, *(s for s in shown if isinstance(s, FramePair) and s.first >= first_slot)])
        )

        tokens = dict(self.history.tokens)
        rows = {"frame_valid": torch.from_numpy(np.concatenate([block.frame_valid for block in blocks])[: len(slots)])}
        if sounds:
            samples = np.concatenate([self.history.samples, *(block.samples for block in blocks)])
            real = np.concatenate([self.history.real_audio, *(block.real_audio for block in blocks)])
            origin = first_step - plan.BLOCK_STEPS
            tokens.update(zip(sounds, self._model.hear(samples, origin, sounds), strict=True))
            if recent:
                valid = np.array([real[sound.start - origin : sound.stop - origin].any() for sound in recent])
                means = self._model.summarise([tokens[sound] for sound in recent])
                rows |= {"audio": self._zero_invalid(means, valid), "audio_valid": torch.from_numpy(valid)}
        if pairs:
            frames = np.concatenate([block.frames for block in blocks if block.frames is not None])
            seen = self._model.see(frames, first_slot, pairs)
            tokens.update(zip(pairs, seen, strict=True))
            if doubled:
                rows["visual"] = self._zero_invalid(seen[: len(doubled)], rows["frame_valid"].numpy())
        if windows and not context_only:
            rows["global"] = self._model.think(windows, tokens, settings.layers)
            rows["global_valid"] = torch.ones(len(cutoffs), dtype=torch.bool)

        # The last window holds every completed block that a later one can, and at a block's end it has no tail.
        committed = {segment: tokens[segment] for segment in (windows[-1] if windows else ()) if segment in tokens}
        self.history = History(blocks[-1].samples, blocks[-1].real_audio, committed)
        return rows

    def _zero_invalid(self, rows: Tensor, valid: np.ndarray) -> Tensor:
        return torch.where(self._model.ops.upload(valid).view(-1, *[1] * (rows.ndim - 1)), rows, 0)

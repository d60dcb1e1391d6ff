"""Decoded blocks to features, a batch at a time."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Model
from egocache.features.hearing import Listening, as_heard
from egocache.features.retrying import with_retries
from egocache.media.blocks import Block
from egocache.plan import FramePair, Segment, Sound
from egocache.settings import Settings, earshot_of

Window = Sequence[Segment]


@dataclass(frozen=True)
class History:
    """All that is carried from one batch to the next, where the model has no state of its own."""

    samples: np.ndarray | None  # of the last whole blocks, as far back as the model hears
    real_audio: np.ndarray  # of the last whole block
    tokens: Mapping[Segment, Tensor]  # of the completed blocks still in context


class Encoded(NamedTuple):
    """Some cutoffs after the towers and before the language model."""

    rows: dict[str, Tensor]  # of every array but `global`
    windows: list[list[Segment]]  # of each cutoff, for one variant after another
    tokens: Mapping[Segment, Tensor]


class Featurizer:
    """Runs over consecutive blocks of one recording. For a model with state, they must begin at its start.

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
        name: str = "the sound",  # of the recording, for notices
    ) -> None:
        self._model = with_retries(model)
        self._settings = settings
        self._streams = streams
        self._split = split
        self._variants: Mapping[str, Settings] = {}
        if "global" in streams:
            self._variants = variants or {"global": settings}
        architecture = release_of(settings).architecture
        self._unit = architecture.unit
        self._listening = Listening(model, settings, name) if architecture.has_state else None
        self._samples_kept = max(1, earshot_of(settings)) * plan.BLOCK_SAMPLES
        self.history = History(None, np.zeros(plan.BLOCK_STEPS, bool), {})

    @torch.inference_mode()
    def __call__(self, blocks: Sequence[Block], context_only: bool = False, done: int = 0) -> dict[str, Tensor]:
        """The blocks' rows of each array before storage, on the device.

        `global` is [cutoffs, layers, width], `audio` is [cutoffs, width], and `visual` is
        [slots, rows, columns, width]. Their masks are `global_valid`, `audio_valid` and `frame_valid`.

        With `context_only`, `global` is left out, so the blocks before these need not have been seen. The cutoffs up
        to `done` were given before, when the first block was shorter.
        """
        rows, windows, tokens = self.encode(blocks, done)
        if windows and not context_only:
            cutoffs = len(windows) // len(self._variants)
            states = self._think(windows, tokens, cutoffs).split(cutoffs)
            for (name, variant), variant_states in zip(self._variants.items(), states, strict=True):
                rows[name] = variant_states[:, -variant.layers :]
            rows["global_valid"] = torch.ones(cutoffs, dtype=torch.bool)
        return rows

    @torch.no_grad()
    def encode(self, blocks: Sequence[Block], done: int = 0) -> Encoded:
        """Run the towers on all that these blocks newly show, and move the history on."""
        has_video = blocks[0].frames is not None
        first_step = blocks[0].index * plan.BLOCK_STEPS
        cutoffs = range(max(first_step, done) + 1, blocks[-1].stop + 1)
        windows = [
            plan.window(cutoff, variant.context, variant.refresh, has_video, self._unit)
            for variant in self._variants.values()
            for cutoff in cutoffs
        ]
        tokens = dict(self.history.tokens)
        unseen = dict.fromkeys(segment for window in windows for segment in window if segment not in tokens)
        earlier = self._earlier_samples(blocks[0])
        samples = np.concatenate([earlier, *(block.samples for block in blocks)])
        samples_start = first_step - len(earlier) // plan.STEP_SAMPLES

        rows = self._hear(blocks, cutoffs, samples, samples_start, unseen, tokens)
        rows |= self._see(blocks, cutoffs, unseen, tokens)

        # A variant's last window holds every completed unit that a later one can. Its tail is never shown again.
        last_windows = windows[len(cutoffs) - 1 :: len(cutoffs)]
        kept = {segment: tokens[segment] for window in last_windows for segment in window if segment in tokens}
        if blocks[-1].stop % plan.BLOCK_STEPS:  # the block is unfinished, and may be given again
            self.history = History(earlier, self.history.real_audio, kept)
        else:
            self.history = History(samples[-len(earlier) :], blocks[-1].real_audio, kept)
        return Encoded(rows, windows, tokens)

    def _hear(
        self,
        blocks: Sequence[Block],
        cutoffs: range,
        samples: np.ndarray,
        samples_start: int,
        unseen: Iterable[Segment],
        tokens: dict[Segment, Tensor],
    ) -> dict[str, Tensor]:
        """Add the unseen sounds to `tokens`, and give the rows of `audio`."""
        if self._listening:
            start = cutoffs[0] - 1
            unheard = plan.samples_of(Sound(start, cutoffs[-1]), samples, samples_start)
            return self._audio_rows(blocks, cutoffs, self._listening(unheard, start))
        first_step = blocks[0].index * plan.BLOCK_STEPS
        recent = []
        if "audio" in self._streams:
            recent = [plan.recent_sound(cutoff, self._settings.audio_window) for cutoff in cutoffs]
        new_sounds = [sound for sound in unseen if isinstance(sound, Sound) and sound.start >= first_step]
        sounds = list(dict.fromkeys(new_sounds + recent))
        if not sounds:
            return {}
        means = []
        for channel in as_heard(samples, self._settings):  # there is only one where `tokens` are kept
            heard = self._model.hear(channel, samples_start, sounds)
            tokens.update(zip(sounds, heard, strict=True))
            if recent:
                means.append(self._model.summarise([tokens[sound] for sound in recent]))
        return self._audio_rows(blocks, cutoffs, torch.cat(means, 1)) if recent else {}

    def _see(
        self, blocks: Sequence[Block], cutoffs: range, unseen: Iterable[Segment], tokens: dict[Segment, Tensor]
    ) -> dict[str, Tensor]:
        """Add the unseen pictures to `tokens`, and give the rows of `visual`, each a frame paired with itself."""
        first_slot = blocks[0].index * plan.BLOCK_SLOTS
        slots = plan.new_slots(cutoffs)
        frame_valid = np.concatenate([block.frame_valid for block in blocks])
        frame_valid = frame_valid[slots.start - first_slot : slots.stop - first_slot]
        rows = {"frame_valid": torch.from_numpy(frame_valid)}

        stills = []
        if blocks[0].frames is not None and ("visual" in self._streams or "people" in self._streams):
            stills = [FramePair(slot, slot) for slot in slots]
        new_pairs = [pair for pair in unseen if isinstance(pair, FramePair) and pair.first >= first_slot]
        pairs = list(dict.fromkeys(stills + new_pairs))
        if pairs:
            frames = np.concatenate([block.frames for block in blocks if block.frames is not None])
            seen = self._model.see(frames, first_slot, pairs)
            tokens.update(zip(pairs, seen, strict=True))
            if stills:
                rows["visual"] = self._zero_invalid(seen[: len(stills)], frame_valid)
        return rows

    def _earlier_samples(self, block: Block) -> np.ndarray:
        """The sound before a block, as far back as the model hears."""
        remembered = self.history.samples
        if remembered is None:
            remembered = np.zeros((self._samples_kept, *block.samples.shape[1:]), np.float32)
        if block.earlier is None:
            return remembered
        return np.concatenate([remembered, block.earlier])[-len(remembered) :]

    def _audio_rows(self, blocks: Sequence[Block], cutoffs: range, rows: Tensor) -> dict[str, Tensor]:
        """A row is valid if any step of its last second holds real sound."""
        recent = map(plan.recent_sound, cutoffs)
        real = np.concatenate([self.history.real_audio, *(block.real_audio for block in blocks)])
        origin = (blocks[0].index - 1) * plan.BLOCK_STEPS
        valid = np.array([real[sound.start - origin : sound.stop - origin].any() for sound in recent])
        return {"audio": self._zero_invalid(rows, valid), "audio_valid": torch.from_numpy(valid)}

    def _zero_invalid(self, rows: Tensor, valid: np.ndarray) -> Tensor:
        trailing_axes = (1,) * (rows.ndim - 1)
        return torch.where(self._model.ops.upload(valid).view(-1, *trailing_axes), rows, 0)

    def _think(self, windows: list[list[Segment]], tokens: Mapping[Segment, Tensor], count: int) -> Tensor:
        """The states of every window, [windows, layers, width]. Each variant has `count` windows."""
        layers = max(variant.layers for variant in self._variants.values())
        if len(self._variants) == 1 and self._split == 1:
            return self._model.think(windows, tokens, layers)

        # The windows are too many for one call. Each distinct one is run once, and the states are put back in order.
        lengths = {segment: vectors.shape[:-1].numel() for segment, vectors in tokens.items()}
        by_variant = [windows[first : first + count] for first in range(0, len(windows), count)]
        tokens_by_variant = [sum(group.tokens for group in _by_start(alone, lengths)) for alone in by_variant]
        largest = max(tokens_by_variant)

        distinct = sorted(dict.fromkeys(map(tuple, windows)), key=_start)
        calls = _fill_calls(_by_start(distinct, lengths), largest / self._split)
        states = torch.cat([self._model.think(call, tokens, layers) for call in calls])
        place_of = {window: place for place, window in enumerate(distinct)}
        places = np.array([place_of[tuple(window)] for window in windows])
        return states[self._model.ops.upload(places)]


class _Group(NamedTuple):
    """Windows that start at the same time. They share their tokens, whatever their variant, so they share a call."""

    windows: list[Window]
    tokens: int


def _start(window: Window) -> int:
    return next(segment.start for segment in window if isinstance(segment, Sound))


def _by_start(windows: Iterable[Window], lengths: Mapping[Segment, int]) -> list[_Group]:
    groups = []
    for _, alike in itertools.groupby(windows, _start):
        together = list(alike)
        segments = set().union(*together)
        groups.append(_Group(together, sum(lengths[segment] for segment in segments)))
    return groups


def _fill_calls(groups: Iterable[_Group], limit: float) -> list[list[Window]]:
    """The windows of each call of the language model. A call passes `limit` tokens only if one group does."""
    calls: list[list[Window]] = []
    room = 0.0
    for group in groups:
        if group.tokens > room:
            calls.append([])
            room = limit
        calls[-1] += group.windows
        room -= group.tokens
    return calls

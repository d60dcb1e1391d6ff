"""The audio tower. A frame attends to its own unit and the earlier ones in its window, so windows make a tree too."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, cat
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from egocache.backbones.minicpm.sizes import BUFFER_SECONDS, POOLED_FRAMES
from egocache.backbones.transformer import whisper
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.residual import Residual
from egocache.backbones.transformer.tree import Visibility, pack
from egocache.backbones.transformer.whisper import FFT_SIZE, STEP_FRAMES, Spectra
from egocache.plan import STEP_SAMPLES, STEPS_PER_SECOND, Segment, Sound

FULL_STEPS = BUFFER_SECONDS * STEPS_PER_SECOND
DROPPED_STEPS = 10 * STEPS_PER_SECOND
FOLLOWS_FROM = 5 * STEPS_PER_SECOND  # until then the only floor is that of the logarithm
SPAN = 8  # powers of ten from the maximum down to the floor
REACH = FFT_SIZE // 2  # samples on each side of a frame's centre


def buffer_start(stop: int) -> int:
    """The oldest step still buffered once `stop` steps have come. A full buffer drops its first ten seconds."""
    return max(0, (stop - FULL_STEPS) // DROPPED_STEPS + 1) * DROPPED_STEPS


class StreamingMels:
    """Log-mel spectra as OpenBMB's streaming processor gives them. Their floor follows the loudest recent sound."""

    def __init__(self, ops: Ops, count: int) -> None:
        self._ops = ops
        self._spectra = Spectra(ops, count)

    def __call__(self, samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> list[Tensor]:
        """Each sound's [frames, mels], from nothing after its end. `samples` reach back past its buffer's start."""
        ops = self._ops
        device = self._ops.device
        bounds = [(buffer_start(sound.start), buffer_start(sound.stop), sound.start, sound.stop) for sound in sounds]
        steps = np.array(bounds) - first_step
        oldest_at_start, oldest, start, stop = ops.upload(steps.T.copy())[..., None]
        longest = max(sound.stop - sound.start for sound in sounds)
        size = longest * STEP_SAMPLES + FFT_SIZE
        padded = functional.pad(ops.upload(samples), (REACH, size))

        clips = padded.unfold(0, size, STEP_SAMPLES)[start[:, 0]]
        clips = torch.where(torch.arange(size, device=device) < REACH + (stop - start) * STEP_SAMPLES, clips, 0.0)
        logs = self._spectra(clips, centred=False)
        inside = torch.arange(longest * STEP_FRAMES, device=device) < (stop - start) * STEP_FRAMES
        own_peak = torch.where(inside, logs.amax(1), -torch.inf).amax(1)

        # A frame before the sound looks at most 40 samples into it.
        by_step = self._spectra(padded[: len(samples) + FFT_SIZE], centred=False).amax(0).view(-1, STEP_FRAMES).amax(1)
        step = torch.arange(len(by_step), device=device)

        def earlier_peak(since: Tensor) -> Tensor:
            return torch.where((since <= step) & (step < start), by_step, -torch.inf).amax(1)

        def floor(peak: Tensor, at: Tensor) -> Tensor:
            return torch.where(at + first_step >= FOLLOWS_FROM, peak[:, None] - SPAN, -torch.inf)

        # The unit before reads this one's first frame, so that frame must not change as the tail grows.
        first = floor(earlier_peak(oldest_at_start), start)
        others = floor(torch.maximum(own_peak, earlier_peak(oldest)), stop).expand(-1, logs.shape[-1] - 1)
        mels = ((torch.maximum(logs, torch.cat([first, others], 1)[:, None]) + 4) / 4).mT
        return [clip[: (sound.stop - sound.start) * STEP_FRAMES] for clip, sound in zip(mels, sounds, strict=True)]


class UnitSound(NamedTuple):
    """All that a unit's tokens depend on. The convolutions reach one mel frame into the next unit."""

    window_start: int
    sound: Sound
    followed: bool


def heard_in(window: Sequence[Segment]) -> list[UnitSound]:
    sounds = [segment for segment in window if isinstance(segment, Sound)]
    return [UnitSound(sounds[0].start, sound, sound != sounds[-1]) for sound in sounds]


class AudioTower:
    def __init__(self, load: Loader, load_projection: Loader) -> None:
        self._ops = load.ops
        self._stack = load.sizes.audio
        self._convolve = whisper.Convolutions(load)
        self._positions = load.exact("embed_positions.weight")
        self._layers = whisper.load_layers(load)
        self._norm = load.norm("layer_norm", whisper.EPSILON)
        self._first = load_projection.linear("linear1")
        self._second = load_projection.linear("linear2")

    def __call__(
        self, windows: Sequence[Sequence[UnitSound]], mels: Mapping[Segment, Tensor]
    ) -> dict[UnitSound, Tensor]:
        """Each unit's tokens, [2 a step, width]."""
        ops = self._ops
        places: dict[UnitSound, np.ndarray] = {}
        clips = [cat([mels[unit.sound] for unit in window]) for window in windows]
        for number, window in enumerate(windows):
            edges = np.cumsum([0, *(len(mels[unit.sound]) // 2 for unit in window)])
            for unit, start, stop in zip(window, edges, edges[1:], strict=False):
                places.setdefault(unit, np.stack([np.full(stop - start, number), np.arange(start, stop)]))
        tree = pack(windows, lambda unit: places[unit].shape[1])
        lengths = np.array([places[unit].shape[1] for unit in tree.pieces])
        clip, frame = ops.upload(np.concatenate([places[unit] for unit in tree.pieces], axis=1))
        convolved = self._convolve(pad_sequence(clips, batch_first=True), np.array(list(map(len, clips))), clip, frame)
        stream = Residual(self._positions[frame], convolved)
        visibility = Visibility(np.repeat(lengths.cumsum() - lengths, lengths), tree.visibility.end)
        attend = ops.attention(visibility, self._stack)
        for layer in self._layers:
            stream = layer(ops, stream, attend)
        # The mean and the last projection commute.
        hidden = functional.relu(self._first(ops.norm(stream, self._norm)[1]))
        tokens = self._second(hidden.unflatten(0, (-1, POOLED_FRAMES)).mean(1))
        return dict(zip(tree.pieces, tokens.split((lengths // POOLED_FRAMES).tolist()), strict=True))

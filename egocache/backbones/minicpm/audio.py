"""The audio tower. A frame attends to its own unit and the earlier ones in its window, so windows make a tree too."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, cat
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from egocache.backbones.minicpm.sizes import POOLED_FRAMES
from egocache.backbones.transformer import whisper
from egocache.backbones.transformer.layers import Residual
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.tree import Visibility, pack
from egocache.plan import Segment, Sound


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
        self._ops, self._head_width = load.ops, load.sizes.audio.head_width
        self._convolve, self._positions = whisper.Convolutions(load), load.exact("embed_positions.weight")
        self._layers, self._norm = whisper.load_layers(load), load.norm("layer_norm", whisper.EPSILON)
        self._first, self._second = load_projection.linear("linear1"), load_projection.linear("linear2")

    def __call__(
        self, windows: Sequence[Sequence[UnitSound]], mels: Mapping[Segment, Tensor]
    ) -> dict[UnitSound, Tensor]:
        """Each unit's tokens, [2 a step, width]."""
        ops, places = self._ops, dict[UnitSound, np.ndarray]()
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
        attend = ops.attention(visibility, self._head_width)
        for layer in self._layers:
            stream = layer(ops, stream, attend)
        # The mean and the last projection commute.
        hidden = functional.relu(self._first(ops.add_norm(stream.residual, stream.update, self._norm)[1]))
        tokens = self._second(hidden.unflatten(0, (-1, POOLED_FRAMES)).mean(1))
        return dict(zip(tree.pieces, tokens.split((lengths // POOLED_FRAMES).tolist()), strict=True))

"""The three parts on one device."""

from collections.abc import Callable, Collection, Sequence

from egocache.backbones.interface import Model
from egocache.backbones.qwen.audio import AudioTower
from egocache.backbones.qwen.sizes import Sizes
from egocache.backbones.qwen.thinker import Thinker
from egocache.backbones.qwen.vision import VisionTower
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.ops import Ops


class Backbone(Model):
    def __init__(
        self, sizes: Sizes, ops: Ops, parts: Collection[str], query: Sequence[int], load: Callable[[str], Loader]
    ) -> None:
        self.ops = ops
        if "audio_tower" in parts:
            self.hear = AudioTower(load("audio_tower"), sizes)
        if "visual" in parts:
            self.see = VisionTower(load("visual"), sizes)
        if "model" in parts:
            self.think = thinker = Thinker(load("model"), sizes, query)
            self.language = thinker.language

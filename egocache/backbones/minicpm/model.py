"""The parts on one device, and the prompt: a unit a second, read at the last audio vector."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.interface import Model
from egocache.backbones.minicpm.audio import AudioTower, StreamingMels, UnitSound, heard_in
from egocache.backbones.minicpm.sizes import Sizes
from egocache.backbones.minicpm.vision import VisionTower
from egocache.backbones.transformer.language import LanguageModel
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.tree import Packer, pack
from egocache.plan import FramePair, Segment, Sound

TEXT = {
    # The system turn, "Streaming Omni Conversation.", with no reference voice.
    "opening": (151644, 8948, 198, 76509, 85225, 50830, 624, 151697, 151699, 151645),
    "unit": (151683,),
    "image": (151669,),
    "image_end": (151670,),
    "listen": (151705, 151684),  # the decision of every completed unit, and its end
}
Content = str | Segment | UnitSound


class Backbone(Model):
    """What it hears is mels: a unit's tokens depend on its window, so they are made when it thinks."""

    hears_by_the_clock = True

    def __init__(
        self, sizes: Sizes, ops: Ops, parts: Collection[str], query: Sequence[int], load: Callable[[str], Loader]
    ) -> None:
        self.ops = ops
        self.hear = StreamingMels(ops, sizes.mels)
        self.think = self._think
        self.tower = AudioTower(load("apm"), load("audio_projection_layer"))
        if "vpm" in parts:
            self.see = VisionTower(load("vpm"), load("resampler"), sizes)
        if "llm.model" in parts:
            self._text = load("llm.model").rows("embed_tokens", TEXT)
            self.language = LanguageModel(load("llm.model"), sizes.rope_theta, sizes.epsilon)

    def summarise(self, heard: Sequence[Tensor]) -> Tensor:
        # Each is a window of its own, under a name that only keeps it apart.
        mels: dict[Segment, Tensor] = {Sound(number, number): clip for number, clip in enumerate(heard)}
        tokens = self.tower([heard_in([sound]) for sound in mels], mels)
        return super().summarise(list(tokens.values()))

    def _think(
        self, windows: Sequence[Sequence[Segment]], media: Mapping[Segment, Tensor], layers: int, pack: Packer = pack
    ) -> Tensor:
        embeddings: dict[Content, Tensor] = {}
        with torch.no_grad():
            for known in (self._text, media, self.tower(list(map(heard_in, windows)), media)):
                embeddings.update(known.items())
        prompts = []
        for contents in map(prompt, windows):
            starts = np.cumsum([0, *(len(embeddings[content]) for content in contents)]).tolist()
            prompts.append(list(zip(contents, starts, strict=False)))
        tree = pack(prompts, lambda piece: len(embeddings[piece[0]]))
        positions = np.concatenate([start + np.arange(len(embeddings[content])) for content, start in tree.pieces])
        tokens = torch.cat([embeddings[content] for content, _ in tree.pieces])
        return self.language(tokens, tree, self.ops.upload(positions)[:, None], layers)


def prompt(window: Sequence[Segment]) -> list[Content]:
    units = iter(heard_in(window))
    contents: list[Content] = ["opening", "unit"]
    for segment in window:
        if isinstance(segment, FramePair):
            contents += ["image", segment, "image_end"]
        else:
            contents += [next(units), "listen", "unit"]
    return contents[:-2]  # the last unit is read before its decision

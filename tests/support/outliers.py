"""Tiny weights that overflow float16 on loud sound alone, first in the audio tower and then in the language model."""

from egocache.backbones.checkpoint import RandomCheckpoint


class Outliers(RandomCheckpoint):
    """Loud sound lights the first channel of each stage. It suits Qwen's layout and MiniCPM-o's."""

    def tensor(self, key):
        values = super().tensor(key)
        if key.endswith("conv1.weight"):
            values[0] = 90_000 / values[0].numel()
        elif key.endswith("conv2.weight"):
            values[:, 0] = 0
            values[0, 0] = 2**-8
        elif key.endswith("audio_tower.proj.weight"):
            values[:, 0] = 0
            values[0] = 0
            values[0, 0] = 1
        elif key == "thinker.model.layers.0.self_attn.v_proj.weight":
            values[0, 0] = 100_000 / self.width**0.5
        elif key == "thinker.model.layers.0.self_attn.o_proj.weight":
            values[:, :: self.sizes.text.head_width] *= 2**-14
        return values

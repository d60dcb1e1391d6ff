"""A checkpoint in Qwen's layout with a really trained language model and audio tower: SmolLM2-135M and Whisper-base.

The vision tower and the projections are random, so its features mean nothing. It has what random weights lack:
outliers, and states that all lie near one mean.
"""

from safetensors.torch import load_file

from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.backbones.qwen.sizes import TINY, Sizes
from egocache.backbones.weights.layout import Stack

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = Sizes(
    text=Stack(576, 1536, 30, 9, 3),
    audio=Stack(512, 2048, 6, 8, 8),
    vision=TINY.vision,
    rotary_sections=(8, 12, 12),
    full_attention=TINY.full_attention,
    rope_theta=1e5,
    epsilon=1e-5,
    mels=80,
)
# Media tokens should be about as long as the embeddings of words.
PROJECTIONS, PROJECTION_SCALE = ("audio_tower.proj.", "visual.merger.mlp.2."), 0.125


class TrainedParts(RandomCheckpoint):
    def __init__(self, smollm2, whisper):
        """From the folders of their files."""
        super().__init__(SIZES)
        self.trained = {f"thinker.{key}": x for key, x in load_file(smollm2 / "model.safetensors").items()}
        for key, x in load_file(whisper / "model.safetensors").items():
            key = key.replace("model.encoder.layer_norm", "model.encoder.ln_post")
            self.trained[key.replace("model.encoder.", "thinker.audio_tower.")] = x
        words = self.trained["thinker.model.embed_tokens.weight"]
        table = words.repeat(4, 1)[: SIZES.vocabulary]
        table[151644:151646] = words[1:3]  # the start and the end of a turn
        self.trained["thinker.model.embed_tokens.weight"] = table
        del self.shapes["thinker.lm_head.weight"]

    def tensor(self, key):
        if key in self.trained:
            return self.trained[key].bfloat16()
        if key.endswith("bias"):
            return 0 * super().tensor(key)
        return super().tensor(key) * (PROJECTION_SCALE if any(name in key for name in PROJECTIONS) else 1)

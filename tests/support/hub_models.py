"""Small models for `hf:`."""

import numpy as np
import torch

STACK = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
HUBERT = STACK | {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "init_std": 0.2}
SOUND = np.random.default_rng(0).integers(-3000, 3000, 22_400, np.int16)


def save_models(builders, folder):
    """Save each builder's model and processor in a folder of its name."""
    for name, build in builders.items():
        torch.manual_seed(0)
        for part in build():
            part.save_pretrained(folder / name)
    return folder

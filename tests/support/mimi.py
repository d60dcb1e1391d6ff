"""Random checkpoints of Mimi in the hub's layout."""

import torch
import transformers

SMALL = {
    "num_filters": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 12,
    "upsample_groups": 16,
    "codebook_size": 4,
    "codebook_dim": 4,
    "vector_quantization_hidden_dimension": 4,
    "num_quantizers": 2,
}


def write_mimi(folder, **sizes):
    """Without `sizes`, it has the real ones. Its attention is sharp and weighs much, so that a wrong position shows."""
    torch.manual_seed(0)
    config = transformers.MimiConfig(layer_scale_initial_scale=0.3, **sizes)
    config.initializer_range = config.hidden_size**-0.5
    model = transformers.MimiModel(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # a new norm's weights are all alike
                weight += 0.02 * torch.randn_like(weight)
    model.save_pretrained(folder)
    transformers.EncodecFeatureExtractor().save_pretrained(folder)
    return folder

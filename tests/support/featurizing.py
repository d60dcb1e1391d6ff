"""Random blocks through a featurizer, and how far its rows are from the reference."""

import numpy as np
import torch

from egocache import Settings
from egocache.backbones.interface import open_weights
from egocache.features.featurizer import Featurizer
from egocache.media.blocks import Block

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LIMIT = 1e-4


def random_media(cutoffs, grid=(2, 3), seed=0):
    """Loudness jumps by 60 dB from step to step, so that a mel floor taken from the wrong span shows."""
    random, blocks = np.random.default_rng(seed), -(-cutoffs // 10)
    samples = (random.standard_normal((blocks * 10, 3200)) * 10 ** random.uniform(-3.5, -0.5, (blocks * 10, 1))).ravel()
    samples[9600:16000] = 0
    frames = grid and random.integers(0, 256, (blocks * 4, 28 * grid[0], 28 * grid[1], 3), np.uint8)
    return samples.astype(np.float32), frames


def featurize(weights, samples, frames, cutoffs, batch=3, dtype=torch.float32, plain=False, **options):
    checkpoint = open_weights(settings := Settings(**{"backbone": "tiny"} | options, weights=weights))
    model = checkpoint.load(checkpoint.choose_ops(DEVICE, dtype, plain), settings.streams, True, settings.query)
    blocks = [
        Block(
            index,
            min(10 * index + 10, cutoffs),
            samples[32000 * index : 32000 * index + 32000],
            np.ones(10, bool),
            None if frames is None else frames[4 * index : 4 * index + 4],
            np.full(4, frames is not None),
        )
        for index in range(-(-cutoffs // 10))
    ]
    run = Featurizer(model, settings, settings.streams)
    parts = [run(blocks[start : start + batch]) for start in range(0, len(blocks), batch)]
    return {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}


def largest_error(got, expected):
    return (got - torch.stack(expected)).abs().max().item()

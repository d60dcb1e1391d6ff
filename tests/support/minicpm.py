"""The sizes of a small MiniCPM-o."""

from egocache.backbones.minicpm.sizes import Sizes
from egocache.backbones.weights.layout import Stack

SMALL = Sizes(Stack(128, 64, 4, 2, 1), Stack(32, 64, 2, 2, 2), Stack(36, 48, 1, 2, 2), queries=8)

"""Frames of a real face, with labels."""

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

from egocache import Settings
from tests.support.media_files import grey

LABELS = Settings(labels_only=True)


def frames(lefts, width=192):
    """Ten a second, with a face at each of these places, or none."""
    head = np.asarray(
        Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).crop((130, 30, 400, 380)).reduce(4)
    )
    pictures = [grey(90, (108, width)) for _ in lefts]
    for picture, left in zip(pictures, lefts, strict=True):
        if left is not None:
            picture[10 : 10 + head.shape[0], left : left + head.shape[1]] = head
    return [(100 * number, picture) for number, picture in enumerate(pictures)]

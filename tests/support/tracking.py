"""Shows made-up faces to the tracker."""

import numpy as np

from tests.support.media_files import grey


def show(tracks, time, places, sizes=20, score=0.9):
    """Gives the tracks faces at these places along a line, as a detector would."""
    corners = np.outer(places, [1000, 0, 1000, 0]) + np.outer(sizes, [0, 0, 1, 1])
    return tracks.update(time, grey(0), corners, np.full(len(places), score), np.zeros((1, 2)))

"""A file through `LiveFeatures`, to hold its rows to a cache's."""

import numpy as np

from egocache import LiveFeatures


def live_audio(cache, samples, piece=2900, live=None, **options):
    """The rows of `audio` for 16-kHz samples that come in pieces which fit no step."""
    live = live or LiveFeatures(cache.streams, rate=16_000, **options)
    pieces = (samples[start : start + piece] for start in range(0, len(samples), piece))
    return np.array([cutoff.rows["audio"] for sound in pieces for cutoff in live.add_sound(sound)])

"""The measured rates behind a study's estimate of time. docs/performance.md says how they were measured.

Work that has no rate here is named in the estimate, and left out of it.
"""

from typing import NamedTuple


class FitRate(NamedTuple):
    """In seconds, on a cache of `FIT_TRAINING_ROWS` and `FIT_SCORED_ROWS`, with `FIT_EPOCHS`."""

    arm: float  # what an arm takes once, however many seeds it has
    head: float  # what each seed adds


MACHINE = "one H100 with 16 cores"

# Extraction, in milliseconds for each 2-s block.
BLOCK_MS = {"qwen3b": 28.8, "qwen7b": 46.1, "minicpmo": 38.8}  # files to cache, at default settings
SCALED_FROM = "qwen3b"  # the next three are its own, and are scaled to another backbone by `BLOCK_MS`
CONTEXT_MS = {2: 16.6, 4: 20.2, 6: 23.9, 8: 27.1, 10: 30.8, 12: 34.9}  # `global` alone, by its context in seconds
ALL_CONTEXTS_MS = 62.0  # all of those in one pass
TOWERS_MS = 7.9  # a pass with no `global`
DECODING_MS = 16.4  # no pass that reads the video is quicker
# What a local encoder adds to a pass. These two were timed only together, in the paper's pass, so each gets half.
ENCODER_MS = {"wav2vec2": 6.1, "resnet50": 6.1}
TIMED_WITH = {"resnet50": {"frame_tokens": 40}}  # every other rate is for the default settings
TUNING_MS = {"qwen3b": 88.0}  # in each epoch of LoRA on all layers
START_UP_SECONDS = 14.0  # of each pass and each tuning

# Heads, by the `timed_as` of their row in `FUSIONS`.
FIT_TRAINING_ROWS, FIT_SCORED_ROWS, FIT_EPOCHS = 72_000, 24_000, 4
FITS = {
    "rule": FitRate(0.12, 0),
    "vectors": FitRate(3.7, 1.6),
    "activity": FitRate(3.9, 1.8),
    "people": FitRate(7.1, 3.8),
    "one frame": FitRate(8.9, 3.8),
    "two frames": FitRate(9.1, 8.1),
    "Gru": FitRate(8.0, 5.4),  # these two are on spans
    "Mamba": FitRate(14.7, 10.1),
}
FIT_HISTORY = {"people": 0.5}  # these rates hold only up to so many seconds of history
REPORT_SECONDS = 0.53  # for each seed of each arm, on `FIT_SCORED_ROWS`. It was measured on two cores.

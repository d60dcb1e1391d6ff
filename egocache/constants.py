"""The rates, limits and names that a program which reads caches needs. Each is defined where egocache uses it."""
# ruff: noqa: F401

from egocache.plan import BLOCK_STEPS, CLASSES, HORIZONS, MICROSECONDS, SAMPLE_RATE, SLOTS_PER_SECOND, STEPS_PER_SECOND
from egocache.recordings import MAX_CUTOFFS, MAX_TRACKS, SPLITS, UNKNOWN_PERSON
from egocache.settings import BACKBONE_NAMES, DATASET_NAMES, DEVICE_NAMES, DTYPES
from egocache.store.format import LOCAL_WEIGHTS, SIGNALS, SPEECH_SCHEMA, STREAM_OF, STREAM_SETTINGS

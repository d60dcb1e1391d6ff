"""The rates, limits and names that a program which reads caches needs. Each is defined where egocache uses it."""

from egocache.plan import BLOCK_STEPS, MICROSECONDS, SAMPLE_RATE, SLOTS_PER_SECOND, STEPS_PER_SECOND
from egocache.recordings import MAX_CUTOFFS, MAX_TRACKS, SPLITS, UNKNOWN_PERSON
from egocache.settings import DEVICE_NAMES
from egocache.store.format import LOCAL_WEIGHTS, SPEECH_SCHEMA, STREAM_OF, STREAM_SETTINGS

__all__ = [
    "BLOCK_STEPS",
    "DEVICE_NAMES",
    "LOCAL_WEIGHTS",
    "MAX_CUTOFFS",
    "MAX_TRACKS",
    "MICROSECONDS",
    "SAMPLE_RATE",
    "SLOTS_PER_SECOND",
    "SPEECH_SCHEMA",
    "SPLITS",
    "STEPS_PER_SECOND",
    "STREAM_OF",
    "STREAM_SETTINGS",
    "UNKNOWN_PERSON",
]

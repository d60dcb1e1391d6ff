"""Strictly causal omni-model features of first-person recordings. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from egocache.errors import EgocacheError
from egocache.recordings import Speech
from egocache.settings import Execution, Settings
from egocache.store.format import Stream
from egocache.store.reader import Cache, CachedRecording, open_cache
from egocache.store.transfer import copy, merge
from egocache.store.verification import verify

if TYPE_CHECKING:
    from egocache.auditing.cache import audit
    from egocache.auditing.checks import Check
    from egocache.backbones.checkpoint import write_random_weights
    from egocache.datasets import Inputs
    from egocache.devices import choose_device
    from egocache.extraction import Summary, extract
    from egocache.live.features import LiveFeatures
    from egocache.live.source import LiveSource
    from egocache.live.steps import Cutoff
    from egocache.sample import write_sample
    from egocache.streams import settings_for
    from egocache.tuning import Tunable

__all__ = [
    "Cache",
    "CachedRecording",
    "Check",
    "Cutoff",
    "EgocacheError",
    "Execution",
    "Inputs",
    "LiveFeatures",
    "LiveSource",
    "Settings",
    "Speech",
    "Stream",
    "Summary",
    "Tunable",
    "audit",
    "choose_device",
    "copy",
    "extract",
    "merge",
    "open_cache",
    "settings_for",
    "verify",
    "write_random_weights",
    "write_sample",
]

# Reading a cache shouldn't wait for torch and FFmpeg to load.
_HEAVY = {
    "Check": "auditing.checks",
    "audit": "auditing.cache",
    "Inputs": "datasets",
    "choose_device": "devices",
    "Summary": "extraction",
    "extract": "extraction",
    "write_sample": "sample",
    "write_random_weights": "backbones.checkpoint",
    "Cutoff": "live.steps",
    "LiveFeatures": "live.features",
    "LiveSource": "live.source",
    "Tunable": "tuning",
    "settings_for": "streams",
}


def __getattr__(name: str) -> Any:
    if name in _HEAVY:
        return getattr(import_module(f"egocache.{_HEAVY[name]}"), name)
    raise AttributeError(f"module 'egocache' has no attribute {name!r}")

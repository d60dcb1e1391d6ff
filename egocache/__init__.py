"""Strictly causal omni-model features of first-person recordings. `__init__.pyi` lists the whole public API."""

import time

import lazy_loader

_imported_at = time.time_ns()  # a source file that changed after this may differ from the code that runs

# Each name is imported when it is first used, so that reading results doesn't wait for torch to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Heads that forecast speech from an egocache cache. These names are the whole public API."""

from typing import TYPE_CHECKING, Any

from heads.runs import Run, open_run
from heads.settings import Execution, Settings

if TYPE_CHECKING:
    from heads.fitting import fit

__all__ = ["Execution", "Run", "Settings", "fit", "open_run"]


def __getattr__(name: str) -> Any:
    # Reading a run shouldn't wait for torch to load.
    if name == "fit":
        from heads.fitting import fit

        return fit
    raise AttributeError(f"module 'heads' has no attribute {name!r}")

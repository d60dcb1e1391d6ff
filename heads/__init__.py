"""Heads that forecast speech from an egocache cache. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from heads.runs import Run, open_run
from heads.settings import Execution, Settings

if TYPE_CHECKING:
    from heads.comparison import Comparison, Difference, compare
    from heads.evaluation import evaluate
    from heads.fitting import fit
    from heads.reporting.report import write_report
    from heads.studies.study import Study, run_study

__all__ = [
    "Comparison",
    "Difference",
    "Execution",
    "Run",
    "Settings",
    "Study",
    "compare",
    "evaluate",
    "fit",
    "open_run",
    "run_study",
    "write_report",
]

# Reading a run shouldn't wait for torch to load.
_HEAVY = {
    "Comparison": "comparison",
    "Difference": "comparison",
    "compare": "comparison",
    "evaluate": "evaluation",
    "fit": "fitting",
    "Study": "studies.study",
    "run_study": "studies.study",
    "write_report": "reporting.report",
}


def __getattr__(name: str) -> Any:
    if name in _HEAVY:
        return getattr(import_module(f"heads.{_HEAVY[name]}"), name)
    raise AttributeError(f"module 'heads' has no attribute {name!r}")

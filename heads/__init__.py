"""Heads that forecast speech from an egocache cache. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from heads.runs import Run, open_run
from heads.settings import Execution, Settings, Tuning

if TYPE_CHECKING:
    from heads.acting.live import Decision, Live
    from heads.acting.predicting import predict
    from heads.comparison import Comparison, Difference, compare
    from heads.evaluation import evaluate
    from heads.fitting import fit
    from heads.reporting.report import write_report
    from heads.studies.study import Study, run_study
    from heads.tuning.tune import tune

__all__ = [
    "Comparison",
    "Decision",
    "Difference",
    "Execution",
    "Live",
    "Run",
    "Settings",
    "Study",
    "Tuning",
    "compare",
    "evaluate",
    "fit",
    "open_run",
    "predict",
    "run_study",
    "tune",
    "write_report",
]

# Reading a run shouldn't wait for torch to load.
_HEAVY = {
    "Decision": "acting.live",
    "Live": "acting.live",
    "predict": "acting.predicting",
    "tune": "tuning.tune",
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

"""Finds the runs that differ only in `--hours`, which make a learning curve."""

import os
import string
from collections.abc import Collection, Mapping

from heads.reporting.score_tables import Runs
from heads.runs.caveats import counterfactual_of, marked
from heads.runs.run import Run


def curves_by_hours(runs: Runs, chosen: Mapping[str, Collection[str]] | None = None) -> dict[str, dict[float, Run]]:
    """For each curve's name, its runs by the hours that they were trained on.

    `chosen` names the settings that dev chose for a run. They may differ along a curve.
    """
    limited = {name: run for name, run in runs.items() if run.record.trained_hours}
    traits = {name: _all_but(run, {"hours", *(chosen or {}).get(name, ())}) for name, run in limited.items()}
    curves: dict[str, dict[float, Run]] = {}
    while limited:
        shared = traits[next(iter(limited))]
        alike = {name: run for name, run in limited.items() if traits[name] == shared}
        limited = {name: run for name, run in limited.items() if name not in alike}
        points = {run.record.trained_hours or 0: run for run in alike.values()}
        if len(points) > 1:
            name = _common_name(alike)
            curves[name if name and name not in curves else list(alike)[-1]] = points
    return curves


def _all_but(run: Run, free: Collection[str]) -> tuple[object, ...]:
    record = run.record
    learnt_from = [(other.option, other.digest) for other in record.learnt_from]
    media = [record.recordings[name]["media"] for name in record.scored_on]
    settings = {key: value for key, value in vars(run.settings).items() if key not in free}
    return settings, run.streams, learnt_from, media, record.tuning_options, counterfactual_of(run)


def _common_name(runs: Runs) -> str:
    """How their names all begin, as "Timing" for "Timing, 1 h" and "Timing, 16 h". It may be empty."""
    common = os.path.commonprefix(list(runs))  # noqa: RUF071, since these are not paths
    start = common.rstrip(string.digits + ".").rstrip(" ,-_=(")
    return start and marked(start, next(iter(runs.values())))

"""Which runs share a figure, when a report has more runs than one figure can show."""

import itertools
import math

from heads.reporting.score_tables import Runs
from heads.runs.caveats import counterfactual_of
from heads.runs.run import Run

MOST_IN_A_GROUP = 7  # one for each colour


def in_groups(runs: Runs) -> list[list[str]]:
    """Split the names, in order, into groups of about equal size. Similar neighbours stay together if they fit."""
    size = math.ceil(len(runs) / math.ceil(len(runs) / MOST_IN_A_GROUP))
    groups: list[list[str]] = []
    for _, alike in itertools.groupby(runs, lambda name: _kind(runs[name])):
        names = list(alike)
        count = math.ceil(len(names) / MOST_IN_A_GROUP)
        for part in (names[n * len(names) // count : (n + 1) * len(names) // count] for n in range(count)):
            if groups and len(groups[-1]) + len(part) <= size:
                groups[-1] += part
            else:
                groups.append(part)
    return groups


def _kind(run: Run) -> tuple[object, ...]:
    change = counterfactual_of(run)
    return run.settings.fusion, run.settings.hold, change and change.kind

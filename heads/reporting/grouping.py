"""Which runs share a figure, when a report has more runs than one figure can show."""

import itertools
import math

from heads.reporting.score_tables import Runs
from heads.runs.caveats import counterfactual_of
from heads.runs.run import Run

MOST_IN_A_GROUP = 7  # one for each colour


def in_groups(runs: Runs) -> list[list[str]]:
    """Split the names, in order, into groups of about equal size. Similar neighbours stay together if they fit."""
    fewest_groups = math.ceil(len(runs) / MOST_IN_A_GROUP)
    size = math.ceil(len(runs) / fewest_groups)
    groups: list[list[str]] = []
    for _, alike in itertools.groupby(runs, lambda name: _kind(runs[name])):
        for part in even_parts(list(alike)):
            if groups and len(groups[-1]) + len(part) <= size:
                groups[-1] += part
            else:
                groups.append(part)
    return groups


def even_parts(names: list[str]) -> list[list[str]]:
    count = math.ceil(len(names) / MOST_IN_A_GROUP)
    edges = [number * len(names) // count for number in range(count + 1)]
    return [names[start:stop] for start, stop in itertools.pairwise(edges)]


def _kind(run: Run) -> tuple[object, ...]:
    change = counterfactual_of(run)
    return run.settings.fusion, run.settings.hold, change and change.kind

"""Comparisons of two runs as tables."""

import math
from collections.abc import Iterator, Mapping

from heads.comparison import Comparison
from heads.labels.events import DEFAULT_RECALL, PROTOCOL
from heads.labels.pauses import PAUSE_MEASURES
from heads.reporting import verdicts
from heads.reporting.score_tables import DENSE, describe_counts
from heads.reporting.table import MIN_MINUTES, Cell, Number, Table, number
from heads.scores.measures import MEASURES

Comparisons = Mapping[tuple[str, str], Comparison]  # by the names of A and B
SHOWN = (
    *DENSE,
    *PAUSE_MEASURES,
    *(f"{name}_{recall}" for recall in PROTOCOL.recalls for name in ("false_entries", "onset_recall")),
    f"false_entries_in_silence_{DEFAULT_RECALL}",
    f"onset_latency_{DEFAULT_RECALL}",
    "yield_recall",
    "false_yields",
    "yield_latency",
)


def verdict(comparison: Comparison) -> str:
    return verdicts.verdict(comparison.measures, comparison.counts, comparison.no_intervals)


def _rows(comparison: Comparison) -> Iterator[list[Cell]]:
    """For each measure: its name, A's value, B's value and their difference."""
    for measure in SHOWN:
        found = comparison.measures[measure]
        values = [number(value, 2, None, _minutes(comparison, measure)) for value in (found.a, found.b)]
        yield [MEASURES[measure].title, *values, _change(comparison, measure)]


def _minutes(comparison: Comparison, measure: str) -> float:
    """The time that a rate was measured over."""
    over = MEASURES[measure].rate_over
    return comparison.counts[over] if over else math.inf


def _change(comparison: Comparison, measure: str) -> Cell:
    found = comparison.measures[measure]
    if found.difference is None:
        return None
    ends = None if found.low is None or found.high is None else (found.low, found.high)
    return Number(found.difference, 2, interval=ends, signed=True, shown=_minutes(comparison, measure) >= MIN_MINUTES)


def _note(comparisons: list[Comparison]) -> str:
    first = comparisons[0]
    sentences = ["A difference is B minus A, averaged over seeds."]
    if not all(comparison.no_intervals for comparison in comparisons):
        sentences.append(f"Its 95% interval covers the seeds and the {first.clusters} conversations.")
    causes = dict.fromkeys(comparison.no_intervals for comparison in comparisons if comparison.no_intervals)
    sentences += [f"There is no interval where {cause}." for cause in causes]
    return " ".join([*sentences, "No conversation chose its own thresholds.", describe_counts(first.counts)])


def _note_with_warnings(comparisons: Comparisons) -> str:
    warnings = dict.fromkeys(warning for comparison in comparisons.values() for warning in comparison.warnings)
    return " ".join([_note(list(comparisons.values())), *(f"Warning: {warning}." for warning in warnings)])


def one_pair_table(a: str, b: str, comparison: Comparison) -> Table:
    rows = list(_rows(comparison))
    return Table("difference", f"A: {a}   B: {b}", ["Measure", "A", "B", "Difference"], rows, _note([comparison]))


def finding_table(comparisons: Comparisons) -> Table:
    if verdicts.pauses_lead(next(iter(comparisons.values())).counts):
        title = "Does a better mAP mean knowing who speaks next?"
        columns = PAUSE_MEASURES
    else:
        title = "Does a better mAP mean fewer interruptions?"
        columns = {verdicts.FALSE_ENTRIES: "False entries a minute", f"onset_recall_{DEFAULT_RECALL}": "Onset recall"}
    rows: list[list[Cell]] = [
        [a, b, *(_change(comparison, measure) for measure in ("mean_map", *columns)), verdict(comparison)]
        for (a, b), comparison in comparisons.items()
    ]
    header = ["A", "B", "Mean mAP", *columns.values(), "B has"]
    return Table("findings", title, header, rows, _note_with_warnings(comparisons))


def difference_table(comparisons: Comparisons) -> Table:
    rows: list[list[Cell]] = [[a, b, *row] for (a, b), comparison in comparisons.items() for row in _rows(comparison)]
    header = ["A", "B", "Measure", "In A", "In B", "Difference"]
    return Table("differences", "Differences", header, rows, _note_with_warnings(comparisons))

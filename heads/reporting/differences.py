"""Comparisons of two runs as tables."""

from collections.abc import Iterator, Mapping

from heads.comparison import Comparison
from heads.reporting import verdicts
from heads.reporting.score_tables import describe_counts, minutes_behind
from heads.reporting.table import Cell, Number, Table, is_long_enough, number
from heads.scores.measure import Kind, Measure, Place
from heads.scores.measures import shown_in

Comparisons = Mapping[tuple[str, str], Comparison]  # by the names of A and B
FEWEST_DIGITS = 2  # a difference is small beside the values


def verdict(comparison: Comparison) -> str:
    return verdicts.verdict(comparison.measures, comparison.counts, comparison.no_intervals)


def _rows(comparison: Comparison) -> Iterator[list[Cell]]:
    """For each measure: its name, A's value, B's value and their difference."""
    for measure in shown_in(Place.COMPARISON):
        found = comparison.measures[measure.name]
        minutes = minutes_behind(measure, comparison.counts)
        values = [number(value, _digits(measure), minutes=minutes) for value in (found.a, found.b)]
        yield [measure.heading(Place.COMPARISON), *values, _change(comparison, measure)]


def _digits(measure: Measure) -> int:
    return max(measure.digits, FEWEST_DIGITS)


def _change(comparison: Comparison, measure: Measure) -> Cell:
    found = comparison.measures[measure.name]
    if found.difference is None:
        return None
    ends = None if found.low is None or found.high is None else (found.low, found.high)
    shown = is_long_enough(minutes_behind(measure, comparison.counts))
    return Number(found.difference, _digits(measure), interval=ends, signed=True, shown=shown)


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
    header = ["Measure", "A", "B", "Difference"]
    return Table("difference", f"A: {a}   B: {b}", header, list(_rows(comparison)), _note([comparison]))


def finding_table(comparisons: Comparisons) -> Table:
    if any(verdicts.is_on_pauses(found.measures, found.counts) for found in comparisons.values()):
        title = "Differences: does a better mAP mean knowing who speaks next?"
        left_out = Kind.EVENTS
    else:
        title = "Differences: does a better mAP mean fewer interruptions?"
        left_out = Kind.PAUSES
    measures = [measure for measure in shown_in(Place.FINDINGS) if measure.kind is not left_out]
    rows: list[list[Cell]] = []
    for (a, b), comparison in comparisons.items():
        changes = [_change(comparison, measure) for measure in measures]
        rows.append([a, b, *changes, verdict(comparison)])
    header = ["A", "B", *(measure.heading(Place.FINDINGS) for measure in measures), "B has"]
    return Table("findings", title, header, rows, _note_with_warnings(comparisons), folded=False, keys=2)


def difference_table(comparisons: Comparisons) -> Table:
    rows: list[list[Cell]] = []
    for (a, b), comparison in comparisons.items():
        rows += [[a, b, *row] for row in _rows(comparison)]
    header = ["A", "B", "Measure", "In A", "In B", "Difference"]
    note = _note_with_warnings(comparisons)
    return Table("differences", "The differences in every measure", header, rows, note, folded=True, keys=3)

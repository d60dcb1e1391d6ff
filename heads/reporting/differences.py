"""Paired comparisons as tables, and their answer to the question of whether run B interrupts less than run A."""

import math
from collections.abc import Iterator, Mapping

from heads.comparison import Comparison, Difference
from heads.labels.events import DEFAULT_RECALL, PROTOCOL
from heads.labels.pauses import PAUSE_MEASURES, SIDES
from heads.reporting.score_tables import DENSE, describe_counts, pauses_lead
from heads.reporting.table import MIN_MINUTES, Cell, Number, Table, number
from heads.scores.metrics import DESCRIPTIVE

Comparisons = Mapping[tuple[str, str], Comparison]  # by the names of A and B


def _rows(comparison: Comparison) -> Iterator[list[Cell]]:
    """For each measure that both runs have: its name, A's value, B's value and their difference."""
    names = DENSE | PAUSE_MEASURES
    for prefix, kind in (("", "frozen"), (DESCRIPTIVE, "descriptive")):
        for recall in PROTOCOL.recalls:
            names[f"{prefix}false_entries_{recall}"] = f"False entries a minute, {kind} at {recall}%"
            names[f"{prefix}onset_recall_{recall}"] = f"Onset recall, {kind} at {recall}%"
        names[f"{prefix}onset_latency_{DEFAULT_RECALL}"] = f"Onset latency (s), {kind} at {DEFAULT_RECALL}%"
        names[f"{prefix}yield_recall"] = f"Yield recall, {kind}"
        names[f"{prefix}yield_latency"] = f"Yield latency (s), {kind}"
    for measure in (measure for measure in names if measure in comparison.measures):
        each, minutes = comparison.measures[measure], _minutes(comparison, measure)
        yield [
            names[measure],
            *(number(own, 2, None, minutes) for own in (each.a, each.b)),
            _change(comparison, measure),
        ]


def _minutes(comparison: Comparison, measure: str) -> float:
    """The time that a rate of false entries was measured over. Other measures are not rates."""
    return comparison.counts["exchange_minutes"] if "false_entries" in measure else math.inf


def _change(comparison: Comparison, measure: str) -> Cell:
    each, shown = comparison.measures[measure], _minutes(comparison, measure) >= MIN_MINUTES
    ends = None if each.low is None or each.high is None else (each.low, each.high)
    return None if each.difference is None else Number(each.difference, 2, interval=ends, signed=True, shown=shown)


def _direction(each: Difference) -> int:
    """1 if the whole interval lies above zero, -1 if it lies below, and otherwise 0."""
    return 0 if each.low is None or each.high is None else (each.low > 0) - (each.high < 0)


def _prefix(comparison: Comparison) -> str:
    return "" if f"false_entries_{DEFAULT_RECALL}" in comparison.measures else DESCRIPTIVE


def question(comparison: Comparison) -> str:
    """What `verdict` answers."""
    return "Does B tell better who speaks next?" if pauses_lead(comparison.counts) else "Does B interrupt less?"


def _on_pauses(comparison: Comparison) -> str:
    words = {-1: "a lower pause AUC", 0: "no clear difference in pause AUC", 1: "a higher pause AUC"}
    sides = zip(SIDES.values(), (comparison.measures[measure] for measure in PAUSE_MEASURES), strict=True)
    found = [f"{words[_direction(each)]} after {side}" for side, each in sides if each.low is not None]
    if not found:
        return "no answer: the pauses are too few, the same side ends them all, or a run leaves out some scores"
    return ", and ".join(found) + " (few clusters)" * comparison.has_few_clusters


def verdict(comparison: Comparison) -> str:
    """Say how B differs from A. As in the floor-action draft, any cost in onsets or yields is named beside a gain."""
    if pauses_lead(comparison.counts):
        return _on_pauses(comparison)
    measures, prefix = comparison.measures, _prefix(comparison)
    entries = measures[f"{prefix}false_entries_{DEFAULT_RECALL}"]
    if entries.low is None or comparison.counts["exchange_minutes"] < MIN_MINUTES:
        return "too little data to say, or the recall is unreachable"
    words = {-1: "fewer false entries", 0: "no clear difference in false entries", 1: "more false entries"}
    costs = {
        f"onset_recall_{DEFAULT_RECALL}": (-1, "lower onset recall"),
        f"onset_latency_{DEFAULT_RECALL}": (1, "later onsets"),
        "yield_recall": (-1, "lower yield recall"),
    }
    paid = [cost for key, (worse, cost) in costs.items() if _direction(measures[prefix + key]) == worse]
    notes = ["descriptive"] * bool(prefix) + ["few clusters"] * comparison.has_few_clusters
    found = words[_direction(entries)] + (f", with {' and '.join(paid)}" if paid else "")
    return found + (f" ({', '.join(notes)})" if notes else "")


def _method(comparison: Comparison) -> str:
    interval = (
        f"Its 95% interval comes from {comparison.resamples:,} paired resamples of {comparison.clusters} "
        f"{comparison.clustered_by}, and leaves out the variation between seeds."
    )
    if comparison.clusters == 1:
        interval = "There is too little data to resample, so it has no interval."
    return f"A difference is B minus A, averaged over seeds. {interval} {describe_counts(comparison.counts)}"


def _note(comparisons: Comparisons) -> str:
    warnings = dict.fromkeys(warning for each in comparisons.values() for warning in each.warnings)
    return " ".join([_method(next(iter(comparisons.values()))), *(f"Warning: {warning}." for warning in warnings)])


def one_pair_table(a: str, b: str, comparison: Comparison) -> Table:
    rows = list(_rows(comparison))
    return Table("difference", f"A: {a}   B: {b}", ["Measure", "A", "B", "Difference"], rows, _method(comparison))


def finding_table(comparisons: Comparisons) -> Table:
    pauses = pauses_lead(next(iter(comparisons.values())).counts)
    rows: list[list[Cell]] = []
    for (a, b), each in comparisons.items():
        at_entry = (f"{_prefix(each)}{name}_{DEFAULT_RECALL}" for name in ("false_entries", "onset_recall"))
        keys = "mean_map", *(PAUSE_MEASURES if pauses else at_entry)
        rows.append([a, b, *(_change(each, key) for key in keys), verdict(each)])
    names = PAUSE_MEASURES.values() if pauses else ("False entries a minute", "Onset recall")
    title = f"Does a better mAP mean {'knowing who speaks next' if pauses else 'fewer interruptions'}?"
    return Table("findings", title, ["A", "B", "Mean mAP", *names, "B has"], rows, _note(comparisons))


def difference_table(comparisons: Comparisons) -> Table:
    rows: list[list[Cell]] = [[a, b, *row] for (a, b), each in comparisons.items() for row in _rows(each)]
    header = ["A", "B", "Measure", "In A", "In B", "Difference"]
    return Table("differences", "Paired differences", header, rows, _note(comparisons))

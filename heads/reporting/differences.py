"""Comparisons as tables, and what each says to the question: does the agent interrupt less?"""

from collections.abc import Iterator, Mapping

from heads.comparison import Comparison, Difference
from heads.labels.events import HEADLINE, PROTOCOL
from heads.reporting.scores import DENSE, describe_counts
from heads.reporting.table import Cell, Number, Table, number
from heads.scores.metrics import DESCRIPTIVE

Comparisons = Mapping[tuple[str, str], Comparison]  # by the names of A and B


def _named(comparison: Comparison) -> Iterator[tuple[str, Difference]]:
    names = dict(DENSE)
    for prefix, kind in (("", "frozen"), (DESCRIPTIVE, "descriptive")):
        for recall in PROTOCOL.recalls:
            names[f"{prefix}false_entries_{recall}"] = f"False entries a minute, {kind} at {recall}%"
            names[f"{prefix}onset_recall_{recall}"] = f"Onset recall, {kind} at {recall}%"
        names[f"{prefix}onset_latency_{HEADLINE}"] = f"Onset latency (s), {kind} at {HEADLINE}%"
        names[f"{prefix}yield_recall"] = f"Yield recall, {kind}"
        names[f"{prefix}yield_latency"] = f"Yield latency (s), {kind}"
    return ((words, comparison.measures[key]) for key, words in names.items() if key in comparison.measures)


def _change(each: Difference) -> Cell:
    ends = None if each.low is None or each.high is None else (each.low, each.high)
    return None if each.difference is None else Number(each.difference, 2, interval=ends, signed=True)


def _direction(each: Difference) -> int:
    """1 or -1 where the whole interval lies on that side of zero."""
    return 0 if each.low is None or each.high is None else (each.low > 0) - (each.high < 0)


def _prefix(comparison: Comparison) -> str:
    return "" if f"false_entries_{HEADLINE}" in comparison.measures else DESCRIPTIVE


def verdict(comparison: Comparison) -> str:
    """The first paper's test: fewer false entries count only if onsets and yields are no worse."""
    measures, prefix = comparison.measures, _prefix(comparison)
    entries = measures[f"{prefix}false_entries_{HEADLINE}"]
    if entries.low is None:
        return "too little data to say, or the recall is unreachable"
    words = {-1: "fewer false entries", 0: "no clear difference in false entries", 1: "more false entries"}
    costs = {
        f"onset_recall_{HEADLINE}": (-1, "lower onset recall"),
        f"onset_latency_{HEADLINE}": (1, "later onsets"),
        "yield_recall": (-1, "lower yield recall"),
    }
    paid = [cost for key, (worse, cost) in costs.items() if _direction(measures[prefix + key]) == worse]
    notes = ["descriptive"] * bool(prefix) + ["few clusters"] * comparison.has_few_clusters
    found = words[_direction(entries)] + (f", with {' and '.join(paid)}" if paid else "")
    return found + (f" ({', '.join(notes)})" if notes else "")


def _method(comparison: Comparison) -> str:
    return (
        f"B minus A, as means over seeds, with 95% intervals from {comparison.resamples:,} paired resamples of "
        f"{comparison.clusters} {comparison.clustered_by}. They don't cover the variation between seeds. There are "
        f"{describe_counts(comparison.counts)}"
    )


def _note(comparisons: Comparisons) -> str:
    warnings = dict.fromkeys(warning for each in comparisons.values() for warning in each.warnings)
    return " ".join([_method(next(iter(comparisons.values()))), *(f"Warning: {warning}." for warning in warnings)])


def one_pair_table(a: str, b: str, comparison: Comparison) -> Table:
    rows = [[words, number(each.a, 2), number(each.b, 2), _change(each)] for words, each in _named(comparison)]
    return Table("difference", f"A: {a}   B: {b}", ["Measure", "A", "B", "Difference"], rows, _method(comparison))


def finding_table(comparisons: Comparisons) -> Table:
    rows: list[list[Cell]] = []
    for (a, b), each in comparisons.items():
        keys = "mean_map", *(f"{_prefix(each)}{name}_{HEADLINE}" for name in ("false_entries", "onset_recall"))
        rows.append([a, b, *(_change(each.measures[key]) for key in keys), verdict(each)])
    header = ["A", "B", "Mean mAP", "False entries a minute", "Onset recall", "B has"]
    return Table("findings", "Does a better mAP mean fewer interruptions?", header, rows, _note(comparisons))


def difference_table(comparisons: Comparisons) -> Table:
    rows: list[list[Cell]] = [
        [a, b, words, number(each.a, 2), number(each.b, 2), _change(each)]
        for (a, b), comparison in comparisons.items()
        for words, each in _named(comparison)
    ]
    header = ["A", "B", "Measure", "In A", "In B", "Difference"]
    return Table("differences", "Paired differences", header, rows, _note(comparisons))

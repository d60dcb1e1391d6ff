"""Tables of what metrics.json holds. `runs` maps each name to its run; all scored the same recordings."""

from collections.abc import Iterator, Mapping
from typing import Any

from heads.labels.controls import READ_LABELS
from heads.labels.events import HEADLINE, PROTOCOL
from heads.labels.targets import CLASSES
from heads.reporting.table import Cell, Number, Table, number
from heads.runs.folder import Run
from heads.scores.metrics import DESCRIPTIVE

Runs = Mapping[str, Run]
Summary = Mapping[str, Any]  # "mean" and "std", each by measure

SPREAD = "A spread is the sample standard deviation over seeds."
DENSE = {
    "map_0.2": "mAP, 0.2 s",
    "wearer_ap_0.2": "Wearer AP, 0.2 s",
    "mean_map": "Mean mAP",
    "onset_ap": "Onset AP",
    "offset_ap": "Offset AP",
}
EXCLUSIONS = {
    "onset_short": "Not an onset: the wearer spoke for under 0.4 s",
    "onset_soon": "Not an onset: under 1 s of their silence before it",
    "yield_short": "Not a yield: the wearer spoke for under 1 s",
    "yield_resumed": "Not a yield: under 1 s of their silence after it",
    "yield_unanswered": "Not a yield: nobody else spoke in that second",
    "chain_no_exchange": "Not an exchange: the floor didn't pass between two known others",
}


def summary_of(run: Run) -> Summary:
    """The dense and the event measures together."""
    metrics, summary = run.metrics, {}
    for kind, suffix in (("mean", ""), ("std", "_std")):
        summary[kind] = {
            "mean_map": metrics[f"mean_map{suffix}"],
            **{f"map_{h}": value for h, value in zip(metrics["horizons"], metrics[f"map{suffix}"], strict=True)},
            "wearer_ap_0.2": metrics[f"ap{suffix}"]["wearer"][0],
            **metrics["events"][kind],
        }
    return summary


def cell(summary: Summary, measure: str, digits: int = 1) -> Cell:
    return number(summary["mean"].get(measure), digits, summary["std"].get(measure))


def threshold_kind(runs: Runs) -> tuple[str, str]:
    """The prefix of the measures that all the runs have, and a sentence about it."""
    if all(run.thresholds for run in runs.values()):
        return "", f"Each threshold reached {HEADLINE}% onset recall on dev, and was then frozen."
    return DESCRIPTIVE, (
        f"DESCRIPTIVE: each threshold was chosen on the scored recordings, for {HEADLINE}% onset recall. "
        "Fit with --calibrate to freeze them on dev."
    )


def _false_entries(summary: Summary, prefix: str, recall: int, onsets: float) -> Cell:
    has_no_threshold = summary["mean"][f"{prefix}false_entry_count_{recall}"] is None
    if has_no_threshold and (onsets or not prefix):
        return "unreachable"
    return cell(summary, f"{prefix}false_entries_{recall}", 2)


def _headline(summary: Summary, prefix: str, onsets: float) -> list[Cell]:
    return [_false_entries(summary, prefix, HEADLINE, onsets), cell(summary, f"{prefix}onset_recall_{HEADLINE}")]


def describe_counts(counts: Mapping[str, float]) -> str:
    return (
        f"{counts['onsets']:,} onset(s), {counts['yields']:,} yield(s), and {counts['exchanges']:,} exchange(s) "
        f"of {counts['exchange_minutes']:,.1f} minutes in all."
    )


def _counts(runs: Runs) -> Mapping[str, Any]:
    return next(iter(runs.values())).metrics["events"]["counts"]


def control_name(name: str) -> str:
    return f"control: {name}{' (not deployable)' * (name in READ_LABELS)}"


def _with_controls(runs: Runs, prefix: str) -> Iterator[tuple[str, Summary]]:
    """The runs that have such thresholds, then the controls of the first of them."""
    fitting = {name: run for name, run in runs.items() if prefix or run.thresholds}
    yield from ((name, summary_of(run)) for name, run in fitting.items())
    for run in list(fitting.values())[:1]:
        for name, measures in run.metrics["events"]["controls"].items():
            yield control_name(name), {"mean": measures, "std": {}}


def main_table(runs: Runs) -> Table:
    (prefix, about), counts = threshold_kind(runs), _counts(runs)
    rows: list[list[Cell]] = [
        [
            name,
            Number(runs[name].parameters, 0) if name in runs else None,
            *(cell(summary, measure, 2) for measure in DENSE),
            *_headline(summary, prefix, counts["onsets"]),
            cell(summary, f"{prefix}onset_latency_{HEADLINE}", 2),
            cell(summary, f"{prefix}yield_recall"),
        ]
        for name, summary in _with_controls(runs, prefix)
    ]
    header = ["Run", "Parameters", *DENSE.values(), "False entries a minute", "Onset recall", "Onset latency (s)"]
    note = f"AP and recall are in percent. {SPREAD} {about} There are {describe_counts(counts)}"
    return Table("main", "Main results", [*header, "Yield recall"], rows, note)


def horizon_table(runs: Runs) -> Table:
    rows: list[list[Cell]] = []
    for kind in ("mAP", *CLASSES):
        for name, run in runs.items():
            mean, sd = (run.metrics[f"map{s}"] if kind == "mAP" else run.metrics[f"ap{s}"][kind] for s in ("", "_std"))
            rows.append([kind, name, *(number(value, 1, spread) for value, spread in zip(mean, sd, strict=True))])
    horizons = [f"{horizon} s" for horizon in next(iter(runs.values())).metrics["horizons"]]
    return Table("horizons", "AP by horizon", ["Class", "Run", *horizons], rows, f"In percent. {SPREAD}")


def entry_table(runs: Runs, prefix: str) -> Table:
    counts = _counts(runs)
    rows: list[list[Cell]] = [
        [
            f"{recall}%",
            name,
            _false_entries(summary, prefix, recall, counts["onsets"]),
            number(summary["mean"][f"{prefix}false_entry_count_{recall}"]),
            cell(summary, f"{prefix}false_entries_in_silence_{recall}", 2),
            cell(summary, f"{prefix}onset_recall_{recall}"),
            cell(summary, f"{prefix}onset_latency_{recall}", 2),
        ]
        for recall in PROTOCOL.recalls
        for name, summary in _with_controls(runs, prefix)
    ]
    header = ["Aim", "Run", "False entries/min", "Count", "In any silence/min", "Onset recall", "Latency (s)"]
    note = (
        f"Over {counts['onsets']:,} onset(s), {counts['exchange_minutes']:,.1f} minutes of exchange and "
        f"{counts['silence_minutes']:,.1f} of the wearer's silence. A negative latency is early."
    )
    if prefix:
        title = "Entries at equal recall (descriptive: the thresholds were chosen on the scored recordings)"
        return Table("entries-descriptive", title, header, rows, note)
    return Table("entries", "Entries at thresholds frozen on dev", header, rows, note)


def yield_table(runs: Runs, prefixes: tuple[str, ...] = ("", DESCRIPTIVE)) -> Table:
    measures = {"yield_recall": 1, "yield_latency": 2, "false_yields": 1}
    rows: list[list[Cell]] = [
        ["descriptive" if prefix else "frozen", name, *(cell(summary, prefix + m, d) for m, d in measures.items())]
        for prefix in prefixes
        for name, summary in _with_controls(runs, prefix)
    ]
    counts = _counts(runs)
    note = (
        f"Over {counts['yields']:,} yield(s). False yields are the percent of cutoffs below the threshold in the "
        f"{counts['hold_minutes']:,.1f} minutes where the wearer keeps speaking; the aim is {PROTOCOL.false_yields}."
    )
    return Table("yields", "Yields", ["Threshold", "Run", "Yield recall", "Latency (s)", "False yields"], rows, note)


def count_table(counts: Mapping[str, float], excluded: Mapping[str, int]) -> Table:
    whole = {kind.capitalize(): counts[kind] for kind in ("onsets", "yields", "exchanges")}
    whole |= {words: excluded[rule] for rule, words in EXCLUSIONS.items()}
    minutes = {
        "Minutes in all": counts["minutes"],
        "Minutes in or near the wearer's speech, or at an edge": counts["minutes"] - counts["silence_minutes"],
        "Minutes of their silence outside exchanges": counts["silence_minutes"] - counts["exchange_minutes"],
        "Minutes of exchange": counts["exchange_minutes"],
    }
    rows: list[list[Cell]] = [
        [words, Number(value, int(words in minutes))] for words, value in (whole | minutes).items()
    ]
    return Table("counts", "Events and exclusions", ["What", "Count"], rows)


def conversation_table(runs: Runs) -> Table:
    (prefix, about), onsets = threshold_kind(runs), _counts(runs)["onsets"]
    sizes = {"minutes": 1, "onsets": 0, "exchange_minutes": 1, "yields": 0}
    rows: list[list[Cell]] = []
    for group in sorted(next(iter(runs.values())).metrics["conversations"]):
        for name, run in runs.items():
            own = run.metrics["conversations"][group]
            counts = [Number(own["counts"][kind], digits) for kind, digits in sizes.items()]
            results = cell(own, "mean_map", 2), *_headline(own, prefix, onsets), cell(own, f"{prefix}yield_recall")
            rows.append([group, name, *counts, *results])
    header = ["Conversation", "Run", "Minutes", "Onsets", "Exchange min", "Yields", "Mean mAP", "False entries/min"]
    note = f"A run has one threshold a seed for all conversations. {about}"
    return Table("conversations", "By conversation", [*header, "Onset recall", "Yield recall"], rows, note)

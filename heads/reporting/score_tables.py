"""Tables of the scores in metrics.json. `runs` maps names to runs that all scored the same recordings."""

from collections.abc import Iterator, Mapping
from typing import Any

from egocache import counted
from egocache.constants import STEPS_PER_SECOND
from heads.labels.controls import READ_LABELS
from heads.labels.events import DEFAULT_RECALL, PROTOCOL
from heads.labels.pauses import PAUSE_MEASURES, SIDES
from heads.labels.targets import CLASSES
from heads.reporting.table import MIN_MINUTES, Cell, Number, Table, number
from heads.runs.folder import Run
from heads.scores.bootstrap import FEW
from heads.scores.metrics import DESCRIPTIVE

Runs = Mapping[str, Run]
Statistics = Mapping[str, Any]  # the "mean" and the "std" over seeds, each by measure

SPREAD = "With several seeds, a value is their mean and sample standard deviation."
ABOUT_PAUSES = "Pause AUC says how well the score tells who speaks first after everyone falls silent; chance is 50."
DENSE = {
    "map_0.2": "mAP, 0.2 s",
    "wearer_ap_0.2": "Wearer AP, 0.2 s",
    "mean_map": "Mean mAP",
    "onset_ap": "Onset AP",
    "offset_ap": "Offset AP",
}
EXCLUSIONS = {
    "onset_short": "Not an onset: the wearer spoke for under 0.4 s",
    "onset_soon": "Not an onset: the wearer was silent for under 1 s before it",
    "yield_short": "Not a yield: the wearer spoke for under 1 s",
    "yield_resumed": "Not a yield: the wearer was silent for under 1 s after it",
    "yield_unanswered": "Not a yield: nobody else spoke in the second after it",
    "chain_no_exchange": "Not an exchange: the floor didn't pass between two known others",
    "pause_short": "Not a judged pause: it ended by the first cutoff 0.2 s into it",
    "pause_overlap": "Not a judged pause: both sides spoke in the second before it",
    "pause_end": "Not a judged pause: the recording or its speech ended",
    "pause_tie": "Not a judged pause: both sides started at once",
}


def statistics_of(run: Run) -> Statistics:
    """A run's dense (AP) measures and event measures in one place. Format 1 has no event measures."""
    metrics = run.metrics
    return {
        kind: {
            "mean_map": metrics[f"mean_map{suffix}"],
            **{f"map_{step / STEPS_PER_SECOND}": value for step, value in enumerate(metrics[f"map{suffix}"], 1)},
            "wearer_ap_0.2": metrics[f"ap{suffix}"]["wearer"][0],
            **metrics.get("events", {}).get(kind, {}),
            **metrics.get("pauses", {}).get(kind, {}),
        }
        for kind, suffix in (("mean", ""), ("std", "_std"))
    }


def ap_curve(run: Run, kind: str) -> tuple[Any, ...]:
    """The mean and the SD over seeds at each horizon, for "mAP" or for one class."""
    return tuple(run.metrics[f"map{s}"] if kind == "mAP" else run.metrics[f"ap{s}"][kind] for s in ("", "_std"))


def cell(statistics: Statistics, measure: str, digits: int = 1, minutes: float | None = None) -> Cell:
    return number(statistics["mean"].get(measure), digits, statistics["std"].get(measure), minutes)


def threshold_kind(runs: Runs) -> tuple[str, str]:
    """The prefix of the event measures that all the runs have, and a sentence on how their thresholds were set."""
    if all(run.thresholds for run in runs.values()):
        return "", f"Each threshold was chosen on dev for {DEFAULT_RECALL}% onset recall, and was then frozen."
    return DESCRIPTIVE, (
        f"DESCRIPTIVE: each threshold was chosen on the scored recordings, for {DEFAULT_RECALL}% onset recall. "
        "Fit with --calibrate to freeze them on dev."
    )


def _false_entries(statistics: Statistics, prefix: str, recall: int, onsets: float, minutes: float) -> Cell:
    has_no_threshold = statistics["mean"][f"{prefix}false_entry_count_{recall}"] is None
    if has_no_threshold and (onsets or not prefix):
        return "unreachable"
    return cell(statistics, f"{prefix}false_entries_{recall}", 2, minutes)


def _headline(statistics: Statistics, prefix: str, onsets: float, minutes: float, pauses: bool) -> list[Cell]:
    """False entries, or the pause measures in their place, and then onset recall."""
    entries = _false_entries(statistics, prefix, DEFAULT_RECALL, onsets, minutes)
    first = [cell(statistics, measure) for measure in PAUSE_MEASURES] if pauses else [entries]
    return [*first, cell(statistics, f"{prefix}onset_recall_{DEFAULT_RECALL}")]


def _mean_count(count: float | None) -> Cell:
    """A count is a whole number, unless it is the mean over seeds that disagree."""
    return number(count, 1 if count and count % 1 else 0)


def describe_counts(counts: Mapping[str, Any]) -> str:
    onsets, yields, exchanges = (counted(counts[f"{kind}s"], kind) for kind in ("onset", "yield", "exchange"))
    return f"The data hold {onsets}, {yields} and {exchanges} ({counts['exchange_minutes']:,.1f} minutes of exchange)."


def _counts(runs: Runs) -> Mapping[str, Any]:
    return next(iter(runs.values())).metrics["events"]["counts"]


def control_name(name: str) -> str:
    return f"control: {name}{' (not deployable)' * (name in READ_LABELS)}"


def _with_controls(runs: Runs, prefix: str) -> Iterator[tuple[str, Statistics]]:
    """The runs that have such thresholds, then the controls of the first of them."""
    fitting = {name: run for name, run in runs.items() if prefix or run.thresholds}
    yield from ((name, statistics_of(run)) for name, run in fitting.items())
    for run in list(fitting.values())[:1]:
        for name, measures in run.metrics["events"]["controls"].items():
            at_pauses = run.metrics.get("pauses", {}).get("controls", {}).get(name, {}).get("mean", {})
            yield control_name(name), {"mean": measures | at_pauses, "std": {}}


def pauses_lead(counts: Mapping[str, Any]) -> bool:
    """Whether the pause measure is the headline, because others talk too little among themselves, as in a dyad."""
    return counts["exchange_minutes"] < MIN_MINUTES and any(counts.get(f"pauses_after_{side}") for side in SIDES)


def _pauses_lead(runs: Runs) -> bool:
    return any(pauses_lead(counts_of(run)) for run in runs.values())


def counts_of(run: Run) -> Mapping[str, Any]:
    return run.metrics["events"]["counts"] | run.metrics.get("pauses", {}).get("counts", {})


def _headline_names(runs: Runs, false_entries: str) -> list[str]:
    return [*(PAUSE_MEASURES.values() if _pauses_lead(runs) else [false_entries]), "Onset recall"]


def main_table(runs: Runs) -> Table:
    (prefix, about), counts, pauses = threshold_kind(runs), _counts(runs), _pauses_lead(runs)
    rows: list[list[Cell]] = [
        [
            name,
            Number(runs[name].parameters, 0) if name in runs and not runs[name].settings.row.outside else None,
            *(cell(statistics, measure, 2) for measure in DENSE),
            *_headline(statistics, prefix, counts["onsets"], counts["exchange_minutes"], pauses),
            cell(statistics, f"{prefix}onset_latency_{DEFAULT_RECALL}", 2),
            cell(statistics, f"{prefix}yield_recall"),
        ]
        for name, statistics in _with_controls(runs, prefix)
    ]
    header = [
        "Run",
        "Parameters",
        *DENSE.values(),
        *_headline_names(runs, "False entries a minute"),
        "Onset latency (s)",
    ]
    note = f"AP and recall are in percent. {SPREAD} {about} {describe_counts(counts)}" + f" {ABOUT_PAUSES}" * pauses
    return Table("main", "Main results", [*header, "Yield recall"], rows, note)


def dense_table(runs: Runs) -> Table:
    rows = [[name, *(cell(statistics_of(run), measure, 2) for measure in DENSE)] for name, run in runs.items()]
    return Table("dense", "Main AP scores", ["Run", *DENSE.values()], rows)


def horizon_table(runs: Runs) -> Table:
    rows: list[list[Cell]] = []
    for kind in ("mAP", *CLASSES):
        for name, run in runs.items():
            rows.append([kind, name, *(number(mean, 1, sd) for mean, sd in zip(*ap_curve(run, kind), strict=True))])
    horizons = [f"{horizon} s" for horizon in next(iter(runs.values())).metrics["horizons"]]
    return Table("horizons", "AP by horizon", ["Class", "Run", *horizons], rows, f"AP is in percent. {SPREAD}")


def entry_table(runs: Runs, prefix: str) -> Table:
    counts = _counts(runs)
    rows: list[list[Cell]] = [
        [
            f"{recall}%",
            name,
            _false_entries(statistics, prefix, recall, counts["onsets"], counts["exchange_minutes"]),
            _mean_count(statistics["mean"][f"{prefix}false_entry_count_{recall}"]),
            cell(statistics, f"{prefix}false_entries_in_silence_{recall}", 2, counts["silence_minutes"]),
            cell(statistics, f"{prefix}onset_recall_{recall}"),
            cell(statistics, f"{prefix}onset_latency_{recall}", 2),
        ]
        for recall in PROTOCOL.recalls
        for name, statistics in _with_controls(runs, prefix)
    ]
    header = ["Aim", "Run", "False entries/min", "Count", "In any silence/min", "Onset recall", "Latency (s)"]
    note = (
        f"The aim is the onset recall that a threshold was set for. {describe_counts(counts)} The wearer is silent "
        f"for {counts['silence_minutes']:,.1f} minutes. A negative latency is early. A count is the mean over seeds."
    )
    if prefix:
        title = "Entries at equal recall (descriptive: the thresholds were chosen on the scored recordings)"
        return Table("entries-descriptive", title, header, rows, note)
    return Table("entries", "Entries at thresholds frozen on dev", header, rows, note)


def yield_table(runs: Runs) -> Table:
    measures = {"yield_recall": 1, "yield_latency": 2, "false_yields": 1}
    rows: list[list[Cell]] = [
        ["descriptive" if prefix else "frozen", name, *(cell(statistics, prefix + m, d) for m, d in measures.items())]
        for prefix in ("", DESCRIPTIVE)
        for name, statistics in _with_controls(runs, prefix)
    ]
    counts = _counts(runs)
    note = (
        f"The data hold {counted(counts['yields'], 'yield')}. False yields are the percent of cutoffs below the "
        f"threshold in the {counts['hold_minutes']:,.1f} minutes where the wearer keeps speaking. The threshold was "
        f"set for {PROTOCOL.false_yields}%."
    )
    return Table("yields", "Yields", ["Threshold", "Run", "Yield recall", "Latency (s)", "False yields"], rows, note)


def pause_cell(summary: Statistics | None, measure: str) -> Cell:
    """A run's or a control's AUC with its interval."""
    if not summary or (value := summary["mean"][measure]) is None:
        return None
    ends = summary["interval"][measure]
    return Number(value, 1, summary["std"][measure], ends and (ends[0], ends[1]))


def pause_table(runs: Runs) -> Table:
    """It has no rows if none of the runs has the measure."""
    summaries = {name: run.metrics.get("pauses") for name, run in runs.items()}
    title, header = "Who speaks next after a pause?", ["Run", *PAUSE_MEASURES.values()]
    if not (first := next(filter(None, summaries.values()), None)):
        return Table("pauses", title, header, [])
    controls = [(control_name(name), own) for name, own in first["controls"].items()]
    rows = [[name, *(pause_cell(own, m) for m in PAUSE_MEASURES)] for name, own in (*summaries.items(), *controls)]
    counts, clusters = first["counts"], first["clusters"]
    held = " and ".join(
        f"{counted(counts[f'pauses_after_{side}'], 'pause')} after {name} (the wearer speaks next in "
        f"{counts[f'wearer_next_after_{side}']:,})"
        for side, name in SIDES.items()
    )
    note = f"{ABOUT_PAUSES} The data hold {held}. {SPREAD}"
    if clusters > 1:
        note += (
            f" A 95% interval resamples {clusters} {first['clustered_by']}, and leaves out the variation between seeds."
        )
        note += " So few make it unreliable." * (clusters < FEW)
        note += " It is too narrow for new conversations." * (first["clustered_by"] == "blocks")
    return Table("pauses", title, header, rows, note)


def count_table(counts: Mapping[str, float], excluded: Mapping[str, int]) -> Table:
    whole = {kind.capitalize(): counts[kind] for kind in ("onsets", "yields", "exchanges")}
    whole |= {words: excluded[rule] for rule, words in EXCLUSIONS.items() if rule in excluded}
    minutes = {
        "Minutes in all": counts["minutes"],
        "Minutes in or near the wearer's speech, or a recording's ends": counts["minutes"] - counts["silence_minutes"],
        "Minutes of the wearer's silence outside exchanges": counts["silence_minutes"] - counts["exchange_minutes"],
        "Minutes of exchange": counts["exchange_minutes"],
    }
    rows: list[list[Cell]] = [
        [words, Number(value, int(words in minutes))] for words, value in (whole | minutes).items()
    ]
    return Table("counts", "Events and exclusions", ["What", "Count"], rows)


def conversation_table(runs: Runs) -> Table:
    (prefix, about), onsets, pauses = threshold_kind(runs), _counts(runs)["onsets"], _pauses_lead(runs)
    sizes = {"minutes": 1, "onsets": 0, "exchange_minutes": 1, "yields": 0}
    rows: list[list[Cell]] = []
    for group in sorted(next(iter(runs.values())).metrics["conversations"]):
        for name, run in runs.items():
            own = run.metrics["conversations"][group]
            counts = [Number(own["counts"][kind], digits) for kind, digits in sizes.items()]
            events = _headline(own, prefix, onsets, own["counts"]["exchange_minutes"], pauses)
            rows.append([group, name, *counts, cell(own, "mean_map", 2), *events, cell(own, f"{prefix}yield_recall")])
    header = ["Conversation", "Run", "Minutes", "Onsets", "Exchange min", "Yields", "Mean mAP"]
    header += _headline_names(runs, "False entries/min")
    note = f"Each seed uses the same threshold in every conversation. {about}"
    return Table("conversations", "By conversation", [*header, "Yield recall"], rows, note)

"""Tables of the scores in metrics.json. `runs` maps names to runs that all scored the same recordings."""

from collections.abc import Iterator, Mapping
from typing import Any

from egocache import counted
from egocache.constants import STEPS_PER_SECOND
from heads.labels.controls import READ_LABELS
from heads.labels.events import DEFAULT_RECALL, PROTOCOL
from heads.labels.pauses import PAUSE_MEASURES, SIDES
from heads.labels.targets import CLASSES
from heads.reporting.table import Cell, Number, Table, number
from heads.reporting.verdicts import pauses_lead
from heads.runs.run import Run
from heads.scores.measures import MEASURES

Runs = Mapping[str, Run]
Statistics = Mapping[str, Any]  # the "mean" and the "std" over seeds, each by measure

SPREAD = "With several seeds, a value is their mean and sample standard deviation."
ABOUT_PAUSES = "Pause AUC says how well the score tells who speaks first after everyone falls silent; chance is 50."
DENSE = {name: MEASURES[name].title for name in ("map_0.2", "wearer_ap_0.2", "mean_map", "onset_ap", "offset_ap")}
IN_SILENCE = "In any silence/min"
CHOSEN_ON = {"dev": "on dev", "other conversations": "on the other scored conversations"}
NO_THRESHOLDS = "A lone conversation can't choose its own thresholds; fit with --calibrate to choose them on dev."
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


def about_thresholds(runs: Runs) -> str:
    """Where the runs' thresholds were chosen, as a sentence."""
    sources = dict.fromkeys(run.metrics["events"]["thresholds_from"] for run in runs.values())
    sentences = []
    if places := [CHOSEN_ON[source] for source in sources if source]:
        sentences.append(f"Each conversation's thresholds were chosen {' or '.join(places)}.")
    if None in sources:
        sentences.append(NO_THRESHOLDS)
    return " ".join(sentences)


def _about_aim(runs: Runs) -> str:
    return f"Entries aim at {DEFAULT_RECALL}% onset recall. {about_thresholds(runs)}"


def _false_entries(statistics: Statistics, run: Run, recall: int, minutes: float) -> Cell:
    events = run.metrics["events"]
    could_choose = events["thresholds_from"] == "dev" or (events["thresholds_from"] and _onsets_in_two_groups(run))
    if could_choose and statistics["mean"][f"false_entry_count_{recall}"] is None:
        return "unreachable"
    return cell(statistics, f"false_entries_{recall}", 2, minutes)


def _onsets_in_two_groups(run: Run) -> bool:
    return sum(bool(group["counts"]["onsets"]) for group in run.metrics["conversations"].values()) > 1


def _headline(statistics: Statistics, run: Run, counts: Mapping[str, Any], pauses: bool) -> list[Cell]:
    """False entries, or the pause measures in their place, and then each recall beside what it costs."""
    entries = _false_entries(statistics, run, DEFAULT_RECALL, counts["exchange_minutes"])
    return [
        *([cell(statistics, measure) for measure in PAUSE_MEASURES] if pauses else [entries]),
        cell(statistics, f"false_entries_in_silence_{DEFAULT_RECALL}", 2, counts["silence_minutes"]),
        cell(statistics, f"onset_recall_{DEFAULT_RECALL}"),
        cell(statistics, f"onset_latency_{DEFAULT_RECALL}", 2),
        cell(statistics, "yield_recall"),
        cell(statistics, "false_yields"),
    ]


def _headline_names(pauses: bool, false_entries: str) -> list[str]:
    first = PAUSE_MEASURES.values() if pauses else [false_entries]
    return [*first, IN_SILENCE, "Onset recall", "Onset latency (s)", "Yield recall", "False yields"]


def _mean_count(count: float | None) -> Cell:
    """A count is a whole number, unless it is the mean over seeds that disagree."""
    return number(count, 1 if count and count % 1 else 0)


def describe_counts(counts: Mapping[str, Any]) -> str:
    onsets, yields, exchanges = (counted(counts[f"{kind}s"], kind) for kind in ("onset", "yield", "exchange"))
    return f"The data hold {onsets}, {yields} and {exchanges} ({counts['exchange_minutes']:,.1f} minutes of exchange)."


def counts_of(run: Run) -> Mapping[str, Any]:
    return run.metrics["events"]["counts"]


def _counts(runs: Runs) -> Mapping[str, Any]:
    return counts_of(next(iter(runs.values())))


def control_name(name: str) -> str:
    return f"control: {name}{' (not deployable)' * (name in READ_LABELS)}"


def _with_controls(runs: Runs) -> Iterator[tuple[str, Run, Statistics]]:
    """The runs, and then the controls of the first of them."""
    yield from ((name, run, statistics_of(run)) for name, run in runs.items())
    first = next(iter(runs.values()))
    for name, measures in first.metrics["events"]["controls"].items():
        at_pauses = first.metrics["pauses"]["controls"][name]["mean"]
        yield control_name(name), first, {"mean": measures | at_pauses, "std": {}}


def main_table(runs: Runs) -> Table:
    counts = _counts(runs)
    pauses = pauses_lead(counts)
    rows: list[list[Cell]] = [
        [
            name,
            Number(run.parameters, 0) if name in runs and not run.settings.row.outside else None,
            *(cell(statistics, measure, 2) for measure in DENSE),
            *_headline(statistics, run, counts, pauses),
        ]
        for name, run, statistics in _with_controls(runs)
    ]
    header = ["Run", "Parameters", *DENSE.values(), *_headline_names(pauses, "False entries a minute")]
    note = f"AP, recall and false yields are in percent. {SPREAD} {_about_aim(runs)} {describe_counts(counts)}"
    first_event = 2 + len(DENSE)
    panels = [range(first_event), [0, *range(first_event, len(header))]]
    return Table("main", "Main results", header, rows, f"{note} {ABOUT_PAUSES}" if pauses else note, panels)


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


def entry_table(runs: Runs) -> Table:
    counts = _counts(runs)
    rows: list[list[Cell]] = [
        [
            f"{recall}%",
            name,
            _false_entries(statistics, run, recall, counts["exchange_minutes"]),
            _mean_count(statistics["mean"][f"false_entry_count_{recall}"]),
            cell(statistics, f"false_entries_in_silence_{recall}", 2, counts["silence_minutes"]),
            cell(statistics, f"onset_recall_{recall}"),
            cell(statistics, f"onset_latency_{recall}", 2),
        ]
        for recall in PROTOCOL.recalls
        for name, run, statistics in _with_controls(runs)
    ]
    header = ["Aim", "Run", "False entries/min", "Count", IN_SILENCE, "Onset recall", "Latency (s)"]
    note = (
        f"The aim is the onset recall that a threshold was set for. {about_thresholds(runs)} {describe_counts(counts)} "
        f"The wearer is silent for {counts['silence_minutes']:,.1f} minutes. A negative latency is early. A count is "
        "the mean over seeds."
    )
    return Table("entries", "Entries", header, rows, note)


def yield_table(runs: Runs) -> Table:
    measures = {"yield_recall": 1, "yield_latency": 2, "false_yields": 1}
    rows: list[list[Cell]] = [
        [name, *(cell(statistics, measure, digits) for measure, digits in measures.items())]
        for name, _, statistics in _with_controls(runs)
    ]
    counts = _counts(runs)
    note = (
        f"The data hold {counted(counts['yields'], 'yield')}. False yields are the percent of cutoffs below the "
        f"threshold in the {counts['hold_minutes']:,.1f} minutes where the wearer keeps speaking. The threshold was "
        f"set for {PROTOCOL.false_yields}%."
    )
    return Table("yields", "Yields", ["Run", "Yield recall", "Latency (s)", "False yields"], rows, note)


def pause_cell(summary: Statistics, measure: str) -> Cell:
    """A run's or a control's AUC with its interval."""
    if (value := summary["mean"][measure]) is None:
        return None
    ends = summary["interval"][measure]
    return Number(value, 1, summary["std"][measure], ends and (ends[0], ends[1]))


def pause_table(runs: Runs) -> Table:
    summaries = {name: run.metrics["pauses"] for name, run in runs.items()}
    first = next(iter(summaries.values()))
    controls = [(control_name(name), summary) for name, summary in first["controls"].items()]
    rows = [
        [name, *(pause_cell(summary, measure) for measure in PAUSE_MEASURES)]
        for name, summary in (*summaries.items(), *controls)
    ]
    counts = first["counts"]
    held = " and ".join(
        f"{counted(counts[f'pauses_after_{side}'], 'pause')} after {name} (the wearer speaks next in "
        f"{counts[f'wearer_next_after_{side}']:,})"
        for side, name in SIDES.items()
    )
    note = f"{ABOUT_PAUSES} The data hold {held}. {SPREAD}"
    if first["clusters"] > 1:
        note += f" A 95% interval covers the seeds and the {first['clusters']} conversations."
        note += " A trained run with one seed has none."
    return Table("pauses", "Who speaks next after a pause?", ["Run", *PAUSE_MEASURES.values()], rows, note)


def count_table(counts: Mapping[str, float], excluded: Mapping[str, int]) -> Table:
    whole = {kind.capitalize(): counts[kind] for kind in ("onsets", "yields", "exchanges")}
    whole |= {words: excluded[rule] for rule, words in EXCLUSIONS.items()}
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
    pauses = pauses_lead(_counts(runs))
    sizes = {"minutes": 1, "onsets": 0, "exchange_minutes": 1, "yields": 0}
    rows: list[list[Cell]] = []
    for group in sorted(next(iter(runs.values())).metrics["conversations"]):
        for name, run in runs.items():
            scores = run.metrics["conversations"][group]
            counts = [Number(scores["counts"][kind], digits) for kind, digits in sizes.items()]
            events = _headline(scores, run, scores["counts"], pauses)
            rows.append([group, name, *counts, cell(scores, "mean_map", 2), *events])
    header = ["Conversation", "Run", "Minutes", "Onsets", "Exchange min", "Yields", "Mean mAP"]
    first_event = len(header)
    header += _headline_names(pauses, "False entries/min")
    panels = [range(first_event), [0, 1, *range(first_event, len(header))]]
    return Table("conversations", "By conversation", header, rows, _about_aim(runs), panels)

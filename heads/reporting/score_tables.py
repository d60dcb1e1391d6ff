"""Tables of the scores in metrics.json. `runs` maps names to runs that all scored the same recordings."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from egocache import counted
from heads.labels.controls import READ_LABELS
from heads.labels.events import DEFAULT_RECALL, PROTOCOL
from heads.labels.pauses import SIDES
from heads.labels.targets import CLASSES
from heads.reporting.table import Cell, Number, Table, number
from heads.reporting.verdicts import pauses_lead
from heads.runs.run import Run
from heads.scores.measure import COUNT, Kind, Measure, Place
from heads.scores.measures import FALSE_ENTRIES, MEASURES, ONSET_AP, headings, shown_in

Runs = Mapping[str, Run]
Statistics = Mapping[str, Any]  # the "mean" and the "std" over seeds, each by measure
Counts = Mapping[str, Any]  # of minutes and events

SPREAD = "With several seeds, a value is their mean and sample standard deviation."
ABOUT_PAUSES = "Pause AUC says how well the score tells who speaks first after everyone falls silent; chance is 50."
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


class Scorer(NamedTuple):
    """A run or a control, as one row of a table."""

    name: str
    run: Run  # for a control, the run that stores its scores
    statistics: Statistics


def statistics_of(run: Run) -> Statistics:
    """All of a run's measures in one place. Format 1 has no event measures."""
    statistics: dict[str, dict[str, Any]] = {"mean": {}, "std": {}}
    for measure in MEASURES:
        if measure.in_ap_curves:
            curve, *within = measure.in_ap_curves
            statistics["mean"][measure.name] = reduce(getitem, within, run.metrics[str(curve)])
            statistics["std"][measure.name] = reduce(getitem, within, run.metrics[f"{curve}_std"])
    for kind in Kind:
        for statistic, by_name in statistics.items():
            by_name.update(run.metrics.get(kind.value, {}).get(statistic, {}))
    return statistics


def ap_curve(run: Run, kind: str) -> tuple[list[float | None], list[float | None]]:
    """The mean and the SD over seeds at each horizon, for "mAP" or for one class."""
    if kind == "mAP":
        return run.metrics["map"], run.metrics["map_std"]
    return run.metrics["ap"][kind], run.metrics["ap_std"][kind]


def minutes_behind(measure: Measure, counts: Counts) -> float | None:
    """The time that a rate was measured over. Other measures have none."""
    return counts[measure.rate_over] if measure.rate_over else None


def _cell(measure: Measure, scorer: Scorer, counts: Counts) -> Cell:
    mean = scorer.statistics["mean"].get(measure.name)
    if measure.unit == COUNT:
        is_whole = not (mean and mean % 1)  # it is not, if the seeds disagree
        return number(mean, measure.digits if is_whole else 1)
    if _is_unreachable(measure, scorer):
        return "unreachable"
    sd = scorer.statistics["std"].get(measure.name)
    return number(mean, measure.digits, sd, minutes_behind(measure, counts))


def _cells(measures: list[Measure], scorer: Scorer, counts: Counts) -> list[Cell]:
    return [_cell(measure, scorer, counts) for measure in measures]


def _is_unreachable(measure: Measure, scorer: Scorer) -> bool:
    """Whether this is a rate of false entries, and no threshold reaches its aim although there were onsets to try."""
    if not measure.aim or measure.rate_over != FALSE_ENTRIES.rate_over:
        return False
    if scorer.statistics["mean"][ONSET_AP.name] is None:  # it has scores only at the pauses
        return False
    # A rate can be undefined for lack of exchanges, but a count only for lack of a threshold.
    count = next(other for other in MEASURES if other.aim == measure.aim and other.unit == COUNT)
    return scorer.statistics["mean"][count.name] is None and _could_choose_thresholds(scorer.run)


def _could_choose_thresholds(run: Run) -> bool:
    source = run.metrics["events"]["thresholds_from"]
    if source == "other conversations":
        with_onsets = [group for group in run.metrics["conversations"].values() if group["counts"]["onsets"]]
        return len(with_onsets) > 1
    return source == "dev"


def _headline(place: Place, counts: Counts) -> list[Measure]:
    """The measures of this place, with either false entries or, where they lead, the pause measures."""
    if pauses_lead(counts):
        return [measure for measure in shown_in(place) if measure is not FALSE_ENTRIES]
    return [measure for measure in shown_in(place) if measure.kind is not Kind.PAUSES]


def about_thresholds(runs: Runs) -> str:
    """Where the runs' thresholds were chosen, as a sentence."""
    sources = dict.fromkeys(run.metrics["events"]["thresholds_from"] for run in runs.values())
    sentences = []
    places = [CHOSEN_ON[source] for source in sources if source]
    if places:
        sentences.append(f"Each conversation's thresholds were chosen {' or '.join(places)}.")
    if None in sources:
        sentences.append(NO_THRESHOLDS)
    return " ".join(sentences)


def _about_aim(runs: Runs) -> str:
    return f"Entries aim at {DEFAULT_RECALL}% onset recall. {about_thresholds(runs)}"


def describe_counts(counts: Counts) -> str:
    onsets = counted(counts["onsets"], "onset")
    yields = counted(counts["yields"], "yield")
    exchanges = counted(counts["exchanges"], "exchange")
    return f"The data hold {onsets}, {yields} and {exchanges} ({counts['exchange_minutes']:,.1f} minutes of exchange)."


def counts_of(run: Run) -> Counts:
    """Format 1 has none."""
    return run.metrics.get("events", {}).get("counts", {})


def _first(runs: Runs) -> Run:
    return next(iter(runs.values()))


def control_name(name: str) -> str:
    return f"control: {name} (not deployable)" if name in READ_LABELS else f"control: {name}"


def _scorers(runs: Runs) -> list[Scorer]:
    return [Scorer(name, run, statistics_of(run)) for name, run in runs.items()]


def _with_controls(runs: Runs) -> Iterator[Scorer]:
    """The runs, and then the controls of the first of them."""
    yield from _scorers(runs)
    first = _first(runs)
    for name, at_events in first.metrics["events"]["controls"].items():
        at_pauses = first.metrics["pauses"]["controls"][name]["mean"]
        yield Scorer(control_name(name), first, {"mean": at_events | at_pauses, "std": {}})


def column_of(measure: Measure, runs: Runs) -> list[Cell]:
    counts = counts_of(_first(runs))
    return [_cell(measure, scorer, counts) for scorer in _scorers(runs)]


def parameter_cell(run: Run) -> Cell:
    return None if run.settings.row.outside else Number(run.parameters, 0)


def main_table(runs: Runs) -> Table:
    counts = counts_of(_first(runs))
    aps = shown_in(Place.AP)
    headline = _headline(Place.HEADLINE, counts)
    rows: list[list[Cell]] = []
    for scorer in _with_controls(runs):
        parameters = parameter_cell(scorer.run) if scorer.name in runs else None
        rows.append([scorer.name, parameters, *_cells(aps + headline, scorer, counts)])
    header = ["Run", "Parameters", *headings(Place.AP).values()]
    first_event = len(header)
    header += [measure.heading(Place.HEADLINE) for measure in headline]
    panels = [range(first_event), [0, *range(first_event, len(header))]]
    note = f"AP, recall and false yields are in percent. {SPREAD} {_about_aim(runs)} {describe_counts(counts)}"
    if pauses_lead(counts):
        note += f" {ABOUT_PAUSES}"
    return Table("main", "Main results", header, rows, note, panels)


def dense_table(runs: Runs) -> Table:
    counts = counts_of(_first(runs))
    rows = [[scorer.name, *_cells(shown_in(Place.AP), scorer, counts)] for scorer in _scorers(runs)]
    return Table("dense", "Main AP scores", ["Run", *headings(Place.AP).values()], rows)


def further_table(runs: Runs) -> Table:
    """The measures that belong to no other table. Without any, it has no rows."""
    counts = counts_of(_first(runs))
    measures = shown_in(Place.FURTHER)
    scorers = _with_controls(runs) if measures else []
    rows = [[scorer.name, *_cells(measures, scorer, counts)] for scorer in scorers]
    return Table("further", "Further measures", ["Run", *headings(Place.FURTHER).values()], rows, SPREAD)


def horizon_table(runs: Runs) -> Table:
    rows: list[list[Cell]] = []
    for kind in ("mAP", *CLASSES):
        for name, run in runs.items():
            cells = [number(mean, 1, sd) for mean, sd in zip(*ap_curve(run, kind), strict=True)]
            rows.append([kind, name, *cells])
    horizons = [f"{horizon} s" for horizon in _first(runs).metrics["horizons"]]
    return Table("horizons", "AP by horizon", ["Class", "Run", *horizons], rows, f"AP is in percent. {SPREAD}", keys=2)


def entry_table(runs: Runs) -> Table:
    counts = counts_of(_first(runs))
    by_aim = {aim: [measure for measure in shown_in(Place.ENTRIES) if measure.aim == aim] for aim in PROTOCOL.recalls}
    rows: list[list[Cell]] = []
    for aim, measures in by_aim.items():
        for scorer in _with_controls(runs):
            rows.append([f"{aim}%", scorer.name, *_cells(measures, scorer, counts)])
    header = ["Aim", "Run", *(measure.heading(Place.ENTRIES) for measure in by_aim[DEFAULT_RECALL])]
    note = (
        f"The aim is the onset recall that a threshold was set for. {about_thresholds(runs)} {describe_counts(counts)} "
        f"The wearer is silent for {counts['silence_minutes']:,.1f} minutes. A negative latency is early. A count is "
        "the mean over seeds."
    )
    return Table("entries", "Entries", header, rows, note, keys=2)


def yield_table(runs: Runs) -> Table:
    counts = counts_of(_first(runs))
    rows = [[scorer.name, *_cells(shown_in(Place.YIELDS), scorer, counts)] for scorer in _with_controls(runs)]
    note = (
        f"The data hold {counted(counts['yields'], 'yield')}. False yields are the percent of cutoffs below the "
        f"threshold in the {counts['hold_minutes']:,.1f} minutes where the wearer keeps speaking. The threshold was "
        f"set for {PROTOCOL.false_yields}%."
    )
    return Table("yields", "Yields", ["Run", *headings(Place.YIELDS).values()], rows, note)


def pause_cell(summary: Statistics, measure: Measure) -> Cell:
    """A run's or a control's measure at pauses, with its interval."""
    mean = summary["mean"][measure.name]
    if mean is None:
        return None
    ends = summary["interval"][measure.name]
    interval = (ends[0], ends[1]) if ends else None
    return Number(mean, measure.digits, summary["std"][measure.name], interval)


def pause_table(runs: Runs) -> Table:
    pauses = _first(runs).metrics["pauses"]
    summaries = [(name, run.metrics["pauses"]) for name, run in runs.items()]
    summaries += [(control_name(name), summary) for name, summary in pauses["controls"].items()]
    rows: list[list[Cell]] = []
    for name, summary in summaries:
        rows.append([name, *(pause_cell(summary, measure) for measure in shown_in(Place.PAUSES))])

    held = []
    for side, speaker in SIDES.items():
        judged = counted(pauses["counts"][f"pauses_after_{side}"], "pause")
        wearer_next = pauses["counts"][f"wearer_next_after_{side}"]
        held.append(f"{judged} after {speaker} (the wearer speaks next in {wearer_next:,})")
    note = f"{ABOUT_PAUSES} The data hold {' and '.join(held)}. {SPREAD}"
    if pauses["clusters"] > 1:
        note += f" A 95% interval covers the seeds and the {pauses['clusters']} conversations."
        note += " A trained run with one seed has none."
    header = ["Run", *headings(Place.PAUSES).values()]
    return Table("pauses", "Who speaks next after a pause?", header, rows, note)


def count_table(counts: Mapping[str, float], excluded: Mapping[str, int]) -> Table:
    events = {kind.capitalize(): counts[kind] for kind in ("onsets", "yields", "exchanges")}
    events |= {words: excluded[rule] for rule, words in EXCLUSIONS.items()}
    silence = counts["silence_minutes"]
    minutes = {
        "Minutes in all": counts["minutes"],
        "Minutes in or near the wearer's speech, or a recording's ends": counts["minutes"] - silence,
        "Minutes of the wearer's silence outside exchanges": silence - counts["exchange_minutes"],
        "Minutes of exchange": counts["exchange_minutes"],
    }
    rows: list[list[Cell]] = [[words, Number(value, 0)] for words, value in events.items()]
    rows += [[words, Number(value, 1)] for words, value in minutes.items()]
    return Table("counts", "Events and exclusions", ["What", "Count"], rows)


def conversation_table(runs: Runs) -> Table:
    measures = _headline(Place.CONVERSATIONS, counts_of(_first(runs)))
    dense = [measure for measure in measures if measure.kind is Kind.DENSE]
    at_events = [measure for measure in measures if measure.kind is not Kind.DENSE]
    digits_of_counts = {"minutes": 1, "onsets": 0, "exchange_minutes": 1, "yields": 0}
    rows: list[list[Cell]] = []
    for group in sorted(_first(runs).metrics["conversations"]):
        for name, run in runs.items():
            scores = run.metrics["conversations"][group]
            counts = scores["counts"]
            sizes = [Number(counts[kind], digits) for kind, digits in digits_of_counts.items()]
            rows.append([group, name, *sizes, *_cells(dense + at_events, Scorer(name, run, scores), counts)])
    header = ["Conversation", "Run", "Minutes", "Onsets", "Exchange min", "Yields"]
    header += [measure.heading(Place.CONVERSATIONS) for measure in dense + at_events]
    first_event = len(header) - len(at_events)
    panels = [range(first_event), [0, 1, *range(first_event, len(header))]]
    return Table("conversations", "By conversation", header, rows, _about_aim(runs), panels, keys=2)

"""Runs and comparisons as text for the terminal."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from egocache import counted
from egocache.terminal.text import printable
from egocache.terminal.wording import some_of
from heads.comparison import Comparison
from heads.labels.events import DEFAULT_RECALL
from heads.labels.targets import CLASSES
from heads.reporting import differences, score_tables, verdicts
from heads.reporting.overview import by_epoch, run_info
from heads.reporting.table import TEXT_WIDTH, Cell, Number, Table, as_text, number
from heads.runs.caveats import caveats, counterfactual_of, marked, names_of, scored_part
from heads.runs.folder import short_name
from heads.runs.run import Run
from heads.scores.measure import Kind, Measure, Place
from heads.scores.measures import FALSE_ENTRIES, measure_named

LEARNING = {"loss": ("Training loss", 4), "dev_mean_map": ("Dev mean mAP", 1)}  # each with its name and digits
BRIEF_EPOCHS = 7
LABEL_WIDTH = 11  # in `heads info`
NOT_RECORDED = "not recorded by the release that wrote this run"


def describe_briefly(run: Run) -> str:
    """The main scores and a verdict, short enough that `heads fit` prints at most 25 lines in all."""
    info = run_info(run)
    rest = f"For every score, run: heads eval {shlex.quote(short_name(run.path))}"
    verdict = textwrap.fill(f"Verdict: {info['verdict']}", TEXT_WIDTH)
    return "\n".join([as_text(_main_scores(run, info)), *_learning(run), "", verdict, *info["caveats"], rest])


def _learning(run: Run) -> list[str]:
    """The loss and the dev score, as the mean over the heads, at a few evenly spaced epochs."""
    lines = []
    for key, (name, digits) in LEARNING.items():
        values = by_epoch(run, key)
        if np.isfinite(values).any():
            shown = np.unique(np.linspace(0, len(values) - 1, BRIEF_EPOCHS).round().astype(int))
            cells = (f"{epoch + 1}: {values[epoch].mean():.{digits}f}" for epoch in shown)
            lines.append(f"{name} by epoch".ljust(24) + "".join(cell.rjust(12) for cell in cells))
    return lines


def _main_scores(run: Run, info: Mapping[str, Any]) -> Table:
    counts = info["counts"]
    pauses_lead = bool(counts) and verdicts.pauses_lead(counts)
    rows = []
    for name, score in info["scores"].items():
        if not (pauses_lead and name == FALSE_ENTRIES.name):
            rows.append(_score_row(run, measure_named(name), score))

    sentences = ["The prior is a constant forecast."]
    if counts:
        sentences.append("The controls are simple rules; all but random read past speech labels.")
        if not pauses_lead:
            sentences.append("A false entry is starting while others talk to each other.")
        source = run.metrics["events"]["thresholds_from"]
        if source:
            sentences.append(f"Thresholds aim at {DEFAULT_RECALL}% onset recall {score_tables.CHOSEN_ON[source]}.")
        else:
            sentences.append(score_tables.NO_THRESHOLDS)
        sentences.append("Pause AUC is for who speaks next after a silence; brackets hold its 95% interval.")
    header = ["", "This run", "Prior", "Best control", ""]
    return Table("main", _heading(run), header, rows, " ".join(sentences))


def _score_row(run: Run, measure: Measure, score: Mapping[str, Any]) -> list[Cell]:
    minutes = score_tables.minutes_behind(measure, score_tables.counts_of(run))
    if measure.kind is Kind.PAUSES:
        value = score_tables.pause_cell(run.metrics["pauses"], measure)
    else:
        value = number(score["mean"], 1, score["std"], minutes)
    prior = _beside(score, "prior", minutes)
    control = _beside(score, "control", minutes)
    control_name = f"({score['control_name']})" if isinstance(control, Number) and control.shown else ""
    return [measure.heading(Place.SUMMARY), value, prior, control, control_name]


def _beside(score: Mapping[str, Any], column: str, minutes: float | None) -> Cell:
    return number(score[column], minutes=minutes) if column in score else ""


def _heading(run: Run) -> str:
    settings = run.settings
    parts = [marked(settings.fusion, run)]
    if settings.hold:
        parts.append("held")
    change = counterfactual_of(run)
    if change:
        parts.append(str(change))
    parts.append(f"scored on {scored_part(run)}: {counted(run.metrics['pairs'][0], 'cutoff')}")
    if len(settings.seeds) > 1:
        parts.append(f"mean +/- SD of {len(settings.seeds)} seeds")
    elif not settings.row.outside:
        parts.append("1 seed")
    return ", ".join(parts)


def describe_info(run: Run) -> str:
    """What `run_info` holds, as labelled lines."""
    lines = []
    for label, text in _facts(run):
        if label in ("Run", "Command"):  # these stay on one line, so that they can be copied
            parts = [printable(text)]
        else:
            parts = textwrap.wrap(printable(text), TEXT_WIDTH - LABEL_WIDTH)
        for place, part in enumerate(parts):
            margin = label if place == 0 else ""
            lines.append(margin.ljust(LABEL_WIDTH) + part)
    return "\n".join([*lines, "", describe_briefly(run)])


def _facts(run: Run) -> Iterator[tuple[str, str]]:
    info = run_info(run)
    yield "Run", info["path"]
    for label, words in info["about"].items():
        yield printable(label), words
    size = "" if run.settings.row.outside else f", with {counted(info['parameters'], 'trainable parameter')}"
    yield "Model", f"{info['fusion']}{size}. {info['description']}"
    if info["code"]:
        yield "Code", f"SHA-256 {info['code']}"
    if info["tuning"]:
        yield "LoRA", _listed(info["tuning"])
    for name, stream in info["features"].items():
        yield "Features", f"{name} ({_stream(**stream)})"
    if not info["features"]:
        yield "Features", "none"
    uses = [
        f"{use.replace('_', ' ')} {counted(count, 'recording')}" for use, count in info["recordings"].items() if count
    ]
    yield "Data", f"{info['dataset']}: {', '.join(uses)}"
    if info["trained_hours"]:
        yield "Hours", f"trained on {info['trained_hours']:.3g} of this cache"
    for other in info["learnt_from"]:
        yield other["option"].capitalize(), f"{other['name']}: trained on {counted(other['trained_on'], 'recording')}"
    yield "Settings", _listed(info["settings"])
    no_command = "a Python call, not the heads command" if info["created"] else NOT_RECORDED
    yield "Command", info["command"] or no_command
    yield "Date", info["created"] or NOT_RECORDED
    yield "Made with", f"egocache {info['egocache']} on {info['device']}" if info["egocache"] else NOT_RECORDED
    if not info["counts"]:
        yield "Events", NOT_RECORDED


def _stream(id: str, model: Mapping[str, Any] | None, settings: Mapping[str, Any] | None) -> str:
    if model is None or settings is None:
        return f"id {id[:8]}; its model was {NOT_RECORDED}"
    if "columns" in settings:
        return f"id {id[:8]}, from tables with the columns {some_of(map(str, settings['columns']))}"
    # A user's query is worth showing, but the other long values are hashes and fixed descriptions.
    short = {key: value for key, value in settings.items() if len(str(value)) <= 16 or key == "query"}
    origin = f"code {str(settings['code'])[:8]}" if "code" in settings else f"weights from {model['source']}"
    return f"id {id[:8]}, from {model['backbone']} with {origin}; {_listed(short)}"


def _listed(settings: Mapping[str, Any]) -> str:
    pairs = []
    for key, value in settings.items():
        written = ",".join(map(str, value)) if isinstance(value, tuple) else value
        if written not in (None, ""):
            pairs.append(f"{key}={written}")
    return " ".join(pairs)


def describe_run(run: Run) -> str:
    """Every score of one run, for `heads eval`."""
    named = {marked(names_of([run])[0], run): run}
    tables = [_horizon_table(run), score_tables.dense_table(named)]
    events = run.metrics.get("events")
    if events:
        tables += [
            score_tables.entry_table(named),
            score_tables.yield_table(named),
            score_tables.pause_table(named),
            score_tables.further_table(named),
            score_tables.count_table(events["counts"], events["excluded"]),
            score_tables.conversation_table(named),
        ]
    if run.learning_curve:
        tables.append(_epoch_table(run))
    return _joined(tables, caveats([run]))


def _joined(tables: Sequence[Table], paragraphs: Sequence[str]) -> str:
    """A table without rows is left out."""
    return "\n\n".join([*(as_text(table) for table in tables if table.rows), *paragraphs])


def _horizon_table(run: Run) -> Table:
    metrics = run.metrics
    rows: list[list[Cell]] = []
    for name in CLASSES:
        rows.append([name, *map(number, metrics["ap"][name]), number(metrics["share"][name][0])])
    rows.append(["mAP", *map(number, metrics["map"]), ""])
    header = ["Horizon (s)", *map(str, metrics["horizons"]), "Share"]
    note = "AP is in percent. The share is the percent of cutoffs with that class, which is the AP of a constant score."
    return Table("horizons", _heading(run), header, rows, note)


def _epoch_table(run: Run) -> Table:
    losses, dev_scores = (by_epoch(run, key).mean(1) for key in LEARNING)
    rows = []
    for epoch, (loss, dev) in enumerate(zip(losses, dev_scores, strict=True), 1):
        rows.append([Number(epoch, 0), number(loss, 4), number(dev, 2)])
    return Table("epochs", "By epoch", ["Epoch", *(name for name, _ in LEARNING.values())], rows)


def describe_runs(runs: score_tables.Runs) -> str:
    named = {marked(name, run): run for name, run in runs.items()}
    tables = [score_tables.main_table(named), score_tables.pause_table(named), score_tables.further_table(named)]
    return _joined(tables, caveats(runs.values()))


def describe_comparison(runs: Sequence[Run], comparison: Comparison) -> str:
    a, b = map(marked, names_of(runs), runs)
    counts = score_tables.count_table(comparison.counts, comparison.excluded)
    verdict = differences.verdict(comparison)
    answer = f"{verdicts.question(comparison.measures, comparison.counts)} {verdict[0].upper()}{verdict[1:]}."
    return _joined([differences.one_pair_table(a, b, comparison), counts], [answer, *caveats(runs)])

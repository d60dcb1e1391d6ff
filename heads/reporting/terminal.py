"""Runs and comparisons as text for the terminal."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from egocache import counted
from egocache.terminal.text import printable
from heads.comparison import Comparison
from heads.labels.events import DEFAULT_RECALL
from heads.labels.pauses import PAUSE_MEASURES
from heads.labels.targets import CLASSES
from heads.reporting import differences, score_tables, verdicts
from heads.reporting.overview import by_epoch, run_info
from heads.reporting.table import TEXT_WIDTH, Cell, Number, Table, as_text, number
from heads.runs.caveats import caveats, counterfactual_of, marked, names_of, scored_part
from heads.runs.run import Run
from heads.scores.measures import MEASURES

MAIN_SCORES = {
    "map_0.2": "mAP at 0.2 s (%)",
    "wearer_ap_0.2": "Wearer AP at 0.2 s (%)",
    "mean_map": "Mean mAP, 0.2 to 2 s (%)",
    "onset_ap": "Onset AP (%)",
    f"false_entries_{DEFAULT_RECALL}": "False entries a minute",
    f"false_entries_in_silence_{DEFAULT_RECALL}": "Entries a minute in any silence",
    f"onset_recall_{DEFAULT_RECALL}": "Onset recall (%)",
    **{measure: f"{name} (%)" for measure, name in PAUSE_MEASURES.items()},
}
LEARNING = {"loss": ("Training loss", 4), "dev_mean_map": ("Dev mean mAP", 1)}  # each with its name and digits
BRIEF_EPOCHS = 7
NOT_RECORDED = "not recorded by the release that wrote this run"


def describe_briefly(run: Run) -> str:
    """The main scores and a verdict, short enough that `heads fit` prints at most 25 lines in all."""
    info = run_info(run)
    rest = f"For every score, run: heads eval {shlex.quote(str(run.path))}"
    verdict = textwrap.fill(f"Verdict: {info['verdict']}", TEXT_WIDTH)
    return "\n".join([as_text(_main_scores(run, info)), *_learning(run), "", verdict, *info["caveats"], rest])


def _learning(run: Run) -> list[str]:
    """The loss and the dev score, as the mean over the heads, at a few evenly spaced epochs."""
    lines = []
    for key, (name, digits) in LEARNING.items():
        if np.isfinite(values := by_epoch(run, key)).any():
            shown = np.unique(np.linspace(0, len(values) - 1, BRIEF_EPOCHS).round().astype(int))
            cells = (f"{epoch + 1}: {values[epoch].mean():.{digits}f}" for epoch in shown)
            lines.append(f"{name} by epoch".ljust(24) + "".join(cell.rjust(12) for cell in cells))
    return lines


def _main_scores(run: Run, info: Mapping[str, Any]) -> Table:
    rows: list[list[Cell]] = []
    pauses_lead = info["counts"] and verdicts.pauses_lead(info["counts"])
    for measure, score in info["scores"].items():
        if pauses_lead and measure == verdicts.FALSE_ENTRIES:
            continue
        over = MEASURES[measure].rate_over
        minutes = info["counts"][over] if over else None
        own, prior, control = (
            number(score[key], 1, score["std"] if key == "mean" else None, minutes) if key in score else ""
            for key in ("mean", "prior", "control")
        )
        if measure in PAUSE_MEASURES:
            own = score_tables.pause_cell(run.metrics["pauses"], measure)
        name = f"({score['control_name']})" if isinstance(control, Number) and control.shown else ""
        rows.append([MAIN_SCORES[measure], own, prior, control, name])
    note = "The prior is a constant forecast."
    if info["counts"]:
        note += " The controls are simple rules; all but random read past speech labels."
        note += " A false entry is starting while others talk to each other." * (not pauses_lead)
        if source := run.metrics["events"]["thresholds_from"]:
            note += f" Thresholds aim at {DEFAULT_RECALL}% onset recall {score_tables.CHOSEN_ON[source]}."
        else:
            note += f" {score_tables.NO_THRESHOLDS}"
        note += " Pause AUC is for who speaks next after a silence; brackets hold its 95% interval."
    return Table("main", _heading(run), ["", "This run", "Prior", "Best control", ""], rows, note)


def _heading(run: Run) -> str:
    settings, change = run.settings, counterfactual_of(run)
    seeds = f", mean +/- SD of {len(settings.seeds)} seeds" if settings.seeds[1:] else ", 1 seed"
    seeds = "" if settings.row.outside and not settings.seeds[1:] else seeds
    return (
        f"{marked(settings.fusion, run)}{', held' * settings.hold}{f', {change}' if change else ''}, "
        f"scored on {scored_part(run)}: {counted(run.metrics['pairs'][0], 'cutoff')}{seeds}"
    )


def describe_info(run: Run) -> str:
    """What `run_info` holds, as labelled lines."""
    info = run_info(run)
    uses = (f"{use.replace('_', ' ')} {counted(n, 'recording')}" for use, n in info["recordings"].items() if n)
    made_by = "a Python call, not the heads command" if info["created"] else NOT_RECORDED
    size = f", with {counted(info['parameters'], 'trainable parameter')}" * (not run.settings.row.outside)
    facts = [
        ("Run", info["path"]),
        ("Model", f"{info['fusion']}{size}. {info['description']}"),
        *([("Code", f"SHA-256 {info['code']}")] if info["code"] else []),
        *([("LoRA", _listed(info["tuning"]))] if info["tuning"] else []),
        *(("Features", f"{name} ({_stream(**stream)})") for name, stream in info["features"].items()),
        *([] if info["features"] else [("Features", "none")]),
        ("Data", f"{info['dataset']}: {', '.join(uses)}"),
        ("Settings", _listed(info["settings"])),
        ("Command", info["command"] or made_by),
        ("Date", info["created"] or NOT_RECORDED),
        ("Made with", f"egocache {info['egocache']} on {info['device']}" if info["egocache"] else NOT_RECORDED),
        *([] if info["counts"] else [("Events", NOT_RECORDED)]),
    ]
    lines = []
    for label, text in facts:
        # A path or a command stays on one line, so that it can be copied.
        parts = [printable(text)] if label in ("Run", "Command") else textwrap.wrap(printable(text), TEXT_WIDTH - 11)
        lines += [f"{'' if place else label:11}{part}" for place, part in enumerate(parts)]
    return "\n".join([*lines, "", describe_briefly(run)])


def _stream(id: str, model: Mapping[str, Any] | None, settings: Mapping[str, Any] | None) -> str:
    if model is None or settings is None:
        return f"id {id[:8]}; its model was {NOT_RECORDED}"
    # A user's query is worth showing, but the other long values are hashes and fixed descriptions.
    short = {key: value for key, value in settings.items() if len(str(value)) <= 16 or key == "query"}
    origin = f"code {str(settings['code'])[:8]}" if "code" in settings else f"weights from {model['source']}"
    return f"id {id[:8]}, from {model['backbone']} with {origin}; {_listed(short)}"


def _listed(settings: Mapping[str, Any]) -> str:
    values = {key: ",".join(map(str, own)) if isinstance(own, tuple) else own for key, own in settings.items()}
    return " ".join(f"{key}={value}" for key, value in values.items() if value not in (None, ""))


def describe_run(run: Run) -> str:
    """Every score of one run, for `heads eval`."""
    metrics, named = run.metrics, {marked(names_of([run])[0], run): run}
    curves = {name: [*metrics["ap"][name], metrics["share"][name][0]] for name in CLASSES}
    rows: list[list[Cell]] = [[name, *map(number, values)] for name, values in curves.items()]
    rows.append(["mAP", *map(number, metrics["map"]), ""])
    note = "AP is in percent. The share is the percent of cutoffs with that class, which is the AP of a constant score."
    header = ["Horizon (s)", *map(str, metrics["horizons"]), "Share"]
    tables = [Table("horizons", _heading(run), header, rows, note), score_tables.dense_table(named)]
    if events := metrics.get("events"):
        tables += [score_tables.entry_table(named), score_tables.yield_table(named), score_tables.pause_table(named)]
        tables += [score_tables.count_table(events["counts"], events["excluded"])]
        tables += [score_tables.conversation_table(named)]
    if run.learning_curve:
        means = zip(*(by_epoch(run, key).mean(1) for key in LEARNING), strict=True)
        rows = [[Number(epoch, 0), number(loss, 4), number(dev, 2)] for epoch, (loss, dev) in enumerate(means, 1)]
        tables.append(Table("epochs", "By epoch", ["Epoch", *(name for name, _ in LEARNING.values())], rows))
    return "\n\n".join([*map(as_text, tables), *caveats([run])])


def describe_runs(runs: score_tables.Runs) -> str:
    named = {marked(name, run): run for name, run in runs.items()}
    tables = score_tables.main_table(named), score_tables.pause_table(named)
    return "\n\n".join([*map(as_text, tables), *caveats(runs.values())])


def describe_comparison(runs: Sequence[Run], comparison: Comparison) -> str:
    a, b = map(marked, names_of(runs), runs)
    counts = score_tables.count_table(comparison.counts, comparison.excluded)
    verdict = differences.verdict(comparison)
    answer = f"{verdicts.question(comparison.counts)} {verdict[0].upper()}{verdict[1:]}."
    return "\n\n".join([as_text(differences.one_pair_table(a, b, comparison)), as_text(counts), answer, *caveats(runs)])

"""Runs and comparisons as text."""

from collections.abc import Sequence

from heads.comparison import Comparison
from heads.labels.targets import CLASSES
from heads.reporting import differences, scores
from heads.reporting.table import Table, as_text
from heads.runs.caveats import caveats, counterfactual_of, marked, names_of, scored_part
from heads.runs.folder import Run
from heads.scores.metrics import DESCRIPTIVE


def describe_run(run: Run, in_full: bool = False) -> str:
    """The events are shown where it was calibrated, or `in_full`."""
    parts = [_dense(run)]
    if "events" in run.metrics and (in_full or run.thresholds):
        parts += map(as_text, _event_tables(run, in_full))
    return "\n\n".join([*parts, *caveats([run])])


def _event_tables(run: Run, in_full: bool) -> list[Table]:
    named, events = {marked(names_of([run])[0], run): run}, run.metrics["events"]
    prefixes = ("",) * bool(run.thresholds) + (DESCRIPTIVE,) * in_full
    tables = [*(scores.entry_table(named, prefix) for prefix in prefixes), scores.yield_table(named, prefixes)]
    tables.append(scores.count_table(events["counts"], events["excluded"]))
    return tables + [scores.conversation_table(named)] * in_full


def _dense(run: Run) -> str:
    metrics, settings, change = run.metrics, run.settings, counterfactual_of(run)
    rows = {name: metrics["ap"][name] for name in CLASSES} | {"mAP": metrics["map"]}
    shares = {name: f"{metrics['share'][name][0]:8.1f}" for name in CLASSES}
    spread = "" if metrics["mean_map_std"] is None else f" +/- {metrics['mean_map_std']:.2f} (SD over seeds)"
    lines = [
        f"{marked(settings.fusion, run)}{', held' * settings.hold}{f', {change}' if change else ''}: "
        f"AP in percent on {scored_part(run)}, "
        f"{metrics['pairs'][0]:,} cutoffs, {len(settings.seeds)} seed(s), {run.parameters:,} parameters",
        f"{'horizon (s)':12}{_cells(metrics['horizons'])}   share",
        *(f"{name:12}{_cells(values)}{shares.get(name, '')}" for name, values in rows.items()),
        f"mean mAP {metrics['mean_map']:.2f}{spread}",
    ]
    if "events" in metrics:
        onset, offset = (_cells([metrics["events"]["mean"][f"{kind}_ap"]]).strip() for kind in ("onset", "offset"))
        lines.append(f"wearer onset AP {onset}, offset AP {offset}")
    return "\n".join(lines)


def _cells(values: Sequence[float | None]) -> str:
    return "".join(f"{'-':>6}" if value is None else f"{value:6.1f}" for value in values)


def describe_runs(runs: scores.Runs) -> str:
    table = scores.main_table({marked(name, run): run for name, run in runs.items()})
    return "\n\n".join([as_text(table), *caveats(runs.values())])


def describe_comparison(a: Run, b: Run, comparison: Comparison) -> str:
    first, second = map(marked, names_of([a, b]), (a, b))
    tables = differences.one_pair_table(first, second, comparison)
    counts = scores.count_table(comparison.counts, comparison.excluded)
    answer = f"Does B interrupt less? {differences.verdict(comparison).capitalize()}."
    return "\n\n".join([as_text(tables), as_text(counts), answer, *caveats([a, b])])

"""A run's scores as a table for the terminal."""

from collections.abc import Sequence

from heads.runs import Run
from heads.targets import CLASSES


def tabulate(run: Run) -> str:
    metrics, settings = run.metrics, run.settings
    rows = {name: metrics["ap"][name] for name in CLASSES} | {"mAP": metrics["map"]}
    shares = {name: f"{metrics['share'][name][0]:8.1f}" for name in CLASSES}
    lines = [
        f"{settings.fusion}{', held' * settings.hold}: AP in percent on {settings.eval}, "
        f"{metrics['pairs'][0]:,} cutoffs, {len(settings.seeds)} seed(s), {run.parameters:,} parameters",
        f"{'horizon (s)':12}{_cells(metrics['horizons'])}   share",
        *(f"{name:12}{_cells(values)}{shares.get(name, '')}" for name, values in rows.items()),
    ]
    spread = "" if metrics["mean_map_std"] is None else f" +/- {metrics['mean_map_std']:.2f} (SD over seeds)"
    lines.append(f"mean mAP {metrics['mean_map']:.2f}{spread}")
    if causes := ["RANDOM WEIGHTS"] * run.random_weights + ["SYNTHETIC DATA"] * run.synthetic:
        lines.append(f"{' and '.join(causes)}: these scores show that the pipeline works. They are not accuracy.")
    return "\n".join(lines)


def _cells(values: Sequence[float | None]) -> str:
    return "".join(f"{'-':>6}" if value is None else f"{value:6.1f}" for value in values)

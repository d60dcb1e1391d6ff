"""The warnings and labels that go with a run's scores wherever they are shown."""

from collections.abc import Iterable, Sequence

from heads.batches.counterfactuals import KINDS, Counterfactual
from heads.labels.castings import SAME_FEATURES
from heads.runs.checks import damaged
from heads.runs.folder import RUN_FILE, Run, record_of


def caveats(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(caveat for run in runs for caveat in _of_one(run)))


def _of_one(run: Run) -> list[str]:
    record, found = record_of(run), []
    if causes := ["RANDOM WEIGHTS"] * run.random_weights + ["SYNTHETIC DATA"] * run.synthetic:
        found.append(f"{' and '.join(causes)}: these scores show that the pipeline works. They are not accuracy.")
    if not run.deployable:
        found.append(f"NOT DEPLOYABLE: {run.settings.fusion} is a probe that is given past labels.")
    if run.settings.row.outside:
        found.append("NOT CHECKED FOR CAUSALITY: another program made these predictions, and may have used the future.")
    if run.settings.wearer == "each":
        found.append("Every speaker is the wearer in turn, so the minutes and events count a recording once for each.")
        found += [SAME_FEATURES] * bool(run.settings.arrays)
    if counterfactual_of(run):
        found.append("COUNTERFACTUAL: local vision was changed after training. The global state keeps its true video.")
    seen = (record.get("evaluation") or {}).get("seen", {})
    if seen.get("trained_on"):
        found.append(f"NOT HELD OUT: {seen['trained_on']} of the scored recordings were trained on.")
    if seen.get("calibrated_on") or set(record.get("calibrated_on", ())) & set(record["scored_on"]):
        found.append("The frozen thresholds were chosen on recordings that are scored here.")
    return found


def counterfactual_of(run: Run) -> Counterfactual | None:
    change = (record_of(run).get("evaluation") or {}).get("counterfactual")
    if change and change["kind"] not in KINDS:
        raise damaged(run.path / RUN_FILE, f"this egocache has no counterfactual {change['kind']!r}")
    return Counterfactual(change["kind"], change["amount"]) if change else None


def marked(name: str, run: Run) -> str:
    """The name for a row of a table. It carries its own warning, since a row may be copied without the rest."""
    return name + " (not deployable)" * (not run.deployable) + " (causality not checked)" * run.settings.row.outside


def scored_part(run: Run) -> str:
    if evaluation := record_of(run).get("evaluation"):
        return "all splits" if evaluation["split"] == "all" else evaluation["split"]
    return f"{run.settings.folds} folds of train and dev" if run.settings.folds else run.settings.eval


def names_of(runs: Sequence[Run]) -> list[str]:
    """The folders' names, with the parent's name if that is needed to tell them apart. Whole paths stay private."""
    paths = [run.path.resolve() for run in runs]
    for depth in (1, 2):
        if len(set(names := ["/".join(path.parts[-depth:]) for path in paths])) == len(runs):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, 1)]

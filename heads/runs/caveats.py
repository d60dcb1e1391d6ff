"""The warnings and labels that go with a run's scores wherever they are shown."""

from collections.abc import Iterable, Iterator, Sequence

from egocache import counted
from egocache.terminal.wording import listed
from heads.batches.corpus import NO_FACES
from heads.batches.counterfactuals import KINDS, Counterfactual
from heads.labels.castings import SAME_FEATURES
from heads.runs.checks import damaged
from heads.runs.folder import RUN_FILE, record_of
from heads.runs.held_out import has_unlisted_adapter, is_held_out, leaks_of, shared_groups_of
from heads.runs.inputs import inputs_of, other_inputs
from heads.runs.run import Run
from heads.runs.streams import is_causality_checked

MAKERS_SHOWN, MAKER_LENGTH = 3, 160
OF_DATASET = {"ami": "AMI is not first-person."}


def caveats(runs: Iterable[Run]) -> list[str]:
    runs = list(runs)
    probes = list(dict.fromkeys(str(run.settings.fusion) for run in runs if not run.deployable))
    return list(dict.fromkeys(caveat for run in runs for caveat in _of_one(run, probes)))


def _of_one(run: Run, probes: Sequence[str]) -> list[str]:
    """`probes` are all the fusions that read labels among the runs, which share one sentence."""
    record, found = record_of(run), []
    if causes := ["RANDOM WEIGHTS"] * run.random_weights + ["SYNTHETIC DATA"] * run.synthetic:
        found.append(f"{' and '.join(causes)}: these scores show that the pipeline works. They are not accuracy.")
    found += _about_leaks(run)
    found += about_labels([run])
    if makers := record.get("boxes_by"):
        found.append(f"DETECTED BOXES: the head reads tracks that are not tied to speakers, by {_quoted(makers)}.")
    if record.get("no_faces"):
        found.append(f"NO FACES: {NO_FACES}.")
    if not run.deployable:
        what = "are probes that are" if probes[1:] else "is a probe that is"
        found.append(f"NOT DEPLOYABLE: {listed(probes)} {what} given past labels.")
    if run.settings.row.outside:
        found.append("NOT CHECKED FOR CAUSALITY: another program made these predictions, and may have used the future.")
    elif not is_causality_checked(record):
        found.append(
            "NOT CHECKED FOR CAUSALITY: an earlier release made these features, and didn't check that their "
            "encoder takes each window alone. Extract them again."
        )
    if run.settings.wearer == "each":
        found.append("Every speaker is the wearer in turn, so the minutes and events count a recording once for each.")
        found += [SAME_FEATURES] * bool(run.settings.arrays)
    if record["dataset"] in OF_DATASET:
        found.append(OF_DATASET[record["dataset"]])
    if "trained_inputs" in record and (differences := list(other_inputs(record["trained_inputs"], inputs_of(run)))):
        found.append(f"OTHER INPUTS: {', and '.join(differences)}.")
    if (record.get("evaluation") or {}).get("unverified_code"):
        found.append("UNVERIFIED CODE: the fitted run doesn't record what its head returns, so this may be other code.")
    if counterfactual_of(run):
        found.append("COUNTERFACTUAL: local vision was changed after training. The global state keeps its true video.")
    return found


def _about_leaks(run: Run) -> Iterator[str]:
    if leaks := leaks_of(run):
        pair = f"{_quoted([leaks[0].first])} and {_quoted([leaks[0].second])}"
        yield (
            f"NOT HELD OUT: this run has the same media or group on both sides, as in {pair}, so its scores are too "
            "good. Fit it again."
        )
    if seen := (record_of(run).get("evaluation") or {}).get("seen", {}).get("trained_on"):
        yield f"NOT HELD OUT: {seen} of the scored recordings were trained on, or share a file or a group with one."
    if groups := sorted(shared_groups_of(run)):
        count = counted(len(groups), "group")
        yield f"SHARED SOURCE: the published split puts {count} on both sides: {_quoted(groups)}."
    if has_unlisted_adapter(run):
        yield "MAY NOT BE HELD OUT: the adapter doesn't list its training data, which may hold the scored recordings."


def about_labels(runs: Iterable[Run]) -> list[str]:
    makers = sorted({maker for run in runs for maker in run.labels_by})
    text = f"MACHINE-MADE LABELS: speech was labelled by {_quoted(makers)}, so the scores and events carry its errors."
    return [text] * bool(makers)


def _quoted(makers: Sequence[str]) -> str:
    """A stranger may have written these, and they reach terminals and spreadsheets, which start a cell at a `;`."""
    plain = ("".join(filter(str.isprintable, each)).replace('"', "'").replace(";", ",") for each in makers)
    shown = [f'"{each[:MAKER_LENGTH]}{"..." * (len(each) > MAKER_LENGTH)}"' for each in plain]
    return ", ".join(shown[:MAKERS_SHOWN]) + f" and {len(shown) - MAKERS_SHOWN} more" * (len(shown) > MAKERS_SHOWN)


def counterfactual_of(run: Run) -> Counterfactual | None:
    change = (record_of(run).get("evaluation") or {}).get("counterfactual")
    if change and change["kind"] not in KINDS:
        raise damaged(run.path / RUN_FILE, f"this egocache has no counterfactual {change['kind']!r}")
    return Counterfactual(change["kind"], change["amount"]) if change else None


def marked(name: str, run: Run) -> str:
    """The name for a row of a table. It carries its own warning, since a row may be copied without the rest."""
    faults = {
        "not deployable": not run.deployable,
        "causality not checked": not is_causality_checked(record_of(run)),
        "not held out": not is_held_out(run),
        "may not be held out": has_unlisted_adapter(run),
    }
    return name + "".join(f" ({fault})" for fault in faults if faults[fault])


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

"""The warnings and labels that go with a run's scores wherever they are shown."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from egocache import counted
from egocache.constants import SIGNALS
from egocache.terminal.text import printable
from egocache.terminal.wording import listed
from heads.batches.corpus import NO_FACES
from heads.batches.counterfactuals import COUNTERFACTUALS, Counterfactual
from heads.labels.castings import SAME_FEATURES
from heads.runs.consistency import damaged
from heads.runs.folder import RUN_FILE
from heads.runs.input_changes import other_inputs, use_of_other_media
from heads.runs.run import Run
from heads.runs.train_overlap import has_unlisted_adapter, is_held_out, leaks_of

NAMES_QUOTED = 3
QUOTE_LENGTH = 160
OF_DATASET = {"ami": "AMI is not first-person."}


def caveats(runs: Iterable[Run], names: Collection[str] = ()) -> list[str]:
    """The warnings of all the runs, each given once. `names` are those of their rows, by default their folders'."""
    runs = list(runs)
    # The fusions that read labels share one sentence.
    probes = list(dict.fromkeys(str(run.settings.fusion) for run in runs if not run.deployable))
    found = about_stand_ins(runs)
    for run in runs:
        found += _about_leaks(run)
        found += about_labels([run])
        found += _about_boxes(run)
        found += _about_causality(run, probes)
        found += about_the_data(run)
        found += _about_the_evaluation(run)
    found += _about_other_media(runs, names)
    return list(dict.fromkeys(found))


def about_stand_ins(runs: Collection[Run]) -> list[str]:
    """One warning for all the runs, if any has random weights or synthetic data."""
    causes = []
    if any(run.random_weights for run in runs):
        causes.append("RANDOM WEIGHTS")
    if any(run.synthetic for run in runs):
        causes.append("SYNTHETIC DATA")
    if not causes:
        return []
    return [f"{' and '.join(causes)}: these scores show that the pipeline works. They are not accuracy."]


def _about_leaks(run: Run) -> Iterator[str]:
    leaks = leaks_of(run)
    if leaks:
        pair = f"{_quoted([leaks[0].first])} and {_quoted([leaks[0].second])}"
        yield (
            f"NOT HELD OUT: this run has the same media or group on both sides, as in {pair}, "
            "so its scores are too good. Fit it again."
        )
    evaluation = run.record.evaluation
    if evaluation and evaluation.seen.trained_on:
        yield (
            f"NOT HELD OUT: {evaluation.seen.trained_on} of the scored recordings were trained on, "
            "or share a file or a group with one."
        )
    groups = sorted(set(run.record.shared_groups))
    if groups:
        count = counted(len(groups), "group")
        yield f"SHARED SOURCE: the published split puts {count} on both sides: {_quoted(groups)}."
    if has_unlisted_adapter(run):
        yield "MAY NOT BE HELD OUT: the adapter doesn't list its training data, which may hold the scored recordings."


def about_labels(runs: Iterable[Run]) -> list[str]:
    makers = sorted({maker for run in runs for maker in run.labels_by})
    if not makers:
        return []
    cause = f"speech was labelled by {_quoted(makers)}"
    return [f"MACHINE-MADE LABELS: {cause}, so the scores and events carry its errors."]


def _about_boxes(run: Run) -> Iterator[str]:
    if run.record.boxes_by:
        makers = _quoted(run.record.boxes_by)
        yield f"DETECTED BOXES: the head reads tracks that are not tied to speakers, by {makers}."
    if run.record.no_faces:
        yield f"NO FACES: {NO_FACES}."


def _about_causality(run: Run, probes: Sequence[str]) -> Iterator[str]:
    if not run.deployable:
        what = "are probes that are" if len(probes) > 1 else "is a probe that is"
        yield f"NOT DEPLOYABLE: {listed(probes)} {what} given past labels."
    if run.settings.row.outside:
        yield "NOT CHECKED FOR CAUSALITY: another program made these predictions, and may have used the future."
        return
    streams = [stream for stream in map(run.record.stream, run.streams) if stream]
    has_signals = any(stream.name == SIGNALS for stream in streams)
    if has_signals:
        yield "NOT CHECKED FOR CAUSALITY: another program made the signals, and may have used the future."
    others_checked = all(stream.causality_checked for stream in streams if stream.name != SIGNALS)
    if not (others_checked if has_signals else run.record.causality_checked):
        yield (
            "NOT CHECKED FOR CAUSALITY: an earlier release made these features, and didn't check "
            "that their encoder takes each window alone. Extract them again."
        )


def about_the_data(run: Run) -> Iterator[str]:
    if run.settings.wearer == "each":
        yield "Every speaker is the wearer in turn, so the minutes and events count a recording once for each."
        if run.settings.arrays:
            yield SAME_FEATURES
    voices = run.record.stream("audio") if run.settings.row.hears_voices else None
    if voices and voices.channels == 1:
        yield "ONE CHANNEL: the detector can't say who speaks, so the timing head is told only that someone does."
    is_fit_on_dev = run.settings.eval == "dev" and not run.record.evaluation
    if run.settings.detector_errors and is_fit_on_dev and not voices:
        yield "SIMULATED ERRORS: the labels that the head read on dev were given a detector's lag and mistakes."
    if run.record.dataset in OF_DATASET:
        yield OF_DATASET[run.record.dataset]


def _about_the_evaluation(run: Run) -> Iterator[str]:
    record = run.record
    if record.trained_inputs:
        inputs = record.inputs
        audio = record.stream("audio")
        if audio and audio.has_sides:  # its rows mean the same, whichever channels they came from
            inputs = inputs | {"heard": inputs["heard"] | {"audio": []}}
        differences = list(other_inputs(record.trained_inputs, inputs))
        if differences:
            yield f"OTHER INPUTS: {', and '.join(differences)}."
    if record.evaluation and record.evaluation.unverified_code:
        yield "UNVERIFIED CODE: the fitted run doesn't record what its head returns, so this may be other code."
    if counterfactual_of(run):
        yield "COUNTERFACTUAL: local vision was changed after training. The global state keeps its true video."


def _about_other_media(runs: Sequence[Run], shown: Collection[str]) -> Iterator[str]:
    """Runs that differ from the first in the media of a recording that both used."""
    if len(runs) < 2:
        return
    first, *others = runs
    baseline, *names = shown or names_of(runs)
    names_by_use: dict[str, list[str]] = {}
    for name, run in zip(names, others, strict=True):
        use = use_of_other_media(first, run)
        if use:
            names_by_use.setdefault(use, []).append(name)
    for use, differing in names_by_use.items():
        verb = "were" if len(differing) > 1 else "was"
        yield (
            f"OTHER MEDIA: {_quoted(differing)} {verb} {use} other media than {_quoted([baseline])}, with the same "
            "speech labels, so a difference may come from the media."
        )


def _quoted(names: Sequence[str]) -> str:
    shown = ", ".join(map(_in_quotes, names[:NAMES_QUOTED]))
    if len(names) > NAMES_QUOTED:
        shown += f" and {len(names) - NAMES_QUOTED} more"
    return shown


def _in_quotes(name: str) -> str:
    """A stranger may have written the name. It reaches spreadsheets, which start a cell at a `;`."""
    plain = printable(name, instead="").replace('"', "'").replace(";", ",")
    if len(plain) > QUOTE_LENGTH:
        plain = plain[:QUOTE_LENGTH] + "..."
    return f'"{plain}"'


def counterfactual_of(run: Run) -> Counterfactual | None:
    evaluation = run.record.evaluation
    if not (evaluation and evaluation.counterfactual):
        return None
    stored = evaluation.counterfactual
    if stored.kind not in COUNTERFACTUALS:
        raise damaged(run.path / RUN_FILE, f"this egocache has no counterfactual {stored.kind!r}")
    return Counterfactual(stored.kind, stored.amount)


def marked(name: str, run: Run) -> str:
    """The name for a table's row. It carries its warnings, since a row may be copied alone."""
    faults = {
        "not deployable": not run.deployable,
        "causality not checked": not run.record.causality_checked,
        "not held out": not is_held_out(run),
        "may not be held out": has_unlisted_adapter(run),
    }
    return name + "".join(f" ({fault})" for fault, applies in faults.items() if applies)


def scored_part(run: Run) -> str:
    evaluation = run.record.evaluation
    if evaluation:
        return "all splits" if evaluation.split == "all" else evaluation.split
    if run.settings.folds:
        return f"{run.settings.folds} folds of train and dev"
    return run.settings.eval


def names_of(runs: Sequence[Run]) -> list[str]:
    """The folders' names, with the parent's if that tells them apart. Whole paths stay private."""
    paths = [run.path.resolve() for run in runs]
    for depth in (1, 2):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(runs):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, 1)]

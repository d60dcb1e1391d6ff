"""The commands that train: `fit`, `tune` and `study`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import egocache
import heads
from egocache import EgocacheError
from egocache.constants import BACKBONE_NAMES, DATASET_NAMES, DTYPES
from egocache.terminal.command_line import pass_on, show
from heads import Execution, Settings, Tuning
from heads.commands import options as shared
from heads.commands.options import choice, parse_inputs, parse_seeds
from heads.commands.output import show_report, show_trained
from heads.fusions import FUSION_CHOICES
from heads.losses import LOSSES, describe_losses
from heads.settings import CHOICES
from heads.studies.recipes import shipped

Epochs = Annotated[int, Option(help="The number of passes over the training data. The last epoch is always kept.")]
GATE = "Add audio and vision to the global state through a gate that starts at zero."
Gated = Annotated[bool, Option("--gated", help=GATE)]
LearningRate = Annotated[float, Option(help="The peak learning rate, which is reached after a warm-up.")]


def fit(
    features: Annotated[Path, Option(help="The cache to train and score on, as written by `egocache extract`.")],
    fusion: Annotated[str, choice("The head to train: one of ours, or a class of your own.", FUSION_CHOICES)],
    out: Annotated[Path | None, Option(help="The folder for the run. The default is runs/CACHE-FUSION.")] = None,
    seeds: Annotated[str, Option(help="Train a head for each seed. A verdict needs at least two.")] = "0,1,2",
    epochs: Epochs = Settings.epochs,
    lr: LearningRate = Settings.lr,
    schedule: Annotated[
        str, choice("The learning rate's course: a warm-up and half a cosine, or constant.", CHOICES["schedule"])
    ] = Settings.schedule,
    batch_size: Annotated[int, Option(help="The number of cutoffs in each training step.")] = Settings.batch_size,
    layers: Annotated[
        int | None, Option(help="Read only the last N stored layers of the global stream. The default is all.")
    ] = None,
    hold: Annotated[
        bool, Option("--hold", help="Refresh the global stream only at the end of each 2-s block, not every 0.2 s.")
    ] = False,
    label_rule: shared.LabelRule = Settings.label_rule,
    wearer: shared.Wearer = Settings.wearer,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Keep dev out of training, and choose the entry and yield thresholds on it.")
    ] = False,
    split: Annotated[
        str,
        choice("The split to score. With dev, training skips dev and test is never read.", CHOICES["eval"], "--eval"),
    ] = Settings.eval,
    folds: Annotated[
        int | None, Option(help="Cross-validate with this many folds of train and dev, and never read test.")
    ] = None,
    audio_delay: Annotated[
        float, Option(help="Delay the audio stream by this many seconds, to test how much its timing matters.")
    ] = Settings.audio_delay,
    history: Annotated[
        float | None, Option(help="The seconds of the past that a head such as tracks reads at each cutoff.")
    ] = None,
    recurrent: Annotated[
        bool, Option("--recurrent", help="Give the head a state that it carries through each recording.")
    ] = False,
    span: Annotated[
        float | None, Option(help="The seconds of each stretch that --recurrent trains on. The default is usually 60.")
    ] = None,
    modality: Annotated[
        str, choice("The streams that an egospeak head reads.", CHOICES["modality"])
    ] = Settings.modality,
    gated: Gated = False,
    loss: Annotated[str, choice(describe_losses(), LOSSES)] = Settings.loss,
    asd_weight: Annotated[
        float, Option(help="The weight of an extra loss for detecting which visible person is speaking.")
    ] = Settings.asd_weight,
    audio_from: shared.AudioFrom = None,
    visual_from: shared.VisualFrom = None,
    with_: shared.With = None,
    also: Annotated[
        list[Path] | None, Option(help="Train on this other cache too, but never on its test. It may be repeated.")
    ] = None,
    init: Annotated[
        Path | None, Option(help="Start from the heads of this run. What it was trained on counts as seen.")
    ] = None,
    hours: Annotated[
        float | None, Option(help="Train on only this many recorded hours of --features. The default is all.")
    ] = None,
    detector_errors: Annotated[
        bool,
        Option("--detector-errors", help="Give a timing head's labels a detector's lag and mistakes, except on test."),
    ] = False,
    device: shared.Device = None,
    memory: shared.Memory = Execution.memory,
    as_json: shared.Json = False,
) -> None:
    """Train a head on a cache, score it, and print its main scores beside the prior and the best control."""
    settings = pass_on(locals(), Settings, seeds=parse_seeds(seeds), eval=split)
    execution = pass_on(locals(), Execution)
    run = pass_on(locals(), heads.fit, settings=settings, with_=with_ or (), also=also or (), execution=execution)
    show_trained(as_json, run, f"Wrote {run.path}")


def tune(
    run: Annotated[Path, Argument(help="The run of `heads fit` to start from. Its head, targets and loss carry over.")],
    features: Annotated[Path, Option(help="The cache that the run was fitted on.")],
    dataset: Annotated[
        str | None, choice("The dataset of the media. The default is the cache's.", DATASET_NAMES)
    ] = None,
    root: shared.Root = None,
    manifest: shared.Manifest = None,
    out: Annotated[
        Path | None, Option(help="The folder for the tuned run and its adapter. The default is runs/RUN-lora.")
    ] = None,
    cache: Annotated[
        Path | None, Option(help="The folder for the adapted features. The default is FEATURES-lora-ID.")
    ] = None,
    upper: Annotated[
        int | None, Option(help="Adapt only the last N layers of the language model. The default is all.")
    ] = None,
    fixed_head: Annotated[bool, Option("--fixed-head", help="Train only the adapter, and freeze the head.")] = False,
    rank: Annotated[int, Option(help="The rank of the LoRA adapter's matrices.")] = Tuning.rank,
    alpha: Annotated[float, Option(help="LoRA's alpha: each update is scaled by alpha / rank.")] = Tuning.alpha,
    epochs: Epochs = Tuning.epochs,
    lr: LearningRate = Tuning.lr,
    seed: shared.Seed = None,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Keep dev out of training and choose thresholds on it, as calibrated runs do.")
    ] = False,
    weights: shared.Weights = None,
    audio_from: shared.AudioFrom = None,
    visual_from: shared.VisualFrom = None,
    device: shared.Device = None,
    plain: shared.Plain = False,
    audit: shared.Audit = True,
    as_json: shared.Json = False,
) -> None:
    """Train a LoRA adapter on the language model, extract features with it, and score them. Run it again to resume."""
    from heads.runs.folder import ADAPTER_FOLDER

    if manifest is None and dataset is None:
        dataset = egocache.open_cache(features).dataset
        if "manifest" in dataset:
            raise EgocacheError(f"{features}: was made from a manifest, so give --manifest")
    tuning = pass_on(locals(), Tuning)
    execution = pass_on(locals(), Execution)
    inputs = parse_inputs(dataset, root, manifest)
    tuned = pass_on(locals(), heads.tune, inputs=inputs, tuning=tuning, execution=execution)

    adapter = tuned.path / ADAPTER_FOLDER
    adapted = cache or features.parent / str(tuned.record.adapted_cache)
    wrote = f"Wrote {tuned.path}. Its adapter is {adapter}, and its features are {adapted}"
    show_trained(as_json, tuned, wrote, adapter=adapter, adapted_cache=adapted)


def study(
    recipe: Annotated[str, Argument(help=f"A recipe's TOML file, or one that we ship: {', '.join(shipped())}.")],
    dataset: Annotated[str | None, choice("The dataset to study. The default is easycom.", DATASET_NAMES)] = None,
    root: shared.Root = None,
    manifest: shared.Manifest = None,
    features: Annotated[
        Path | None, Option(help="Fit every arm on this finished cache, in place of --dataset or --manifest.")
    ] = None,
    allow_code: Annotated[
        bool, Option("--allow-code", help="Run the Python code that the recipe names. Read that code first.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="The folder for the runs and the report. The default is studies/DATASET-RECIPE.")
    ] = None,
    caches: Annotated[Path, Option(help="The folder that holds the caches, which all studies share.")] = Path("caches"),
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and its disk space, and stop.")] = False,
    extract: Annotated[
        bool, Option(help="Extract missing features. With --no-extract, only finished caches are read, and no media.")
    ] = True,
    weights: Annotated[
        list[str] | None, Option(help="Load a model from a local checkpoint, as in qwen3b=FOLDER. It may be repeated.")
    ] = None,
    face_model: Annotated[
        Path | None,
        Option(help="A copy of the face detector's file, for arms that detect boxes, in place of a download."),
    ] = None,
    backbone: Annotated[str | None, choice("Override the recipe's backbone in every arm.", BACKBONE_NAMES)] = None,
    frame_tokens: Annotated[int | None, Option(help="Override the most tokens per video frame in every arm.")] = None,
    dtype: Annotated[str | None, choice("Override the backbone's precision in every arm.", DTYPES)] = None,
    channel: Annotated[str | None, Option(help="Override the audio channels in every arm, as in 2 or 1,2.")] = None,
    seeds: Annotated[str | None, Option(help="Override the recipe's seeds in every arm, as in 0,1,2.")] = None,
    epochs: Annotated[int | None, Option(help="Override the recipe's number of epochs in every arm.")] = None,
    wearer: Annotated[str | None, choice("Override whose speech every arm forecasts.", CHOICES["wearer"])] = None,
    device: shared.Device = None,
    memory: shared.Memory = Execution.memory,
    plain: shared.Plain = False,
    audit: shared.Audit = True,
    as_json: shared.Json = False,
) -> None:
    """Extract and fit every arm (one run each) of a recipe, then write a report. Run it again to resume."""
    from heads.reporting.overview import runs_info
    from heads.reporting.terminal import describe_runs

    folders = _parse_weights(weights or [])
    given = {
        "backbone": backbone,
        "frame_tokens": frame_tokens,
        "dtype": dtype,
        "channel": channel,
        "epochs": epochs,
        "seeds": None if seeds is None else parse_seeds(seeds),
        "wearer": wearer,
    }
    overrides = {key: value for key, value in given.items() if value is not None}
    inputs = None
    if dataset or root or manifest or not features:
        inputs = replace(parse_inputs(dataset, root, manifest), face_model=face_model)
    elif face_model:
        raise EgocacheError("--face-model can't go with --features, from which nothing is extracted")
    execution = pass_on(locals(), Execution)
    done = pass_on(locals(), heads.run_study, inputs=inputs, overrides=overrides, weights=folders, execution=execution)

    plan = {"tasks": [task._asdict() for task in done.tasks], "size": done.size}
    if done.report:
        show_report(as_json, done.report, plan | runs_info(done.runs), describe_runs(done.runs))
    else:
        show(as_json, plan, done.plan)


def _parse_weights(entries: list[str]) -> dict[str, Path]:
    folders = {}
    for entry in entries:
        if "=" not in entry:
            raise EgocacheError(f"--weights {entry}: name the model too, as in qwen3b={entry}")
        model, folder = entry.split("=", 1)
        folders[model] = Path(folder).expanduser()
    return folders

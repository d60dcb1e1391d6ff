"""fit, tune and study."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import egocache
import heads
from egocache import EgocacheError
from heads import Execution, Settings, Tuning
from heads.commands.options import (
    AudioFrom,
    Audit,
    Dataset,
    Device,
    Manifest,
    Memory,
    Plain,
    Root,
    Seed,
    VisualFrom,
    Weights,
    inputs_of,
    parse_seeds,
    print_report,
    print_run,
)
from heads.fusions import FUSIONS


def fit(
    features: Annotated[Path, Option(help="The cache.")],
    fusion: Annotated[str, Option(help=", ".join(FUSIONS) + ".")],
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/<cache>-<fusion>.")] = None,
    seeds: Annotated[str, Option(help="A head is trained for each, as in 0,1,2.")] = "0",
    epochs: Annotated[int, Option(help="Fixed: no epoch is ever picked by its score.")] = Settings.epochs,
    lr: Annotated[float, Option(help="The peak learning rate.")] = Settings.lr,
    batch_size: Annotated[int, Option(help="Cutoffs a step.")] = Settings.batch_size,
    layers: Annotated[int | None, Option(help="Use the last so many stored layers. Default: all.")] = None,
    hold: Annotated[bool, Option("--hold", help="Read global at the latest 2-s block boundary.")] = False,
    label_rule: Annotated[str, Option(help="Active means speech in half of a bin, or any.")] = Settings.label_rule,
    calibrate: Annotated[bool, Option("--calibrate", help="Hold dev out, and freeze the thresholds on it.")] = False,
    split: Annotated[str, Option("--eval", help="test, or dev: train without dev and never read test.")] = "test",
    folds: Annotated[int | None, Option(help="Cross-validate over train and dev, and never read test.")] = None,
    audio_delay: Annotated[float, Option(help="Seconds by which the local audio lags.")] = Settings.audio_delay,
    history: Annotated[float | None, Option(help="Seconds read by the person ladder or EgoSpeak's models.")] = None,
    modality: Annotated[str, Option(help="both, audio or visual, for EgoSpeak's models.")] = Settings.modality,
    adapter: Annotated[bool, Option("--adapter", help="Add local evidence through a gate that starts shut.")] = False,
    loss: Annotated[str, Option(help="ce (EgoSpeak's) or bce (class-balanced).")] = Settings.loss,
    asd_weight: Annotated[float, Option(help="Of the active-speaker loss.")] = Settings.asd_weight,
    audio_from: AudioFrom = None,
    visual_from: VisualFrom = None,
    device: Device = None,
    memory: Memory = Execution.memory,
) -> None:
    """Train on train and dev, score on test, and print AP by class and horizon."""
    settings = Settings(
        fusion=fusion,
        seeds=parse_seeds(seeds),
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        layers=layers,
        hold=hold,
        label_rule=label_rule,
        eval=split,
        calibrate=calibrate,
        folds=folds,
        audio_delay=audio_delay,
        history=history,
        modality=modality,
        adapter=adapter,
        loss=loss,
        asd_weight=asd_weight,
    )
    execution = Execution(device=device, memory=memory)
    run = heads.fit(features, settings, out, audio_from=audio_from, visual_from=visual_from, execution=execution)
    print_run(run, in_full=False)
    print(f"Wrote {run.path}")


def tune(
    run: Annotated[Path, Argument(help="A run on the frozen backbone. Its head, targets and loss carry over.")],
    features: Annotated[Path, Option(help="The cache that it was fitted on.")],
    dataset: Annotated[str | None, Option(help="easycom or ego4d. Default: the cache's.")] = None,
    root: Root = None,
    manifest: Manifest = None,
    out: Annotated[Path | None, Option(help="The tuned run, with its adapter. Default: runs/<run>-lora.")] = None,
    cache: Annotated[Path | None, Option(help="For the adapted features. Default: <features>-lora-<id>.")] = None,
    upper: Annotated[int | None, Option(help="Adapt only the last so many layers. Default: all.")] = None,
    fixed_head: Annotated[bool, Option("--fixed-head", help="Train the adapter alone.")] = False,
    rank: Annotated[int, Option(help="Of the adapter.")] = Tuning.rank,
    alpha: Annotated[float, Option(help="A change is scaled by alpha / rank.")] = Tuning.alpha,
    epochs: Annotated[int, Option(help="Fixed: no epoch is ever picked by its score.")] = Tuning.epochs,
    lr: Annotated[float, Option(help="The peak learning rate.")] = Tuning.lr,
    seed: Seed = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Hold dev out, as a calibrated run does anyway.")] = False,
    weights: Weights = None,
    audio_from: AudioFrom = None,
    visual_from: VisualFrom = None,
    device: Device = None,
    plain: Plain = False,
    audit: Audit = True,
) -> None:
    """Train a LoRA adapter on the language model, extract with it, and score. Run it again to resume."""
    from heads.runs.folder import ADAPTER_FOLDER, record_of

    if manifest is None and dataset is None and "manifest" in (dataset := egocache.open_cache(features).dataset):
        raise EgocacheError(f"{features}: was made from a manifest, so give --manifest")
    tuning = Tuning(
        rank=rank, alpha=alpha, upper=upper, fixed_head=fixed_head, epochs=epochs, lr=lr, seed=seed, calibrate=calibrate
    )
    tuned = heads.tune(
        run,
        features,
        inputs_of(dataset, root, manifest),
        tuning,
        out,
        cache=cache,
        weights=weights,
        audio_from=audio_from,
        visual_from=visual_from,
        execution=Execution(device=device, plain=plain, audit=audit),
    )
    print_run(tuned, in_full=False)
    adapted = cache or features.parent / record_of(tuned)["adapted_cache"]
    print(f"Wrote {tuned.path}. Its adapter is {tuned.path / ADAPTER_FOLDER}, and its features are {adapted}")


def study(
    recipe: Annotated[str, Argument(help="A TOML file, or a shipped recipe such as main or matched.")],
    dataset: Dataset = None,
    root: Root = None,
    manifest: Manifest = None,
    out: Annotated[Path | None, Option(help="For runs and the report. Default: studies/<dataset>-<recipe>.")] = None,
    caches: Annotated[Path, Option(help="The folder of caches, which studies share.")] = Path("caches"),
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and the disk needed.")] = False,
    extract: Annotated[bool, Option(help="Without it, finished caches are used and no media is needed.")] = True,
    weights: Annotated[list[str] | None, Option(help="MODEL=FOLDER, a local checkpoint. May be repeated.")] = None,
    backbone: Annotated[str | None, Option(help="For every arm, in place of the recipe's.")] = None,
    frame_tokens: Annotated[int | None, Option(help="Likewise.")] = None,
    dtype: Annotated[str | None, Option(help="Likewise.")] = None,
    seeds: Annotated[str | None, Option(help="Likewise.")] = None,
    epochs: Annotated[int | None, Option(help="Likewise.")] = None,
    device: Device = None,
    memory: Memory = Execution.memory,
    plain: Plain = False,
    audit: Audit = True,
) -> None:
    """Extract what a recipe's arms lack, fit each, and write the report. Run it again to resume."""
    from heads.reporting.terminal import describe_runs

    if bad := [each for each in weights or () if "=" not in each]:
        raise EgocacheError(f"--weights {bad[0]}: name the model too, as in qwen3b={bad[0]}")
    given: dict[str, object] = {"backbone": backbone, "frame_tokens": frame_tokens, "dtype": dtype, "epochs": epochs}
    given["seeds"] = None if seeds is None else parse_seeds(seeds)
    done = heads.run_study(
        recipe,
        inputs_of(dataset, root, manifest),
        out,
        caches=caches,
        overrides={key: value for key, value in given.items() if value is not None},
        weights={model: Path(path).expanduser() for model, path in (each.split("=", 1) for each in weights or ())},
        extract=extract,
        execution=Execution(device=device, memory=memory, plain=plain, audit=audit),
        dry_run=dry_run,
    )
    print(describe_runs(done.runs) if done.report else done.plan)
    if done.report:
        print_report(done.report)

"""The `heads` command. It parses and prints; the work is elsewhere."""

import io
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import egocache
import heads
from egocache import EgocacheError
from heads import Execution, Settings
from heads.fusions import FUSIONS
from heads.settings import RESAMPLES

MAX_AMOUNTS = 32

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


AudioFrom = Annotated[Path | None, Option(help="Take audio from another cache of the same media.")]
VisualFrom = Annotated[Path | None, Option(help="Take visual and people from another cache.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Memory = Annotated[float, Option(help="GB of host memory. Larger features are streamed.")]
Resamples = Annotated[int, Option(help="Of the bootstrap.")]


def _seeds(text: str) -> list[int]:
    try:
        return [int(seed) for seed in text.split(",") if seed.strip()]
    except ValueError:
        raise EgocacheError(f"--seeds {text}: give whole numbers, such as 0,1,2") from None


def _amounts(text: str) -> list[float]:
    try:
        amounts = list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        raise EgocacheError(f"--amount {text}: give a number, or several such as 0,0.1,0.2") from None
    if len(amounts) > MAX_AMOUNTS:
        raise EgocacheError(f"--amount: give at most {MAX_AMOUNTS}")
    return amounts


def _print_run(run: heads.Run, in_full: bool) -> None:
    from heads.reporting.terminal import describe_run

    print(describe_run(run, in_full))


@app.callback()
def commands() -> None:
    """Train and judge heads that forecast speech from an egocache cache."""


@app.command()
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
        seeds=_seeds(seeds),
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
    _print_run(run, in_full=False)
    print(f"Wrote {run.path}")


@app.command("eval")
def evaluate(
    run: Annotated[Path, Argument(help="A run's folder.")],
    features: Annotated[Path | None, Option(help="The cache. Without it, the run's saved results are shown.")] = None,
    out: Annotated[Path | None, Option(help="The new run's folder. Default: runs/<run>-on-<cache>.")] = None,
    split: Annotated[str | None, Option("--eval", help="test, dev, train or all. Default: the run's.")] = None,
    counterfactual: Annotated[
        str | None, Option(help="rename, break, shift, remove, jitter, dropout, fragment or switch.")
    ] = None,
    amount: Annotated[str | None, Option(help="Of the counterfactual. A list such as 0,0.1,0.2 makes a curve.")] = None,
    audio_from: AudioFrom = None,
    visual_from: VisualFrom = None,
    device: Device = None,
    memory: Memory = Execution.memory,
) -> None:
    """Score a saved run on a cache, at its frozen thresholds, and print the events and each conversation."""
    if features is None:
        if any((out, split, counterfactual, amount, audio_from, visual_from)):
            raise EgocacheError("give --features: scoring a run again needs the cache")
        _print_run(heads.open_run(run), in_full=True)
        return
    from heads.counterfactuals import choose_counterfactual
    from heads.reporting.caveats import names_of
    from heads.reporting.terminal import describe_runs

    fitted, execution = heads.open_run(run), Execution(device=device, memory=memory)
    amounts: Sequence[float | None] = [None] if amount is None else _amounts(amount)
    for each in amounts:
        choose_counterfactual(counterfactual, each, fitted.settings)
    scored = [
        heads.evaluate(
            fitted,
            features,
            out / f"{counterfactual}-{each:g}" if out and amounts[1:] else out,
            split=split,
            counterfactual=counterfactual,
            amount=each,
            audio_from=audio_from,
            visual_from=visual_from,
            execution=execution,
        )
        for each in amounts
    ]
    if scored[1:]:
        print(describe_runs(dict(zip(names_of(scored), scored, strict=True))))
    else:
        _print_run(scored[0], in_full=True)
    print("Wrote", *(each.path for each in scored))


@app.command()
def compare(
    a: Annotated[Path, Argument(help="The baseline's run.")],
    b: Annotated[Path, Argument(help="The other run.")],
    resamples: Resamples = RESAMPLES,
    seed: Annotated[int, Option(help="Of the resamples.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print every measure as JSON.")] = False,
) -> None:
    """Print B minus A, with 95% intervals from a paired bootstrap over conversations."""
    from heads.reporting.caveats import caveats
    from heads.reporting.terminal import describe_comparison

    first, second = heads.open_run(a), heads.open_run(b)
    comparison = heads.compare(first, second, resamples=resamples, seed=seed)
    if as_json:
        print(json.dumps(asdict(comparison) | {"caveats": caveats([first, second])}, indent=1))
    else:
        print(describe_comparison(first, second, comparison))


@app.command()
def report(
    runs: Annotated[list[Path], Argument(help="Runs on the same recordings. The first is the baseline.")],
    out: Annotated[Path, Option(help="The page. Its tables, figures and events go beside it.")] = Path("report.html"),
    resamples: Resamples = RESAMPLES,
    seed: Annotated[int, Option(help="Of the resamples and the sample of events.")] = 0,
) -> None:
    """Write one HTML page to send to a co-author."""
    _print_report(heads.write_report(runs, out, resamples=resamples, seed=seed))


def _print_report(page: Path) -> None:
    from heads.reporting.report import files_folder

    print(f"Wrote {page}. Its tables, figures and events are also in {files_folder(page)}")


@app.command()
def study(
    recipe: Annotated[str, Argument(help="A TOML file, or a shipped recipe such as main or matched.")],
    dataset: Annotated[str | None, Option(help="easycom (default) or ego4d.")] = None,
    root: Annotated[Path | None, Option(help="The dataset's folder, as for `egocache extract`.")] = None,
    manifest: Annotated[Path | None, Option(help="A CSV of your own recordings, in place of --dataset.")] = None,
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
) -> None:
    """Extract what a recipe's arms lack, fit each, and write the report. Run it again to resume."""
    from heads.reporting.terminal import describe_runs

    if bad := [each for each in weights or () if "=" not in each]:
        raise EgocacheError(f"--weights {bad[0]}: name the model too, as in qwen3b={bad[0]}")
    given: dict[str, object] = {"backbone": backbone, "frame_tokens": frame_tokens, "dtype": dtype, "epochs": epochs}
    given["seeds"] = None if seeds is None else _seeds(seeds)
    done = heads.run_study(
        recipe,
        egocache.Inputs(dataset=dataset or (None if manifest else "easycom"), root=root, manifest=manifest),
        out,
        caches=caches,
        overrides={key: value for key, value in given.items() if value is not None},
        weights={model: Path(path).expanduser() for model, path in (each.split("=", 1) for each in weights or ())},
        extract=extract,
        execution=Execution(device=device, memory=memory),
        dry_run=dry_run,
    )
    print(describe_runs(done.runs) if done.report else done.plan)
    if done.report:
        _print_report(done.report)


def main() -> None:
    logging.basicConfig(format="note: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (EgocacheError, OSError) as error:
        sys.exit(f"error: {error}")

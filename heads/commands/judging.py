"""eval, compare and report."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import heads
from egocache import EgocacheError
from heads import Execution
from heads.commands.options import AudioFrom, Device, Memory, Resamples, VisualFrom, print_report, print_run
from heads.settings import RESAMPLES

MAX_AMOUNTS = 32


def _amounts(text: str) -> list[float]:
    try:
        amounts = list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        raise EgocacheError(f"--amount {text}: give a number, or several such as 0,0.1,0.2") from None
    if len(amounts) > MAX_AMOUNTS:
        raise EgocacheError(f"--amount: give at most {MAX_AMOUNTS}")
    return amounts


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
        print_run(heads.open_run(run), in_full=True)
        return
    from heads.batches.counterfactuals import choose_counterfactual
    from heads.reporting.terminal import describe_runs
    from heads.runs.caveats import names_of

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
        print_run(scored[0], in_full=True)
    print("Wrote", *(each.path for each in scored))


def compare(
    a: Annotated[Path, Argument(help="The baseline's run.")],
    b: Annotated[Path, Argument(help="The other run.")],
    resamples: Resamples = RESAMPLES,
    seed: Annotated[int, Option(help="Of the resamples.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print every measure as JSON.")] = False,
) -> None:
    """Print B minus A, with 95% intervals from a paired bootstrap over conversations."""
    from heads.reporting.terminal import describe_comparison
    from heads.runs.caveats import caveats

    first, second = heads.open_run(a), heads.open_run(b)
    comparison = heads.compare(first, second, resamples=resamples, seed=seed)
    if as_json:
        print(json.dumps(asdict(comparison) | {"caveats": caveats([first, second])}, indent=1))
    else:
        print(describe_comparison(first, second, comparison))


def report(
    runs: Annotated[list[Path], Argument(help="Runs on the same recordings. The first is the baseline.")],
    out: Annotated[Path, Option(help="The page. Its tables, figures and events go beside it.")] = Path("report.html"),
    resamples: Resamples = RESAMPLES,
    seed: Annotated[int, Option(help="Of the resamples and the sample of events.")] = 0,
) -> None:
    """Write one HTML page to send to a co-author."""
    print_report(heads.write_report(runs, out, resamples=resamples, seed=seed))

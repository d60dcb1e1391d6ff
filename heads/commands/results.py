"""The commands that score and show results: `info`, `eval`, `score`, `pairs`, `compare`, `report` and `table`."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import heads
from egocache import EgocacheError, constants, counted
from egocache.terminal.command_line import pass_on, show
from heads import Execution, Settings
from heads.batches.counterfactuals import COUNTERFACTUALS, choose_counterfactual
from heads.commands import options as shared
from heads.commands.options import choice
from heads.commands.output import show_report, show_trained
from heads.settings import CHOICES, RESAMPLES

MAX_AMOUNTS = 32
COUNTERFACTUAL_HELP = "Change what the head sees, to test what it uses. " + " ".join(
    f"{name}: {kind.summary}" for name, kind in COUNTERFACTUALS.items()
)
Labels = Annotated[Path, Option(help="The cache that gives the recordings and their labels. No features are read.")]
Split = Annotated[str, choice("The split to score.", CHOICES["eval"], "--eval")]


def info(run: shared.RunFolder, as_json: shared.Json = False) -> None:
    """Show a run's model, features, settings, command, date and main scores. It needs no cache."""
    from heads.reporting.terminal import describe_info

    opened = heads.open_run(run)
    show(as_json, heads.run_info(opened), describe_info(opened))


def evaluate(
    run: shared.RunFolder,
    features: Annotated[
        Path | None, Option(help="The cache to score the run on. Without it, the run's saved scores are printed.")
    ] = None,
    out: Annotated[Path | None, Option(help="The folder for the new run. The default is runs/RUN-on-CACHE.")] = None,
    split: Annotated[
        str | None, choice("The split to score. The default is the run's.", [*constants.SPLITS, "all"], "--eval")
    ] = None,
    counterfactual: Annotated[str | None, choice(COUNTERFACTUAL_HELP, COUNTERFACTUALS)] = None,
    amount: Annotated[
        str | None, Option(help="The strength of the counterfactual. A list such as 0,0.1,0.2 gives one run for each.")
    ] = None,
    audio_from: shared.AudioFrom = None,
    visual_from: shared.VisualFrom = None,
    with_: shared.With = None,
    fusion: shared.OwnHead = None,
    wearer: Annotated[
        str | None, choice("The wearer to forecast. The default is the run's setting.", CHOICES["wearer"])
    ] = None,
    device: shared.Device = None,
    memory: shared.Memory = Execution.memory,
    as_json: shared.Json = False,
) -> None:
    """Print every score of a run, by horizon, event and conversation. With --features, score it again first."""
    from heads.reporting.overview import runs_info
    from heads.reporting.terminal import describe_run, describe_runs
    from heads.runs.caveats import names_of

    if features is None and any((out, split, counterfactual, amount, audio_from, visual_from, with_, wearer)):
        raise EgocacheError("give --features: scoring a run again needs the cache")
    fitted = heads.open_run(run)
    scored = [fitted]
    wrote = []
    if features is not None:
        strengths: Sequence[float | None] = [None] if amount is None else _parse_amounts(amount)
        for strength in strengths:  # so that a bad amount is refused before any run is written
            choose_counterfactual(counterfactual, strength, fitted.settings)
        execution = pass_on(locals(), Execution)
        with_ = with_ or []
        scored = []
        for strength in strengths:
            folder = out
            if out and len(strengths) > 1:
                folder = out / f"{counterfactual}-{strength:g}"
            again = pass_on(locals(), heads.evaluate, run=fitted, out=folder, amount=strength, execution=execution)
            scored.append(again)
        wrote.append("Wrote " + " ".join(str(again.path) for again in scored))
    if len(scored) == 1:
        show(as_json, heads.run_info(scored[0]) | {"metrics": scored[0].metrics}, describe_run(scored[0]), *wrote)
    else:
        named = dict(zip(names_of(scored), scored, strict=True))
        show(as_json, runs_info(named), describe_runs(named), *wrote)


def _parse_amounts(text: str) -> list[float]:
    try:
        amounts = list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        raise EgocacheError(f"--amount {text}: give a number, or several such as 0,0.1,0.2") from None
    if len(amounts) > MAX_AMOUNTS:
        raise EgocacheError(f"--amount: give at most {MAX_AMOUNTS}")
    return amounts


def score(
    tables: Annotated[
        list[Path],
        Argument(help="A CSV or Parquet file for each seed, laid out as `heads pairs` does, at 5 Hz or more."),
    ],
    features: Labels,
    out: Annotated[Path | None, Option(help="The folder for the run. The default is runs/CACHE-TABLE.")] = None,
    split: Split = Settings.eval,
    label_rule: shared.LabelRule = Settings.label_rule,
    wearer: shared.Wearer = Settings.wearer,
    fixed: Annotated[
        bool, Option("--fixed", help="The model is a rule or a released checkpoint, so one table gives an interval.")
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Score another program's predictions, and write them as a run that can be compared with any other."""
    run = pass_on(locals(), heads.score, table=tables[0], other_seeds=tables[1:])
    show_trained(as_json, run, f"Wrote {run.path}")


def pairs(
    features: Labels,
    out: Annotated[
        Path | None,
        Option(help="The CSV or Parquet file to write. The default is pairs.csv, or pairs.parquet for a large table."),
    ] = None,
    pauses: Annotated[
        bool, Option("--pauses", help="List only the cutoffs at which pause AUC is judged, and who spoke before each.")
    ] = False,
    split: Split = Settings.eval,
    wearer: shared.Wearer = Settings.wearer,
    as_json: shared.Json = False,
) -> None:
    """Write the empty table for `heads score`, with a row for each cutoff and horizon of dev and test."""
    from heads.outside_predictions import why_not_csv, write_pairs

    table = heads.pairs(features, split=split, wearer=wearer, pauses=pauses)
    out = out or Path("pairs.parquet" if why_not_csv(table) else "pairs.csv")
    write_pairs(table, out)
    rows = table.num_rows
    command = ["heads", "score", str(out), "--features", str(features)]
    if split != Settings.eval:
        command += ["--eval", split]
    if wearer != Settings.wearer:
        command += ["--wearer", wearer]
    wrote = f"Wrote {counted(rows, 'row')} to {out}. Fill in the scores from 0 to 1, and run: {shlex.join(command)}"
    show(as_json, {"table": out, "rows": rows}, wrote)


def compare(
    a: Annotated[Path, Argument(help="The folder of run A, the baseline.")],
    b: Annotated[Path, Argument(help="The folder of run B, which is compared with the baseline.")],
    resamples: shared.Resamples = RESAMPLES,
    seed: Annotated[int, Option(help="The random seed for the bootstrap resamples.")] = 0,
    as_json: shared.Json = False,
) -> None:
    """Print run B's scores minus run A's, with 95% intervals that cover the conversations and the seeds."""
    from heads.reporting.differences import verdict
    from heads.reporting.overview import marks
    from heads.reporting.terminal import describe_comparison

    runs = [heads.open_run(a), heads.open_run(b)]
    comparison = heads.compare(runs[0], runs[1], resamples=resamples, seed=seed)
    data = asdict(comparison) | {"verdict": verdict(comparison)} | marks(runs)
    show(as_json, data, describe_comparison(runs, comparison))


def report(
    runs: Annotated[list[Path], Argument(help="Runs that scored the same recordings. The first is the baseline.")],
    out: Annotated[
        Path, Option(help="The HTML file to write. Its tables, figures and events go in a folder beside it.")
    ] = Path("report.html"),
    resamples: shared.Resamples = RESAMPLES,
    seed: Annotated[int, Option(help="The random seed for the bootstrap and for the sample of events.")] = 0,
    as_json: shared.Json = False,
) -> None:
    """Write one self-contained HTML page that compares runs, with tables and figures for a paper."""
    from heads.reporting.overview import runs_info
    from heads.runs.caveats import names_of

    opened = [heads.open_run(run) for run in runs]
    page = heads.write_report(opened, out, resamples=resamples, seed=seed)
    show_report(as_json, page, runs_info(dict(zip(names_of(opened), opened, strict=True))))


def table(
    runs: Annotated[list[Path], Argument(help="Runs that scored the same recordings. Each gets a row.")],
    columns: Annotated[
        str, Option(help="Measures such as mean_map,onset_ap, or parameters. The default is five main measures.")
    ] = "",
    names: Annotated[
        list[str] | None,
        Option("--name", help="A row's name. Give it once for each run, in order. The default is the folder's name."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="The .tex, .md or .csv file to write. Without it, the table is printed.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Write one table for a paper, as LaTeX, Markdown or CSV, with the best value of each column in bold."""
    from heads.reporting.overview import marks
    from heads.reporting.paper_table import paper_table, save_table
    from heads.reporting.table import as_text

    opened = [heads.open_run(run) for run in runs]
    built = paper_table(opened, columns.replace(",", " ").split(), names or ())
    warnings = marks(opened)
    lines = [as_text(built), *warnings["caveats"]]
    if out:
        save_table(built, out)
        lines.append(f"Wrote {out}")
    show(as_json, {"table": out, "header": built.header, "rows": built.values(), **warnings}, *lines)

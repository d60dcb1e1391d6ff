"""The `heads` command. It parses and prints; the work is elsewhere."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import heads
from egocache import EgocacheError
from heads import Execution, Settings
from heads.report import tabulate
from heads.settings import FUSIONS

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
    split: Annotated[str, Option("--eval", help="test, or dev: train without dev and never read test.")] = "test",
    audio_from: Annotated[Path | None, Option(help="Take audio from another cache of the same media.")] = None,
    visual_from: Annotated[Path | None, Option(help="Take visual and people from another cache.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
    memory: Annotated[float, Option(help="GB of host memory. Larger features are streamed.")] = Execution.memory,
) -> None:
    """Train on train and dev, score on test, and print AP by class and horizon."""
    try:
        numbers = [int(seed) for seed in seeds.split(",") if seed.strip()]
    except ValueError:
        raise EgocacheError(f"--seeds {seeds}: give whole numbers, such as 0,1,2") from None
    settings = Settings(
        fusion=fusion,
        seeds=numbers,
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        layers=layers,
        hold=hold,
        label_rule=label_rule,
        eval=split,
    )
    execution = Execution(device=device, memory=memory)
    run = heads.fit(features, settings, out, audio_from=audio_from, visual_from=visual_from, execution=execution)
    print(tabulate(run))
    print(f"Wrote {run.path}")


def main() -> None:
    logging.basicConfig(format="note: %(message)s")
    try:
        app()
    except (EgocacheError, OSError) as error:
        sys.exit(f"error: {error}")

"""The arguments and options that several commands take."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from egocache.settings import DATASET_NAMES, DEVICE_NAMES

# The panels of a help text.
INPUT = "Input"
FEATURES = "Features"
RUNNING = "Running"
SLURM = "SLURM"


def option(panel: str | None, text: str, *flags: str, choices: Iterable[str] = ()) -> Any:
    """`choices` are listed and completed. The library checks them, so that Python callers get the same message."""
    names = list(choices)
    listed = f" Choose from {', '.join(names)}." if names else ""
    complete = (lambda: names) if names else None
    return Option(*flags, help=text + listed, rich_help_panel=panel, autocompletion=complete)


Location = Annotated[str, Argument(help="The cache, as a folder or as an http, s3 or other fsspec URL.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Dataset = Annotated[str | None, option(INPUT, "The public dataset to read.", choices=DATASET_NAMES)]
Root = Annotated[
    Path | None,
    option(INPUT, "The dataset's folder. The default is $EASYCOM_ROOT, $EGO4D_ROOT, $AMI_ROOT or data/DATASET."),
]
Manifest = Annotated[Path | None, option(INPUT, "A CSV file that lists your own recordings, in place of --dataset.")]
Weights = Annotated[Path | None, option(FEATURES, "A folder with the model's checkpoint, in place of a download.")]
Adapter = Annotated[Path | None, option(FEATURES, "A LoRA adapter in peft's format, or a run of `heads tune`.")]
OWN_ENCODER = (
    "It may be your own code, as FILE.py:NAME, a model for transformers, as hf:NAME or hf:NAME:layer=N, "
    "or a small model that is built in."
)
MADE_BY = "The function that made the {} stream, as FILE.py:NAME, or the folder of its model, as hf:FOLDER."
DEVICE_HELP = f"Where to run: {DEVICE_NAMES}. The default is the first GPU, or else the CPU."
Device = Annotated[str | None, option(RUNNING, DEVICE_HELP)]
GpuMemory = Annotated[float | None, option(RUNNING, "The most GPU memory that a worker may use, in GB.")]
Plain = Annotated[bool, option(RUNNING, "Use no fused GPU kernels, and decode video on the CPU.", "--plain")]


def split_at_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]

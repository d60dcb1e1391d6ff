"""The arguments and options that several commands take."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import egocache
from egocache import EgocacheError, constants
from heads.settings import CHOICES


def choice(text: str, names: Iterable[object], *flags: str) -> Any:
    """An option whose help lists its choices. The library checks the value, so Python callers get the same error."""
    listed = list(map(str, names))
    return Option(*flags, help=f"{text} Choose from {', '.join(listed)}.", autocompletion=lambda: listed)


RunFolder = Annotated[Path, Argument(help="The folder of a run that `heads` wrote, or timing, which we ship.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else on standard output.")]
AudioFrom = Annotated[Path | None, Option(help="Take the audio stream from this other cache of the same media.")]
VisualFrom = Annotated[
    Path | None, Option(help="Take the visual and people streams from this other cache of the same media.")
]
With = Annotated[
    list[Path] | None,
    Option("--with", help="Add the local streams and signals of this cache of the same media. It may be repeated."),
]
OwnHead = Annotated[
    str | None, Option(help="The code of your own head, as FILE.py:NAME, if the run has one. A run never runs code.")
]
LabelRule = Annotated[
    str, choice("How much of a 0.2-s bin must hold speech to count as active.", CHOICES["label_rule"])
]
Wearer = Annotated[str, choice("The wearer to forecast: the labelled one, or each speaker in turn.", CHOICES["wearer"])]
Device = Annotated[
    str | None, Option(help=f"The device to run on: {constants.DEVICE_NAMES}. The default is a GPU if there is one.")
]
Plain = Annotated[bool, Option("--plain", help="Run the backbone without fused kernels, and decode video on the CPU.")]
Audit = Annotated[bool, Option(help="Check the backbone against stock transformers before extracting with it.")]
Memory = Annotated[float, Option(help="The GB of host memory for features. Larger features are streamed from disk.")]
Resamples = Annotated[int, Option(help="The number of bootstrap resamples behind each 95% interval.")]
Root = Annotated[Path | None, Option(help="The dataset's folder. The default is that of `egocache extract`.")]
Manifest = Annotated[Path | None, Option(help="A CSV file that lists your own recordings, in place of --dataset.")]
Weights = Annotated[Path | None, Option(help="The folder of the local checkpoint, if the features came from one.")]
Seed = Annotated[int | None, Option(help="Use the head that was trained with this seed. The default is the first.")]


def parse_inputs(dataset: str | None, root: Path | None, manifest: Path | None) -> "egocache.Inputs":
    if not dataset and not manifest:
        dataset = "easycom"
    return egocache.Inputs(dataset=dataset or None, root=root, manifest=manifest)


def parse_seeds(text: str) -> list[int]:
    try:
        return [int(seed) for seed in text.split(",") if seed.strip()]
    except ValueError:
        raise EgocacheError(f"--seeds {text}: give whole numbers, such as 0,1,2") from None

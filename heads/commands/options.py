"""What several commands take or print."""

from pathlib import Path
from typing import Annotated

from typer import Option

import egocache
import heads
from egocache import EgocacheError

AudioFrom = Annotated[Path | None, Option(help="Take audio from another cache of the same media.")]
VisualFrom = Annotated[Path | None, Option(help="Take visual and people from another cache.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps (untried). Default: a GPU if there is one.")]
Plain = Annotated[bool, Option("--plain", help="Run the backbone with no fused kernels, and decode video on the CPU.")]
Audit = Annotated[bool, Option(help="Check the backbone against stock transformers before extracting with it.")]
Memory = Annotated[float, Option(help="GB of host memory. Larger features are streamed.")]
Resamples = Annotated[int, Option(help="Of the bootstrap.")]
Dataset = Annotated[str | None, Option(help="easycom (default) or ego4d.")]
Root = Annotated[Path | None, Option(help="The dataset's folder, as for `egocache extract`.")]
Manifest = Annotated[Path | None, Option(help="A CSV of your own recordings, in place of --dataset.")]
Weights = Annotated[Path | None, Option(help="The local checkpoint, if the features came from one.")]
Seed = Annotated[int | None, Option(help="Which of the run's heads. Default: its first.")]


def inputs_of(dataset: str | None, root: Path | None, manifest: Path | None) -> "egocache.Inputs":
    return egocache.Inputs(dataset=dataset or (None if manifest else "easycom"), root=root, manifest=manifest)


def parse_seeds(text: str) -> list[int]:
    try:
        return [int(seed) for seed in text.split(",") if seed.strip()]
    except ValueError:
        raise EgocacheError(f"--seeds {text}: give whole numbers, such as 0,1,2") from None


def print_run(run: heads.Run, in_full: bool) -> None:
    from heads.reporting.terminal import describe_run

    print(describe_run(run, in_full))


def print_report(page: Path) -> None:
    from heads.reporting.report import files_folder

    print(f"Wrote {page}. Its tables, figures and events are also in {files_folder(page)}")

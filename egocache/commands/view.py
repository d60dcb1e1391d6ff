"""The `view` command."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import egocache
from egocache import EgocacheError
from egocache.commands.options import Dataset, Json, Location, Manifest, Root
from egocache.settings import DATASET_NAMES
from egocache.terminal.command_line import show
from egocache.viewing.limits import DEFAULT_SECONDS, MAX_SECONDS, STILL_SECONDS

OUT_HELP = "The file to write: NAME.mp4 for a film, or NAME.png for a still. The default is RECORDING-view.mp4."
STOP_HELP = f"Where the film stops, in seconds. It lasts {DEFAULT_SECONDS} s by default, and {MAX_SECONDS} s at most."


def view(
    cache: Location,
    recording: Annotated[str, Argument(help="The recording's id, as `egocache info --recordings` lists it.")],
    dataset: Dataset = None,
    root: Root = None,
    manifest: Manifest = None,
    out: Annotated[Path | None, Option(help=OUT_HELP)] = None,
    start: Annotated[float | None, Option(help="Where the film starts, in seconds of the recording.")] = None,
    stop: Annotated[float | None, Option(help=STOP_HELP)] = None,
    at: Annotated[
        float | None, Option(help=f"The cutoff that a still shows, in seconds. The default is {STILL_SECONDS}.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a short film or a still of what the model got, with its boxes and speech. Give what it was made from."""
    opened = egocache.open_cache(cache)
    if root and not (dataset or manifest):
        dataset = opened.dataset
        if dataset not in DATASET_NAMES:
            raise EgocacheError(f"{cache}: was made from a manifest, so give --manifest in place of --root")
    inputs = None
    if dataset or manifest:
        inputs = egocache.Inputs(dataset=dataset, root=root, manifest=manifest)
    name = re.sub(r"[^\w. -]", "_", recording[:50])
    out = out or Path(f"{name}-view.{'mp4' if at is None else 'png'}")
    shown = egocache.view(opened, recording, inputs, out, start=start, stop=stop, at=at)
    what = f"the cutoff at {shown.start:g} s" if shown.start == shown.stop else f"{shown.start:g} to {shown.stop:g} s"
    show(as_json, shown._asdict(), f"Wrote {shown.path}: {what} of {recording}, which lasts {shown.length:g} s")

"""The `sample` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import egocache
from egocache.commands.options import (
    Json,
)
from egocache.terminal.command_line import show


def sample(
    folder: Annotated[Path, Argument(help="The new or empty folder to write the dataset in.")],
    minutes: Annotated[float, Option(help="The total length of the recordings, in minutes.")] = 3,
    height: Annotated[int, Option(help="The video's height in pixels. A smaller one is quicker to make.")] = 1080,
    as_json: Json = False,
) -> None:
    """Write a small synthetic dataset in EasyCom's real layout."""
    egocache.write_sample(folder, minutes, height)
    command = f"egocache extract --dataset easycom --root {folder} --backbone tiny"
    text = f"Wrote {minutes:g} synthetic minutes. Next: {command}"
    show(as_json, {"folder": folder, "minutes": minutes, "synthetic": True}, text)

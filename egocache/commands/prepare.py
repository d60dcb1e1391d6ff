"""The `prepare` command."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import egocache
from egocache.commands.options import Json, option
from egocache.errors import EgocacheError
from egocache.recordings import SPLITS
from egocache.terminal.command_line import pass_on, show
from egocache.terminal.text import printable
from egocache.terminal.wording import counted

if TYPE_CHECKING:
    from egocache.preparing.job import Prepared

LABELS = "Labels"
FACES = "Faces"
SPLIT = "Split"


def prepare(
    source: Annotated[Path, Argument(help="The folder of recordings. Nothing is written in it.")],
    out: Annotated[Path, Option(help="The folder to write the manifest, labels and boxes in.")],
    labels: Annotated[
        str | None,
        option(
            LABELS,
            "Make speech labels where there are none, from a close microphone for each person: the sound's channels, "
            "or a file for each, such as lunch_Ann.wav, Ann-lunch.wav or lunch/Ann.wav.",
            choices=("channels", "files"),
        ),
    ] = None,
    labels_by: Annotated[
        str | None, option(LABELS, "The program that made the folder's label files, which marks them as machine-made.")
    ] = None,
    wearer: Annotated[
        str | None, option(LABELS, "The speaker who wears the device: a name, or a channel's number from 1.")
    ] = None,
    faces: Annotated[
        bool, option(FACES, "Find and track faces in each video that has no box file.", "--faces")
    ] = False,
    face_model: Annotated[
        Path | None, option(FACES, "YuNet's ONNX file, in place of a download. It implies --faces.")
    ] = None,
    group_by: Annotated[
        str | None,
        option(
            SPLIT,
            "What stays in one split: what looks like one session, each recording, each subfolder, or names with the "
            "same first word. The default is session, or what you chose last time.",
            choices=("session", "recording", "folder", "prefix"),
        ),
    ] = None,
    dev: Annotated[float, option(SPLIT, "The share of the groups to put in dev.")] = 0.1,
    test: Annotated[float, option(SPLIT, "The share of the groups to put in test.")] = 0.2,
    seed: Annotated[int, option(SPLIT, "The seed of the draw. Recordings that have a split keep it.")] = 0,
    as_json: Json = False,
) -> None:
    """Write a manifest for a folder of recordings. Run it again to resume or add recordings; your edits are kept."""
    done = pass_on(locals(), egocache.prepare)
    show(as_json, done, *(printable(line, "?") for line in _describe(done)))
    if done.faults:
        listed = (printable(f"  {name}: {cause}", "?") for name, cause in done.faults.items())
        advice = "Mend these and run the same command again. To give one its own tiers, unit or wearer, add its row."
        raise EgocacheError("\n".join([f"{counted(len(done.faults), 'recording')} can't be used:", *listed, advice]))


def _describe(done: "Prepared") -> Iterator[str]:
    for name, cells in done.recordings.items():
        group = f", group {cells['group']}" if cells.get("group", name) != name else ""
        earlier = "" if name in done.added else ", listed before"
        yield f"{name} ({cells.get('split', 'train')}{group}{earlier})"
        for column in ("video", "audio", "labels", "boxes"):
            if column in cells:
                paths = (_from_here(done.manifest.parent / part) for part in cells[column].split("|"))
                maker = f", made by {cells[f'{column}_by']}" if f"{column}_by" in cells else ""
                yield f"  {column:<7}{', '.join(paths)}{maker}"
            elif column == "labels":
                yield "  labels none"
        for person, path in done.microphones.get(name, {}).items():
            yield f"  microphone of {person}: {path}"
    if done.left_out:
        yield f"Left out {counted(len(done.left_out), 'file')}:"
        yield from (f"  {path}: {why}" for path, why in sorted(done.left_out.items()))
    if done.recordings:
        splits = Counter(cells.get("split", "train").casefold() for cells in done.recordings.values())
        shares = ", ".join(f"{splits[split]} {split}" for split in SPLITS)
        usable = counted(len(done.recordings), "usable recording")
        yield f"{done.manifest} lists {usable} ({shares}), of which this run added {len(done.added)}."
        yield f"Read it, and then run: egocache extract --manifest {shlex.quote(str(done.manifest))} --backbone qwen3b"


def _from_here(path: Path) -> str:
    path = Path(os.path.realpath(path.parent), path.name)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

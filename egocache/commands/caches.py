"""The commands that need only a cache: `info`, `verify`, `copy` and `merge`."""

from typing import Annotated

from typer import Argument, Option

import egocache
from egocache.commands.options import (
    Json,
    Location,
    option,
    split_at_commas,
)
from egocache.errors import EgocacheError
from egocache.recordings import SPLITS
from egocache.store.format import KNOWN_STREAMS
from egocache.store.info import describe, facts
from egocache.terminal.command_line import show
from egocache.terminal.wording import counted, format_size


def info(
    cache: Location,
    recordings: Annotated[bool, Option("--recordings", help="Also list every recording.")] = False,
    as_json: Json = False,
) -> None:
    """Show a cache's origin, licences, streams, splits and state."""
    opened = egocache.open_cache(cache)
    if as_json:
        show(as_json, facts(opened))
    else:
        print(describe(opened, recordings))


def verify(cache: Location, as_json: Json = False) -> None:
    """Check every file against its hash, and name those that are missing, truncated or altered."""
    problems = egocache.verify(cache)
    lines = [] if problems else [f"{cache}: finished, and every file matches its hash"]
    show(as_json, {"cache": cache, "passed": not problems, "problems": problems}, *lines)
    if problems:
        heading = f"{cache}: {counted(len(problems), 'problem')}:"
        advice = "Run the same `egocache extract` or `egocache copy` again; it redoes only these."
        raise EgocacheError("\n".join([heading, *(f"  {problem}" for problem in problems), advice]))


def copy(
    source: Location,
    destination: Annotated[str, Argument(help="The folder or URL to write the copy to.")],
    streams: Annotated[
        str | None, option(None, "The streams to keep, joined by commas. The default is all.", choices=KNOWN_STREAMS)
    ] = None,
    split: Annotated[
        str | None, option(None, "The splits to keep, joined by commas. The default is all.", choices=SPLITS)
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy a cache or part of it, checking every file. Run it again to resume, or to repair the copy."""
    kept = None if streams is None else split_at_commas(streams)
    splits = None if split is None else split_at_commas(split)
    _show_written(egocache.copy(source, destination, streams=kept, splits=splits), as_json)


def merge(
    caches: Annotated[list[str], Argument(help="The two or more caches to join, as folders or URLs.")],
    out: Annotated[str, Option(help="The folder or URL to write the new cache to.")],
    as_json: Json = False,
) -> None:
    """Join the recordings and streams of caches whose shared streams are the same."""
    _show_written(egocache.merge(caches, out), as_json)


def _show_written(cache: egocache.Cache, as_json: bool) -> None:
    size = sum(recording.size for recording in cache.recordings.values())
    count = len(cache.recordings)
    held = ", ".join(cache.streams) or "labels"
    text = f"Wrote {cache.path}: {counted(count, 'recording')} of {held}, {format_size(size)}"
    show(as_json, {"cache": cache.path, "recordings": count, "streams": list(cache.streams), "bytes": size}, text)

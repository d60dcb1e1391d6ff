"""When, where and by which command a run was made, in a form that is safe to share."""

import os
import re
import shlex
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from heads.batches.feed import Feed
from heads.runs.record import Provenance

# These are read at the start, since the packages may be upgraded during a long fit.
VERSIONS = {name: version(name) for name in ("egocache", "torch", "scipy")}
OPTION_NAMES = re.compile(r"^([\w-]+=)*")  # as in --weights=qwen3b=/models/qwen


def provenance(feed: Feed | None) -> Provenance:
    """`feed` is None where no head was run."""
    return Provenance(
        command=typed_command(),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        device=feed.device_name if feed else "cpu",
        streamed_within_gb=feed.memory if feed and feed.streamed else None,
        **VERSIONS,
    )


def typed_command() -> str | None:
    """This process's `heads ...` command line, or None if the run is being made from Python."""
    program = Path(sys.argv[0])
    if program.stem != "heads" and program.parts[-2:] != ("heads", "__main__.py"):
        return None
    return shlex.join(["heads", *map(_without_private_folders, sys.argv[1:])])


def _without_private_folders(word: str) -> str:
    """Shorten a path that leaves the working folder or names the user.

    So /home/ann/cache becomes .../cache.
    """
    value = OPTION_NAMES.sub("", word)
    path = Path(value)
    users = _user_names()
    folders = set(path.parts[:-1])
    leaves = path.is_absolute() or value.startswith("~") or ".." in folders
    if not (leaves or users & folders):
        return word
    shortened = "..." if path.name.lstrip("~") in users else f".../{path.name}"
    return word.removesuffix(value) + shortened


def _user_names() -> set[str | None]:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    return {home.name, *map(os.environ.get, ("USER", "LOGNAME", "USERNAME"))}

"""When, where and by which command a run was made, in a form that is safe to share."""

import shlex
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from egocache.terminal.private_paths import without_private_folders
from heads.batches.feed import Feed
from heads.runs.record import Provenance

# These are read at the start, since the packages may be upgraded during a long fit.
VERSIONS = {name: version(name) for name in ("egocache", "torch", "scipy")}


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
    return shlex.join(["heads", *map(without_private_folders, sys.argv[1:])])

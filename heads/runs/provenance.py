"""The command that made a run, in a form that is safe to share."""

import os
import re
import shlex
import sys
from pathlib import Path


def typed_command() -> str | None:
    """This process's `heads ...` command line, or None if the run is being made from Python."""
    program = Path(sys.argv[0])
    if program.stem != "heads" and program.parts[-2:] != ("heads", "__main__.py"):
        return None
    return shlex.join(["heads", *map(_without_private_folders, sys.argv[1:])])


def _without_private_folders(word: str) -> str:
    """Shorten a path that leaves the working folder or names the user, so /home/ann/cache becomes .../cache."""
    path = Path(text := re.sub(r"^([\w-]+=)*", "", word))  # as in --weights=qwen3b=/models/qwen
    users = {Path(os.path.expanduser("~")).name, *map(os.environ.get, ("USER", "LOGNAME", "USERNAME"))}  # noqa: PTH111
    if not (path.is_absolute() or text.startswith("~") or {"..", *users} & set(path.parts[:-1])):
        return word
    return word.removesuffix(text) + ("..." if path.name.lstrip("~") in users else f".../{path.name}")

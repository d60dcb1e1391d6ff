"""Takes private folders out of a command line, since caches and runs keep theirs and may be shared."""

import os
import re
from pathlib import Path

OPTION_NAMES = re.compile(r"^([\w-]+=)*")  # as in --weights=qwen3b=/models/qwen


def without_private_folders(word: str) -> str:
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

"""Results that are slow to work out, kept between commands in the user's cache folder.

They are only a short cut: when one can't be read or written, the work is done again.
"""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

import egocache
from egocache.files.hashes import digest, hash_file
from egocache.files.writing import replacing

SECOND = 10**9  # in nanoseconds
# How long a file system's clock can stand still: where it counts whole seconds, and elsewhere.
COARSE_TICK = 2 * SECOND
FINE_TICK = SECOND // 50
SOURCE = Path(egocache.__file__).parent
IMPORTED_AT = egocache._imported_at
LIBRARIES = ("torch", "transformers", "triton", "numpy", "scipy", "tokenizers", "torchvision", "pillow")
NO_FOLDER = (OSError, RuntimeError)  # platformdirs raises the latter for a user without a home, as in some containers
Result = TypeVar("Result")


def _entry(kind: str, key: object) -> Path:
    folder = os.environ.get("EGOCACHE_HOME") or platformdirs.user_cache_dir("egocache", appauthor=False)
    return Path(folder, kind, digest(key))


def recall(kind: str, key: object) -> Any:
    """What was remembered under this key, or None. Keys and values are anything that JSON can hold."""
    with suppress(*NO_FOLDER, ValueError, TypeError, RecursionError):
        value, checksum = json.loads(_entry(kind, key).read_bytes())
        if checksum == digest([key, value]):
            return value
    return None


def remember(kind: str, key: object, value: object) -> None:
    """Each entry is a file that appears whole, so processes need no lock."""
    with suppress(*NO_FOLDER):
        path = _entry(kind, key)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # whoever can write here can vouch for any weights
        with replacing(path, path.with_suffix(f".{uuid.uuid4().hex}")) as partial:
            partial.write_text(json.dumps([value, digest([key, value])]))


def once_for_file(kind: str, path: Path, question: object, work: Callable[[], Result]) -> Result:
    """The result of `work`, which must follow from the file's content and `question` alone."""
    stamp = _stamp(path)
    known = recall(kind, [stamp, question])
    if known is not None:
        return known
    # A write in the same tick as the last one would leave the stamp as it is, so that tick must end before we read.
    tick = FINE_TICK if stamp["ctime"] % SECOND else COARSE_TICK
    rest_of_tick = max(0, stamp["ctime"] + tick - time.time_ns())
    time.sleep(min(tick, rest_of_tick) / SECOND)
    result = work()
    if _stamp(path) == stamp:
        remember(kind, [stamp, question], result)
    return result


def _stamp(path: Path) -> dict[str, Any]:
    """A program can set a file's modification time back, but not its change time."""
    with path.open("rb") as file:  # NFS may answer from memory about a file that isn't open
        stat = os.fstat(file.fileno())
    times = {"mtime": stat.st_mtime_ns, "ctime": stat.st_ctime_ns}
    return {"path": str(path.resolve()), "size": stat.st_size, "inode": stat.st_ino, **times}


def running_code() -> dict[str, Any] | None:
    """Our source and the libraries' versions, for the key of what a model gave. None where they can't be told."""
    with suppress(OSError):
        sources = list(SOURCE.rglob("*.py"))
        # After an edit, the code on disk is not the code that runs.
        if sources and all(path.stat().st_ctime_ns <= IMPORTED_AT for path in sources):
            return {"source": hash_files(SOURCE, sources), "libraries": {name: _version(name) for name in LIBRARIES}}
    return None


def hash_files(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): hash_file(path) for path in paths}


def _version(library: str) -> str | None:
    """Read without importing it, since importing transformers is a good part of the work that we want to spare."""
    try:
        return version(library)
    except PackageNotFoundError:
        return None

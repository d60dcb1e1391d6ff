"""Writes that a kill can't leave half done, and the locks that keep writers apart."""

import os
from pathlib import Path

from filelock import BaseFileLock, FileLock

PARTIAL = ".partial"
LOCKS, INDEX_LOCK = ".locks", "_index"
NOT_CONTENT = {LOCKS, PARTIAL, "lost+found"}  # a folder with only these counts as empty


def write_atomically(path: Path, data: bytes | memoryview, scratch: Path) -> None:
    """`scratch` is a folder on the same file system that this writer alone uses."""
    partial = scratch / PARTIAL
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # a stranger's cache may hold a link by this name
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        # A failed write() doesn't say which file it was.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def lock(root: Path, name: str) -> BaseFileLock:
    """The system drops it when its holder dies, so a kill leaves nothing to clean up."""
    (root / LOCKS).mkdir(parents=True, exist_ok=True)
    return FileLock(root / LOCKS / name, thread_local=False)

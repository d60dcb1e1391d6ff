"""Writes a file whole, so that a kill can't leave it half done."""

import os
from pathlib import Path

PARTIAL = ".partial"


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

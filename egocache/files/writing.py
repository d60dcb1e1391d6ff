"""Writes a file whole, so that a kill can't leave it half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block ends without an error.

    That is `partial`, or else a hidden file beside `path`. It must be on the same file system, and this writer's alone.
    """
    partial = partial or path.with_name(f".{path.name}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # a stranger's cache may hold a link by this name
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, partial, str(partial)):
            raise
        # A failed write() doesn't say which file it was.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | memoryview, scratch: Path | None = None) -> None:
    """`scratch` is a folder to keep the partial file in, where that must not lie beside `path`."""
    with replacing(path, scratch and scratch / PARTIAL) as partial, partial.open("xb") as file:
        file.write(data)

"""Writes a run, a report or a forecast safely: one command at a time, all or nothing, and never over a user's file.

For an output called NAME, a command locks `.NAME.lock` and writes into `.NAME.partial`. Renaming that folder to
`.NAME.ready` commits it. Whoever holds the lock next discards a partial folder, and moves a ready one into place.
"""

import errno
import hashlib
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from egocache.errors import EgocacheError, TakenError, log

PARTIAL, READY, BACKUP = ".partial", ".ready", ".old"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The hash of each file as we wrote it. None stands for a file of ours from a release that recorded no hash.
Hashes = Mapping[Path, str | None]


def hash_file(path: Path) -> str | None:
    """Its SHA-256, or None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> dict[str, Path]:
    """Every file at any depth, by its path within the folder."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def write_listing(listing: Path, files: Mapping[str, Path]) -> None:
    """Record the hashes of files that have no place for their own."""
    listing.write_text(json.dumps([f"{hash_file(path)} {name}" for name, path in files.items()], indent=0), "utf-8")


def read_listing(listing: Path, files: Mapping[str, Path]) -> dict[Path, str | None]:
    """The hashes that the listing records for any of these files, and the hash of the listing itself."""
    try:
        entries = [entry.partition(" ") for entry in json.loads(listing.read_bytes()) if isinstance(entry, str)]
    except (OSError, ValueError, TypeError, RecursionError):
        entries = []
    listed = {files[name]: recorded for recorded, _, name in entries if name in files}
    return {**listed, listing: hash_file(listing)}


def require_ours(paths: Iterable[Path], ours: Hashes, option: str = "--out") -> None:
    """Refuse if replacing one of these files would lose the user's work."""
    for path in filter(os.path.lexists, paths):
        if path.is_file() and (not path.stat().st_size or (path in ours and ours[path] in (None, hash_file(path)))):
            continue
        cause = "has changes that would be lost" if path in ours else "is not a file that this command wrote"
        raise TakenError(f"{path}: {cause}, so it is left alone", option=option)


def require_writable(folder: Path) -> None:
    """Check, without writing, that the folder could be written in. It need not exist yet."""
    nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
    if not nearest.is_dir():
        raise EgocacheError(f"{nearest}: is not a folder, so nothing can be written in it")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise EgocacheError(f"{nearest}: you have no permission to write in this folder")


def is_being_placed(output: Path) -> bool:
    """Whether it is committed but only partly moved into place. The next reservation finishes the move."""
    return (ready := _hidden(output, READY)).is_dir() and not ready.is_symlink()


class Reservation:
    """The right to write one output. Get it from `reserve`."""

    def __init__(self, output: Path) -> None:
        self.output, self._partial = output, _hidden(output, PARTIAL)
        self.draft = self._partial / output.name  # write here; files beside it will go beside `output`

    def commit(self, ours: Hashes) -> None:
        """Put the drafts in place of `ours`, the files of an earlier output. All other files stay."""
        parent = self.output.parent
        for path in (path for path in ours if ours[path] is None and path.is_file()):
            draft = self._partial / path.relative_to(parent)
            if draft.exists() and hash_file(draft) != hash_file(path):
                shutil.copyfile(path, f"{draft}{BACKUP}")
                log.warning(
                    f"{path} has no recorded hash to show that it is unchanged, so it is kept as {path}{BACKUP}"
                )
        drafts = {parent / name: path for name, path in files_in(self._partial).items()}
        require_ours(drafts, ours)
        for folder in {path.parent for path in drafts}:
            require_writable(folder)
        for path in drafts.values():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in ours.keys() - drafts.keys():
            if ours[path] and ours[path] == hash_file(path):
                path.unlink()
        self._partial.rename(_hidden(self.output, READY))
        self.settle()

    def settle(self) -> None:
        """Finish what was committed, by this command or by one that was killed, and discard what was not."""
        shutil.rmtree(self._partial, ignore_errors=True)
        if is_being_placed(self.output):
            _move(_hidden(self.output, READY), self.output.parent)


@contextmanager
def reserve(output: Path) -> Iterator[Reservation]:
    """Lock an output. The system drops the lock when its holder dies, so a killed command blocks nobody."""
    require_writable(output.parent)
    output.parent.mkdir(parents=True, exist_ok=True)
    reservation, lock = Reservation(output), FileLock(_hidden(output, ".lock"))
    with _exiting_on_sigterm():
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise TakenError(f"{output}: another command is writing it", "wait for that") from None
        try:
            reservation.settle()
            reservation.draft.parent.mkdir()
            yield reservation
        except OSError as error:
            if error.errno not in NO_ROOM or error.filename:
                raise
            # A failed write() doesn't say which file it was.
            raise OSError(error.errno, os.strerror(error.errno), str(output)) from None
        finally:
            try:
                reservation.settle()
            finally:
                with suppress(OSError):  # Windows can't delete an open file
                    Path(lock.lock_file).unlink()
                lock.release()


def _hidden(output: Path, suffix: str) -> Path:
    return output.with_name(f".{output.name}{suffix}")


def _move(source: Path, target: Path) -> None:
    """A new folder arrives in one step. One that is there already is filled, as it may hold the user's files."""
    if source.is_dir() and not source.is_symlink() and target.is_dir():
        for each in sorted(source.iterdir()):
            _move(each, target / each.name)
        source.rmdir()
    else:
        shutil.move(source, target)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Slurm and `kill` send SIGTERM, which by default would end Python without cleaning up."""
    unhandled = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if unhandled:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if unhandled:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

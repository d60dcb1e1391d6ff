"""Writes a command's output safely: one command at a time, all or nothing, and never over a user's file.

For an output called NAME, a command locks `.NAME.lock` and writes into `.NAME.partial`. Renaming that folder to
`.NAME.ready` commits it. Whoever holds the lock next discards a partial folder, and moves a ready one into place.
"""

import errno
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
from egocache.files.hashes import hash_if_present
from egocache.files.writing import PARTIAL

READY = ".ready"
BACKUP = ".old"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The hash of each file as we wrote it. None stands for a file of ours from a release that recorded no hash.
Hashes = Mapping[Path, str | None]


def files_in(folder: Path) -> dict[str, Path]:
    """Every file at any depth, by its path within the folder."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def listing_beside(output: Path) -> Path:
    """Where the listing of an output goes, unless the output has a folder of its own."""
    return _hidden(output, ".written.json")


def write_listing(listing: Path, files: Mapping[str, Path]) -> None:
    """Record the hashes of these files, each under its name, so that a later command can tell that they are ours."""
    entries = [f"{hash_if_present(path)} {name}" for name, path in files.items()]
    listing.write_text(json.dumps(entries, indent=0), "utf-8")


def read_listing(listing: Path, files: Mapping[str, Path]) -> dict[Path, str | None]:
    """The hashes that the listing records for any of these files, and the hash of the listing itself."""
    try:
        entries = [entry for entry in json.loads(listing.read_bytes()) if isinstance(entry, str)]
    except (OSError, ValueError, TypeError, RecursionError):
        entries = []
    hashes: dict[Path, str | None] = {}
    for entry in entries:
        recorded, _, name = entry.partition(" ")
        if name in files:
            hashes[files[name]] = recorded
    hashes[listing] = hash_if_present(listing)
    return hashes


def is_as_written(path: Path, ours: Hashes) -> bool:
    """Whether we wrote this file, and nothing shows that it has been edited since."""
    if path not in ours or not path.is_file():
        return False
    return ours[path] is None or ours[path] == hash_if_present(path)


def require_ours(paths: Iterable[Path], ours: Hashes, option: str = "--out") -> None:
    """Refuse if replacing one of these files would lose the user's work."""
    for path in filter(os.path.lexists, paths):
        is_empty = path.is_file() and not path.stat().st_size
        if is_empty or is_as_written(path, ours):
            continue
        cause = "has changes that would be lost" if path in ours else "is not a file that this command wrote"
        raise TakenError(f"{path}: {cause}, so it is left alone", option=option)


def check_single_file(output: Path) -> None:
    """Raise the error that `write_single_file` would. Call it before any long work; it writes nothing."""
    require_writable(output.parent)
    if not is_being_placed(output):
        require_ours([output], _single_file_as_written(output))


def write_single_file(output: Path, data: bytes) -> None:
    """Write an output that is one file, with its listing. It replaces only an unedited output of an earlier command."""
    with reserve(output) as reservation:
        reservation.draft.write_bytes(data)
        write_listing(listing_beside(reservation.draft), {output.name: reservation.draft})
        reservation.commit(_single_file_as_written(output))


def _single_file_as_written(output: Path) -> Hashes:
    return read_listing(listing_beside(output), {output.name: output})


def require_writable(folder: Path) -> None:
    """Check, without writing, that the folder could be written in. It need not exist yet."""
    nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
    if not nearest.is_dir():
        raise EgocacheError(f"{nearest}: is not a folder, so nothing can be written in it")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise EgocacheError(f"{nearest}: you have no permission to write in this folder")


def is_being_placed(output: Path) -> bool:
    """Whether it is committed but only partly moved into place. The next reservation finishes the move."""
    ready = _hidden(output, READY)
    return ready.is_dir() and not ready.is_symlink()


class Reservation:
    """The right to write one output. Get it from `reserve`."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self._partial = _hidden(output, PARTIAL)
        self.draft = self._partial / output.name  # write here; files beside it will go beside `output`

    def commit(self, ours: Hashes) -> None:
        """Put the drafts in place of `ours`, the files of an earlier output. All other files stay."""
        parent = self.output.parent
        self._back_up_unhashed(ours)
        drafts = {parent / name: path for name, path in files_in(self._partial).items()}
        require_ours(drafts, ours)
        for folder in {path.parent for path in drafts}:
            require_writable(folder)
        for path in drafts.values():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in ours.keys() - drafts.keys():
            if ours[path] and ours[path] == hash_if_present(path):
                path.unlink()
        self._partial.rename(_hidden(self.output, READY))
        self.settle()

    def _back_up_unhashed(self, ours: Hashes) -> None:
        unhashed = [path for path in ours if ours[path] is None and path.is_file()]
        for path in unhashed:
            draft = self._partial / path.relative_to(self.output.parent)
            if draft.exists() and hash_if_present(draft) != hash_if_present(path):
                shutil.copyfile(path, f"{draft}{BACKUP}")
                log.warning(
                    f"{path} has no recorded hash to show that it is unchanged, so it is kept as {path}{BACKUP}"
                )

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
    reservation = Reservation(output)
    lock = FileLock(_hidden(output, ".lock"))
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
        for child in sorted(source.iterdir()):
            _move(child, target / child.name)
        source.rmdir()
    else:
        shutil.move(source, target)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Slurm and `kill` send SIGTERM, which by default would end Python without cleaning up."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = in_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if unhandled:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if unhandled:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

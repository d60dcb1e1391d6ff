"""The locks that keep writers apart."""

import errno
from pathlib import Path

from filelock import FileLock, Timeout

from egocache.errors import EgocacheError
from egocache.files.writing import PARTIAL

LOCKS = ".locks"
INDEX_LOCK = "_index"
NOT_CONTENT = {LOCKS, PARTIAL, "lost+found"}  # a folder with only these counts as empty
PATIENCE = 1800  # seconds to wait for another job's lock
UNSUPPORTED = (errno.ENOLCK, errno.EOPNOTSUPP)
USE_FLOCK = "put the cache on a file system with working locks (on Lustre, that is the `flock` mount option)"


class Lock:
    """One writer at a time. The system drops it when its holder dies, so a kill leaves nothing to clean up.

    Where there is no `flock`, filelock uses a marker file. That can outlive a kill, so no lock is awaited for ever.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(path, thread_local=False)

    def take(self, seconds: float = 0) -> bool:
        """Try to take the lock, for so long. Returns False if another process still holds it."""
        try:
            self._lock.acquire(timeout=seconds)
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            raise EgocacheError(f"{self._path}: can't be locked; {USE_FLOCK}") from None
        return True

    def release(self) -> None:
        self._lock.release()

    def require_free(self) -> None:
        """For a caller that has done its own waiting."""
        if not self.take():
            raise self._still_held()
        self.release()

    def __enter__(self) -> None:
        if not self.take(PATIENCE):
            raise self._still_held()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _still_held(self) -> EgocacheError:
        return EgocacheError(
            f"{self._path}: is another job's lock, and was not released within {PATIENCE / 60:.0f} minutes. If that "
            "job is still running, run this command again when it has ended. If no job is writing to this cache, "
            f"delete {self._path.parent} first. So that a killed job leaves no lock behind, {USE_FLOCK}"
        )


def lock(root: Path, name: str) -> Lock:
    (root / LOCKS).mkdir(parents=True, exist_ok=True)
    return Lock(root / LOCKS / name)

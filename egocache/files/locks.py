"""The locks that keep writers apart."""

import errno
import time
from pathlib import Path

from filelock import FileLock, Timeout

from egocache.errors import EgocacheError
from egocache.files.writing import PARTIAL

LOCKS, INDEX_LOCK = ".locks", "_index"
NOT_CONTENT = {LOCKS, PARTIAL, "lost+found"}  # a folder with only these counts as empty
MARKER_PATIENCE = 60  # seconds to wait for a lock that may be a dead job's
NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}
USE_FLOCK = "put the cache on a file system with working locks (on Lustre, that is the `flock` mount option)"


class Lock:
    """One writer at a time. The system drops it when its holder dies, so a kill leaves nothing to clean up.

    Where there is no `flock`, filelock falls back on a marker file. That outlives a kill, so it isn't awaited for ever.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, FileLock(path, thread_local=False)
        self._first_try: float | None = None

    def take(self) -> bool:
        """Try to take the lock. Returns False while another process holds it."""
        self._first_try = self._first_try or time.monotonic()
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            if time.monotonic() - self._first_try > MARKER_PATIENCE and _lacks_flock(self._path):
                raise EgocacheError(
                    f"{self._path}: is another job's lock, and on this file system a lock outlives a killed job. Once "
                    f"no job is writing to this cache, delete {self._path.parent} and run the command again. "
                    f"To avoid this, {USE_FLOCK}"
                ) from None
            return False
        except (OSError, NotImplementedError) as error:  # the latter is how older filelock says it
            if isinstance(error, OSError) and error.errno not in NO_FLOCK:
                raise
            raise EgocacheError(f"{self._path}: can't be locked; {USE_FLOCK}") from None
        return True

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        while not self.take():
            time.sleep(0.05)

    def __exit__(self, *_: object) -> None:
        self.release()


def _lacks_flock(path: Path) -> bool:
    try:
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:  # Windows has no fcntl, and has locks of its own
        return getattr(error, "errno", None) in NO_FLOCK
    return False


def lock(root: Path, name: str) -> Lock:
    (root / LOCKS).mkdir(parents=True, exist_ok=True)
    return Lock(root / LOCKS / name)

"""Chooses a run's folder and commits the run there. It replaces only an earlier copy of itself."""

import glob
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from egocache import EgocacheError
from egocache.errors import TakenError
from egocache.files import outputs
from egocache.files.outputs import Reservation
from egocache.files.writing import PARTIAL
from heads.notices import log
from heads.runs.differences import differences
from heads.runs.folder import RUN_FILE, files_as_written, open_folder, read_record, record_hashes
from heads.runs.record import Record
from heads.runs.run import Run, run_in
from heads.training.checkpoint import TuningCheckpoint


@contextmanager
def reserve_run(out: str | Path | None, default: Path, record: Record) -> Iterator[Reservation]:
    """Reserve `out` for this run. Without `out`, reserve the default, numbered if it is taken."""
    if out is None:
        _clear_leftovers(default)
    candidates = _numbered(default) if out is None else [Path(out)]
    with ExitStack() as held:
        for folder in candidates:
            try:
                reservation = held.enter_context(outputs.reserve(_by_its_own_name(folder)))
                _require_free(reservation.output, record)
                break
            except TakenError as error:
                if out is not None:
                    raise
                held.close()
                if _holds(folder, record):
                    log.warning(f"this run gets a new folder, because of {error.cause}")
        reservation.draft.mkdir()
        yield reservation


def commit_run(reservation: Reservation) -> Run:
    folder = reservation.output
    record_hashes(reservation.draft)
    replaced = files_as_written(folder) if (folder / RUN_FILE).exists() else {}
    reservation.commit(replaced)
    return run_in(open_folder(folder, just_hashed=True))


def find_folder(default: Path, record: Record) -> Path:
    """The folder that `reserve_run` would take if no other command ran. This writes nothing."""
    for folder in _numbered(default):
        with suppress(TakenError):
            _require_free(folder, record)
            break
    return folder


def is_finished(folder: Path, record: Record) -> bool:
    """Whether the folder holds this same run, with none of its files missing."""
    if not _holds(folder, record):
        return False
    return all(path.is_file() and path.stat().st_size for path in files_as_written(folder))


def _holds(folder: Path, record: Record) -> bool:
    try:
        stored, _ = read_record(folder)
    except EgocacheError:
        return False
    return not differences(stored, record)


def _numbered(default: Path) -> Iterator[Path]:
    yield default
    for number in itertools.count(2):
        yield default.with_name(f"{default.name}-{number}")


def _clear_leftovers(default: Path) -> None:
    """A killed command may get another number this time, so the drafts of every number are cleared."""
    for draft in default.parent.glob(f".{glob.escape(default.name)}-[0-9]*{PARTIAL}"):
        folder = draft.with_name(draft.stem.removeprefix("."))
        with suppress(TakenError), outputs.reserve(folder):
            pass


def _by_its_own_name(folder: Path) -> Path:
    """Through a link, or given as ".", the drafts still belong beside the folder itself."""
    if folder.name in ("", "..") or folder.is_symlink():
        return folder.resolve()
    return folder


def _require_free(folder: Path, record: Record) -> None:
    if (folder / RUN_FILE).exists():
        _require_same_run(folder, record)
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TakenError(f"{folder}: holds other files", "move them")
    elif record.tuning:
        TuningCheckpoint.beside(folder, record.tuning).require_ours()


def _require_same_run(folder: Path, record: Record) -> None:
    try:
        stored, _ = read_record(folder)
    except EgocacheError as error:
        raise TakenError(str(error), "move that folder") from None
    found = differences(stored, record)
    if found:
        raise TakenError(f"{folder}: holds a different run ({'; '.join(found)})")
    ours = files_as_written(folder)
    outputs.require_ours(ours, ours)

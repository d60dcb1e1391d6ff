"""Which folder a run goes into, and committing it there."""

import glob
import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from egocache import EgocacheError
from heads.runs import folder as runs
from heads.runs import outputs
from heads.runs.outputs import Reservation, TakenError, log
from heads.settings import Settings

IDENTITY = ("streams", "labels_digest", "media_digest", "evaluation", "tuning")  # with the settings


@contextmanager
def reserve_run(out: str | Path | None, default: Path, record: Mapping[str, Any]) -> Iterator[Reservation]:
    """A folder where writing this run loses nothing. The default gets a number if it has to."""
    if out is None:
        # A killed command may get another number this time, so the leftovers of every number are cleared.
        for left in default.parent.glob(f".{glob.escape(default.name)}-[0-9]*{outputs.PARTIAL}"):
            with suppress(TakenError), outputs.reserve(left.with_name(left.stem[1:])):
                pass
    with ExitStack() as held:
        for folder in _numbered(default) if out is None else [Path(out)]:
            try:
                # Through a link, or given as ".", the drafts still belong beside the folder itself.
                named = folder.name not in ("", "..") and not folder.is_symlink()
                reservation = held.enter_context(outputs.reserve(folder if named else folder.resolve()))
                _require_free(reservation.output, record)
                break
            except TakenError as error:
                if out is not None:
                    raise
                held.close()
                if holds(folder, record):
                    log.warning(f"this run gets a new folder, because of {str(error).partition(';')[0]}")
        reservation.draft.mkdir()
        yield reservation


def commit_run(reservation: Reservation) -> runs.Run:
    folder = reservation.output
    runs.record_hashes(reservation.draft)
    reservation.commit(runs.files_as_written(folder) if (folder / runs.RUN_FILE).exists() else {})
    return runs.open_run(folder)


def find_folder(default: Path, record: Mapping[str, Any]) -> Path:
    """The one that `reserve_run` would take if no other command were at work. It writes nothing."""

    def is_free(folder: Path) -> bool:
        with suppress(TakenError):
            _require_free(folder, record)
            return True
        return False

    return next(filter(is_free, _numbered(default)))


def holds(folder: Path, record: Mapping[str, Any]) -> bool:
    """Whether this very run was made there before, perhaps by a release with fewer settings."""
    try:
        earlier, settings = runs.read_record(folder / runs.RUN_FILE)
    except EgocacheError:
        return False
    now = json.loads(json.dumps(record))
    # A tuned run's streams are unknown until it is trained. They follow from where it started.
    keys = ["tuning"] if now.get("tuning") else IDENTITY
    return settings == Settings(**now["settings"]) and all(earlier.get(key) == now.get(key) for key in keys)


def is_finished(folder: Path, record: Mapping[str, Any]) -> bool:
    """Whether it holds this run, with none of its files missing."""
    return holds(folder, record) and all(
        path.is_file() and path.stat().st_size for path in runs.files_as_written(folder)
    )


def checkpoint_of(folder: Path) -> Path:
    """Where a tuning keeps its progress until its run is committed."""
    return folder.resolve().with_name(f"{folder.resolve().name}.checkpoint")


def is_checkpoint_of(checkpoint: Path, tuning: Mapping[str, Any]) -> bool | None:
    """None if it is absent or damaged."""
    try:
        with safe_open(checkpoint, "np") as file:
            return (file.metadata() or {}).get("identity") == json.dumps(tuning)
    except (OSError, SafetensorError):
        return None


def _numbered(default: Path) -> Iterator[Path]:
    yield default
    yield from (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))


def _require_free(folder: Path, record: Mapping[str, Any]) -> None:
    if (folder / runs.RUN_FILE).exists():
        try:
            ours = runs.files_as_written(folder)
        except EgocacheError as error:
            raise TakenError(f"{error}; move that folder, or choose another --out") from None
        if not holds(folder, record):
            raise TakenError(f"{folder}: holds a run with other settings, features or labels; choose another --out")
        outputs.require_ours(ours, ours)
    elif folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise TakenError(f"{folder}: holds other files; choose another --out")
    elif record["tuning"] and is_checkpoint_of(checkpoint := checkpoint_of(folder), record["tuning"]) is False:
        raise TakenError(f"{checkpoint}: is of a tuning with other settings; delete it or choose another --out")

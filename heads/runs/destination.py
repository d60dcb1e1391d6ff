"""Chooses the folder that a run goes into, and commits it there. It replaces only an earlier copy of the same run."""

import glob
import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from egocache import EgocacheError
from egocache.errors import TakenError
from egocache.files import outputs
from egocache.files.outputs import Reservation
from egocache.terminal.wording import changes
from heads.models.responses import train_alike
from heads.notices import log
from heads.runs.checks import settings_in
from heads.runs.folder import RUN_FILE, files_as_written, read_record, record_hashes
from heads.runs.run import Run, open_run
from heads.runs.streams import stream_differences, stream_in

COMMAND_OF = {"tuning": "tune", "evaluation": "eval"}
HASHED = {  # what to say of the entries whose values would mean nothing to a reader
    "labels_digest": "the recordings, their labels or their splits differ",
    "media_digest": "the media, channels or boxes that are read differ",
    "folds": "the recordings fall into other folds",
    "code": "the head's code differs",
    "predictions": "the predictions differ, or only one was scored with --fixed",
    "heads": "other heads are scored",
    "from": "the tuning starts from another head, or from other features or labels",
}


@contextmanager
def reserve_run(out: str | Path | None, default: Path, record: Mapping[str, Any]) -> Iterator[Reservation]:
    """Reserve `out` for this run. Without `out`, reserve the default, with a number added if it is taken."""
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
                if _holds(folder, record):
                    log.warning(f"this run gets a new folder, because of {error.cause}")
        reservation.draft.mkdir()
        yield reservation


def commit_run(reservation: Reservation) -> Run:
    folder = reservation.output
    record_hashes(reservation.draft)
    reservation.commit(files_as_written(folder) if (folder / RUN_FILE).exists() else {})
    return open_run(folder)


def find_folder(default: Path, record: Mapping[str, Any]) -> Path:
    """The folder that `reserve_run` would take if no other command were running. This writes nothing."""
    for folder in _numbered(default):
        with suppress(TakenError):
            _require_free(folder, record)
            break
    return folder


def is_finished(folder: Path, record: Mapping[str, Any]) -> bool:
    """Whether the folder holds this same run, with none of its files missing."""
    return _holds(folder, record) and all(path.is_file() and path.stat().st_size for path in files_as_written(folder))


def _holds(folder: Path, record: Mapping[str, Any]) -> bool:
    with suppress(EgocacheError):
        return not _differences(folder, record)
    return False


def _differences(folder: Path, record: Mapping[str, Any]) -> list[str]:
    """How this run differs from the one in the folder. A setting that an older release lacked counts as its default."""
    (then, settings), now = read_record(folder / RUN_FILE), json.loads(json.dumps(record))
    found = list(changes(asdict(settings)(settings_in(folder, now))).values())
    found += [HASHED[key] for key in ("code", "predictions") if then.get(key) != now[key]]
    if "behaviour" in now and "behaviour" not in then:
        found.append("the old run doesn't record what its head returns")
    elif "behaviour" in now and not found and not train_alike(then["behaviour"], now["behaviour"]):
        found.append("the head's code gives other logits for the same inputs")
    if settings.folds and not found and then.get("folds") != now.get("folds"):
        found.append(HASHED["folds"])
    # A tuned run's streams are unknown until it is trained. They follow from its `tuning`, which says where it started.
    for part in ("tuning",) if now["tuning"] else ("tuning", "evaluation"):
        if bool(then.get(part)) != bool(now[part]):
            return [*found, f"only {'the new' if now[part] else 'the old'} run comes from `heads {COMMAND_OF[part]}`"]
        changed = changes(then.get(part) or {}, now[part] or {})
        found += [HASHED.get(key, phrase) for key, phrase in changed.items()]
    if now["tuning"]:
        return found
    for name in {**then["streams"], **now["streams"]}:
        stream = stream_in(now, name)
        if stream and name in then["streams"]:
            found += [f"the {name} stream's {cause}" for cause in stream_differences(then, name, stream).values()]
        else:
            found.append(f"the {name} stream differs")
    return found + [HASHED[key] for key in ("labels_digest", "media_digest") if then.get(key) != now[key]]


def _numbered(default: Path) -> Iterator[Path]:
    yield default
    yield from (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))


def _require_free(folder: Path, record: Mapping[str, Any]) -> None:
    if (folder / RUN_FILE).exists():
        try:
            ours = files_as_written(folder)
        except EgocacheError as error:
            raise TakenError(str(error), "move that folder") from None
        if differences := _differences(folder, record):
            raise TakenError(f"{folder}: holds a different run ({'; '.join(differences)})")
        outputs.require_ours(ours, ours)
    elif folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise TakenError(f"{folder}: holds other files", "move them")
    elif record["tuning"]:
        from heads.training.checkpoint import TuningCheckpoint  # it needs torch, which choosing a fit's folder doesn't

        TuningCheckpoint.beside(folder, record["tuning"]).require_ours()

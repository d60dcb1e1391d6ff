"""The run folder, format version 1: see docs/heads.md."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from egocache import EgocacheError
from heads.settings import Settings

FORMAT_VERSION = 1
RUN_FILE, METRICS_FILE = "run.json", "metrics.json"
HEAD_FILE, PREDICTIONS_FILE = "head.safetensors", "predictions.parquet"
IDENTITY = ("settings", "streams", "labels_digest", "media_digest")


@dataclass(frozen=True)
class Run:
    """A finished run. Get one from `fit` or `open_run`."""

    path: Path
    settings: Settings
    streams: Mapping[str, str]  # the id of each stream that it read
    labels_digest: str  # of the speech, wearers and split of the recordings that it read
    parameters: int  # trainable, in one head
    random_weights: bool  # with this or `synthetic`, the scores are not accuracy
    synthetic: bool
    metrics: Mapping[str, Any]  # the content of metrics.json

    def predictions(self, seed: int) -> pa.Table:
        """A row for each scored pair of cutoff and horizon."""
        path = seed_folder(self.path, seed) / PREDICTIONS_FILE
        try:
            return pq.read_table(path, page_checksum_verification=True)
        except (OSError, pa.ArrowException):
            raise EgocacheError(f"{path}: is missing or damaged") from None


def seed_folder(run: Path, seed: int) -> Path:
    return run / f"seed-{seed}"


def open_run(path: str | Path) -> Run:
    """Open a run for reading. It needs no cache."""
    path = Path(path)
    record, metrics = _read_json(path / RUN_FILE), _read_json(path / METRICS_FILE)
    try:
        if (version := record["format_version"]) != FORMAT_VERSION:
            raise EgocacheError(
                f"{path}: is in format {version!r}, and this egocache reads {FORMAT_VERSION}; upgrade it"
            )
        facts = {
            name: record[name] for name in ("streams", "labels_digest", "parameters", "random_weights", "synthetic")
        }
        return Run(path, Settings(**record["settings"]), metrics=metrics, **facts)
    except (KeyError, TypeError) as error:
        raise EgocacheError(f"{path / RUN_FILE}: is not as `heads fit` writes it ({error!r})") from None


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise EgocacheError(f"{path}: is missing or damaged, so this is not a finished run") from None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")


def _is_free(path: Path, record: Mapping[str, Any]) -> bool:
    """Whether writing there loses nothing: it is new, empty, or this very run made before."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return True
    if not (path / RUN_FILE).is_file():
        return False
    earlier = _read_json(path / RUN_FILE)
    return isinstance(earlier, dict) and all(
        earlier.get(key) == json.loads(json.dumps(record[key])) for key in IDENTITY
    )


def choose_folder(out: Path | None, name: str, record: Mapping[str, Any]) -> Path:
    if out is None:
        folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return next(folder for folder in folders if _is_free(folder, record))
    if not _is_free(out, record):
        held = "a run with other settings, features or labels" if (out / RUN_FILE).is_file() else "other files"
        raise EgocacheError(f"{out}: holds {held}; choose another --out")
    return out


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A folder to write in. Its files move into `folder` only if the block ends well, and run.json moves last."""
    parent = folder.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-run-", dir=parent) as scratch:
        yield Path(scratch)
        files = [path for path in Path(scratch).rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == RUN_FILE):
            target = folder / path.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)

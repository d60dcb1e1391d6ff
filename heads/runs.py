"""The run folder, format version 2, and 1 for reading: see docs/heads.md."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from egocache import EgocacheError
from heads.run_schema import check_metrics, check_record, damaged, typed
from heads.settings import Settings, fusion_of
from heads.targets import CLASSES

FORMAT_VERSION = 2
RUN_FILE, METRICS_FILE, TIMELINES_FILE = "run.json", "metrics.json", "timelines.parquet"
HEAD_FILE, PREDICTIONS_FILE, ATTENTION_FILE = "head.safetensors", "predictions.parquet", "attention.parquet"
ADAPTER_FOLDER = "adapter"
PREDICTION_COLUMNS = {f"p_{name}": pa.float32() for name in CLASSES} | {f"y_{name}": pa.bool_() for name in CLASSES}
IDENTITY = ("streams", "labels_digest", "media_digest", "evaluation", "tuning")  # with the settings


@dataclass(frozen=True)
class Run:
    """A finished run. Get one from `fit`, `evaluate` or `open_run`."""

    path: Path
    settings: Settings
    streams: Mapping[str, str]  # the id of each stream that it read
    labels_digest: str  # of the speech, wearers and split of the recordings that it read
    parameters: int  # trainable, in one head
    random_weights: bool  # with this or `synthetic`, the scores are not accuracy
    synthetic: bool
    metrics: Mapping[str, Any]  # the content of metrics.json
    _record: Mapping[str, Any] = field(default_factory=dict, repr=False)  # the content of run.json

    @property
    def thresholds(self) -> Mapping[str, Mapping[str, float | None]] | None:
        """Frozen on dev, by seed (as text) or control; None unless it was calibrated."""
        return (self._record.get("calibration") or {}).get("thresholds")

    @property
    def deployable(self) -> bool:
        """False where it reads speech labels."""
        return not fusion_of(self.settings).reads_labels

    def predictions(self, seed: int) -> pa.Table:
        """A row for each scored pair of cutoff and horizon."""
        return read_table(seed_folder(self.path, seed) / PREDICTIONS_FILE, PREDICTION_COLUMNS)


def record_of(run: Run) -> Mapping[str, Any]:
    return run._record


def read_table(path: Path, columns: Mapping[str, pa.DataType]) -> pa.Table:
    """A Parquet file that must have these columns. Only a column of lists may have empty cells."""
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file, page_checksum_verification=True).read()
    except (OSError, pa.ArrowException):
        raise EgocacheError(f"{path}: is missing or damaged") from None
    for name, kind in columns.items():
        if table.column_names.count(name) != 1 or table[name].type != kind:
            raise damaged(path, f"it has no column {name!r} of {kind}")
        if table[name].null_count and not pa.types.is_list(kind):
            raise damaged(path, f"its column {name!r} has empty cells")
    return table


def seed_folder(run: Path, seed: int) -> Path:
    return run / f"seed-{seed}"


def open_run(path: str | Path) -> Run:
    """Open a run for reading. It needs no cache."""
    path = Path(path)
    record, settings = _read_record(path / RUN_FILE)
    check_metrics(path / METRICS_FILE, metrics := _read_json(path / METRICS_FILE), record)
    facts = {name: record[name] for name in ("streams", "labels_digest", "parameters", "random_weights", "synthetic")}
    return Run(path, settings, metrics=metrics, _record=record, **facts)


def _read_record(path: Path) -> tuple[dict[str, Any], Settings]:
    record = typed(path, _read_json(path), dict)
    if (version := record.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise EgocacheError(
            f"{path.parent}: is in format {version!r}, and this egocache reads up to {FORMAT_VERSION}; upgrade it"
        )
    return record, check_record(path, record)


def as_run(run: Run | str | Path) -> Run:
    return run if isinstance(run, Run) else open_run(run)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        raise EgocacheError(f"{path}: is missing or damaged, so this is not a finished run") from None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")


def holds(path: Path, record: Mapping[str, Any]) -> bool:
    """Whether this very run was made there before, perhaps by a release with fewer settings."""
    if not (path / RUN_FILE).is_file():
        return False
    (earlier, settings), now = _read_record(path / RUN_FILE), json.loads(json.dumps(record))
    # A tuned run's streams are unknown until it is trained. They follow from where it started.
    keys = ["tuning"] if now.get("tuning") else IDENTITY
    return settings == Settings(**now["settings"]) and all(earlier.get(key) == now.get(key) for key in keys)


def choose_folder(out: str | Path | None, default: Path, record: Mapping[str, Any]) -> Path:
    """One where writing loses nothing. The default gets a number if it has to."""

    def is_free(path: Path) -> bool:
        return not path.exists() or (path.is_dir() and not any(path.iterdir())) or holds(path, record)

    if out is None:
        numbered = (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))
        return next(filter(is_free, itertools.chain([default], numbered)))
    if not is_free(out := Path(out)):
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

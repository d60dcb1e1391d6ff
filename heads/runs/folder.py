"""Opens a run's folder, and checks each of its files against the hash that the run records."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from egocache import EgocacheError, explain_path
from egocache.files.hashes import hash_bytes, hash_file, hash_if_present
from egocache.files.outputs import files_in
from egocache.files.parquet import open_parquet
from egocache.files.validation import Malformed, read_json
from heads.labels.targets import CLASSES
from heads.runs.consistency import damaged
from heads.runs.metrics_file import check_metrics
from heads.runs.record import Record
from heads.runs.upgrade import checksum_of, parse_record
from heads.scores.threads import in_threads
from heads.settings import Settings

RUN_FILE = "run.json"
METRICS_FILE = "metrics.json"
TIMELINES_FILE = "timelines.parquet"
HEAD_FILE = "head.safetensors"
PREDICTIONS_FILE = "predictions.parquet"
ATTENTION_FILE = "attention.parquet"
FILE_NAMES = (RUN_FILE, METRICS_FILE, TIMELINES_FILE, HEAD_FILE, PREDICTIONS_FILE, ATTENTION_FILE)
ABOUT_FILE = "about.txt"  # only a run that comes with the package has one
ADAPTER_FOLDER = "adapter"
SHIPPED = {"timing": Path(__file__).parents[1] / "shipped" / "timing"}  # the runs that come with the package
PREDICTION_COLUMNS = {
    **{f"p_{name}": pa.float32() for name in CLASSES},
    **{f"y_{name}": pa.bool_() for name in CLASSES},
}


@dataclass(frozen=True)
class RunFolder:
    """A run's folder, whose files have been checked."""

    path: Path
    settings: Settings
    # These two are for use inside the package, and are not part of the public API.
    record: Record = field(repr=False)
    stored_metrics: Mapping[str, Any] = field(repr=False)  # by whichever rules they were written


def seed_folder(run: Path, seed: int) -> Path:
    return run / f"seed-{seed}"


def find_run(name: str | Path) -> Path:
    """The folder of that name, or else the run of that name that comes with the package."""
    path = Path(name)
    return path if path.is_dir() else SHIPPED.get(str(path), path)


def short_name(path: Path) -> str:
    """What a user would type for the run in this folder."""
    return path.name if find_run(path.name) == path else str(path)


def open_folder(path: Path, just_hashed: bool = False) -> RunFolder:
    # A run that has only lost its run.json is reported as damaged, below.
    if not any((path / name).exists() for name in (RUN_FILE, METRICS_FILE)):
        raise EgocacheError(
            f"{path}: is not a run. {explain_path(path)}. "
            "Give a folder that `heads fit` wrote, such as runs/easycom-qwen3b-sva"
        )
    record, settings = read_record(path)
    if not just_hashed:
        found = in_threads(hash_if_present, [path / name for name in record.files])
        for (name, recorded), sha256 in zip(record.files.items(), found, strict=True):
            _require_hash(path / name, sha256, recorded)
    metrics = _read_json(path / METRICS_FILE)
    check_metrics(path / METRICS_FILE, metrics, record)
    return RunFolder(path, settings, record, metrics)


def read_record(folder: Path) -> tuple[Record, Settings]:
    return parse_record(folder / RUN_FILE, _read_json(folder / RUN_FILE))


def read_file(run: RunFolder, path: Path) -> bytes:
    """Its hash is checked again, since the folder may have changed since it was opened."""
    if not path.is_file():
        raise EgocacheError(f"{path}: is missing or damaged")
    data = path.read_bytes()
    recorded = run.record.files.get(path.relative_to(run.path).as_posix())
    if recorded or run.record.holds.every_hash:
        _require_hash(path, hash_bytes(data), recorded)
    return data


def read_table(run: RunFolder, path: Path, columns: Mapping[str, pa.DataType], others: bool = True) -> pa.Table:
    """Read a Parquet file that must have these columns, with its `others` or without them.

    Only a column of lists may have empty cells.
    """
    data = read_file(run, path)
    try:
        file = open_parquet(data, verify_pages=True)
        table = file.read(None if others else list(columns))
    except (OSError, pa.ArrowException):
        raise EgocacheError(f"{path}: is missing or damaged") from None
    for name, kind in columns.items():
        if table.column_names.count(name) != 1 or table[name].type != kind:
            raise damaged(path, f"it has no column {name!r} of {kind}")
        if table[name].null_count and not pa.types.is_list(kind):
            raise damaged(path, f"its column {name!r} has empty cells")
    return table


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")


def record_hashes(folder: Path) -> None:
    """The last step in writing a run: run.json gets every other file's hash, and a checksum."""
    content = read_json(folder / RUN_FILE)
    files = files_in(folder)
    del files[RUN_FILE]
    content["files"] = dict(zip(files, in_threads(hash_file, files.values()), strict=True))
    content["checksum"] = checksum_of(content)
    write_json(folder / RUN_FILE, content)


def files_as_written(folder: Path) -> dict[Path, str | None]:
    """The hash of each of a run's files, or None where the run recorded none."""
    record, _ = read_record(folder)
    recorded = {folder / name: sha256 for name, sha256 in record.files.items()}
    if record.holds.every_hash:
        return {**recorded, folder / RUN_FILE: hash_file(folder / RUN_FILE)}
    ours = [path for path in files_in(folder).values() if path.name in FILE_NAMES]
    return {**dict.fromkeys(ours), **recorded}


def _require_hash(path: Path, found: str | None, recorded: str | None) -> None:
    if found is None:
        raise EgocacheError(f"{path}: is missing, so this is not a whole run")
    if found != recorded:
        raise EgocacheError(f"{path}: doesn't match its hash in {RUN_FILE}, so it was changed or damaged")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = read_json(path)
    except (OSError, ValueError, Malformed):  # Python refuses a very long number with a ValueError
        raise EgocacheError(f"{path}: is missing or damaged, so this is not a finished run") from None
    _require_finite(path, content)
    return content


def _require_finite(path: Path, content: dict[str, Any]) -> None:
    """A run stores an undefined score as null, and never as NaN."""
    unchecked: list[Any] = [content]
    while unchecked:
        value = unchecked.pop()
        if isinstance(value, dict):
            unchecked += value.values()
        elif isinstance(value, list):
            unchecked += value
        elif isinstance(value, float) and not math.isfinite(value):
            raise damaged(path, f"it holds {json.dumps(value)} in place of a number")

"""Opens a run's folder and checks its files. Runs are written in format 4; formats 1 to 3 are still read."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.parquet as pq

from egocache import EgocacheError, ami_series, explain_path
from egocache.files.outputs import files_in, hash_file
from heads.labels.targets import CLASSES
from heads.runs.checks import check_record, damaged, typed
from heads.runs.metrics_file import check_metrics
from heads.runs.record import Record
from heads.runs.upgrade import parse_record
from heads.settings import Settings

FORMAT_VERSION = 4
RUN_FILE, METRICS_FILE, TIMELINES_FILE = "run.json", "metrics.json", "timelines.parquet"
HEAD_FILE, PREDICTIONS_FILE, ATTENTION_FILE = "head.safetensors", "predictions.parquet", "attention.parquet"
ADAPTER_FOLDER = "adapter"
PREDICTION_COLUMNS = {f"p_{name}": pa.float32() for name in CLASSES} | {f"y_{name}": pa.bool_() for name in CLASSES}


@dataclass(frozen=True)
class RunFolder:
    """A run's folder, whose files have been checked."""

    path: Path
    settings: Settings
    record: Record = field(repr=False)
    _metrics: Mapping[str, Any] = field(repr=False)  # the content of metrics.json
    _record: Mapping[str, Any] = field(repr=False)  # the content of run.json


def record_of(run: RunFolder) -> Mapping[str, Any]:
    """The content of its run.json, which `checks.py` describes."""
    return run._record


def stored_metrics(run: RunFolder) -> Mapping[str, Any]:
    """The content of its metrics.json, by whichever rules that was written."""
    return run._metrics


def read_file(run: RunFolder, path: Path) -> bytes:
    """Read one of its files. The hash is checked again, since the folder may have changed since it was opened."""
    if not path.is_file():
        raise EgocacheError(f"{path}: is missing or damaged")
    data, recorded = path.read_bytes(), _recorded_hashes(run.path, run._record).get(path)
    if recorded or has_hashes(run):
        _require_hash(path, hashlib.sha256(data).hexdigest(), recorded)
    return data


def has_hashes(run: RunFolder) -> bool:
    """Whether run.json holds a hash of every file, as it does from format 3 on."""
    return "files" in run._record


def read_table(run: RunFolder, path: Path, columns: Mapping[str, pa.DataType], others: bool = True) -> pa.Table:
    """A Parquet file that must have these columns, with its `others` or not. Only lists may have empty cells."""
    data = read_file(run, path)
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        table = file.read(None if others else list(columns))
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


def open_folder(path: Path) -> RunFolder:
    # A run that has only lost its run.json is reported as damaged, below.
    if not any((path / name).exists() for name in (RUN_FILE, METRICS_FILE)):
        wanted = "Give a folder that `heads fit` wrote, such as runs/easycom-qwen3b-sva"
        raise EgocacheError(f"{path}: is not a run. {explain_path(path)}. {wanted}")
    record, settings = read_record(path / RUN_FILE)
    for file, recorded in _recorded_hashes(path, record).items():
        _require_hash(file, hash_file(file), recorded)
    check_metrics(path / METRICS_FILE, metrics := _read_json(path / METRICS_FILE), record)
    upgraded, _ = parse_record(path / RUN_FILE, _read_json(path / RUN_FILE))
    return RunFolder(path, settings, upgraded, metrics, record)


def read_record(path: Path) -> tuple[dict[str, Any], Settings]:
    record = typed(path, _read_json(path), dict)
    if (version := record.get("format_version", 0)) not in range(1, FORMAT_VERSION + 1):
        raise EgocacheError(
            f"{path.parent}: is in format {version!r}, and this egocache reads up to {FORMAT_VERSION}; upgrade it"
        )
    if (version >= 3 or "checksum" in record) and record.get("checksum") != _checksum(record):
        raise EgocacheError(f"{path}: doesn't match its checksum, so it was changed or damaged")
    if isinstance(record.get("settings"), dict) and "adapter" in record["settings"]:
        record["settings"]["gated"] = record["settings"].pop("adapter")
    settings = check_record(path, record)
    # Format 2 has no checksum, but there a stream's id is the hash of the settings that make its features again.
    for name, own in record.get("stream_settings", {}).items() if version == 2 else ():
        if record["streams"].get(name) != _checksum({"stream": name, **own})[:32]:
            raise damaged(path, f"the settings of its {name} stream don't match the stream's id")
    if record["dataset"] == "ami":  # its runs may name each meeting as a group
        for identity in record.get("recordings", {}).values():
            identity["group"] = ami_series(identity["group"])
    return record, settings


def record_hashes(folder: Path) -> None:
    """The last step in writing a run: run.json gets the hash of every other file, and a checksum of its own."""
    record = json.loads((folder / RUN_FILE).read_bytes())
    record["files"] = {name: hash_file(path) for name, path in files_in(folder).items() if name != RUN_FILE}
    write_json(folder / RUN_FILE, record | {"checksum": _checksum(record)})


def files_as_written(folder: Path) -> dict[Path, str | None]:
    """The hash of each of a run's files, or None where its format recorded none."""
    record, _ = read_record(folder / RUN_FILE)
    if "files" in record:
        return {**_recorded_hashes(folder, record), folder / RUN_FILE: hash_file(folder / RUN_FILE)}
    names = RUN_FILE, METRICS_FILE, TIMELINES_FILE, HEAD_FILE, PREDICTIONS_FILE, ATTENTION_FILE
    unhashed = dict.fromkeys(path for path in files_in(folder).values() if path.name in names)
    return {**unhashed, **_recorded_hashes(folder, record)}


def _recorded_hashes(folder: Path, record: Mapping[str, Any]) -> dict[Path, str]:
    """The hashes in run.json, by file. Format 2 has only those of its heads, and format 1 has none."""
    of_heads = {f"seed-{name}/{HEAD_FILE}": recorded for name, recorded in record.get("heads", {}).items()}
    return {folder / name: recorded for name, recorded in record.get("files", of_heads).items()}


def _require_hash(path: Path, found: str | None, recorded: str | None) -> None:
    if found is None:
        raise EgocacheError(f"{path}: is missing, so this is not a whole run")
    if found != recorded:
        raise EgocacheError(f"{path}: doesn't match its hash in {RUN_FILE}, so it was changed or damaged")


def _checksum(content: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _read_json(path: Path) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise damaged(path, f"it holds {constant} in place of a number")

    try:
        return json.loads(path.read_bytes() if path.is_file() else b"", parse_constant=refuse)
    except (OSError, ValueError, RecursionError):
        raise EgocacheError(f"{path}: is missing or damaged, so this is not a finished run") from None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")

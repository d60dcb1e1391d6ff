"""A manifest's tables of signals, held against their media and each other, and the row that each cutoff gets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from egocache import plan
from egocache.datasets.manifest.agreement import place_instants
from egocache.datasets.manifest.paths import existing_files
from egocache.datasets.manifest.signal_table import SignalTable, read_signal_table
from egocache.datasets.text import Row
from egocache.errors import EgocacheError, log
from egocache.files.hashes import digest, hash_bytes, hash_file
from egocache.recordings import Dataset, MediaError, Recording, SignalFile
from egocache.terminal.progress import progress_bar
from egocache.terminal.wording import counted, some_of

UNIT_COLUMN = "signal_time_unit"
LARGEST = float(np.finfo(np.float32).max)
COARSE = 0.01  # the share of a column's range from which rounding to float32 draws a notice
MANY_GAPS = 0.1  # the share of the rows from which empty cells do


class _Surveyed(NamedTuple):
    """What is kept of a table. Its values are read again when they are stored, since all may not fit in memory."""

    file: SignalFile
    filled: list[str]  # the columns that hold a number
    empty: list[str]
    text: list[str]


def signal_file(row: Row, folder: Path) -> SignalFile | None:
    """The table that a manifest's row names. It is read only for a cache that stores signals."""
    paths = existing_files(row, "signals", folder)
    if len(paths) > 1:
        raise EgocacheError(f"{row.where}: signals must be one file; join the tables on their time")
    return SignalFile(paths[0], row.where, row.get(UNIT_COLUMN)) if paths else None


def read_signals(dataset: Dataset, only: Sequence[str] | None, progress: bool = False) -> Dataset:
    """The dataset with every table checked, and its columns in the first table's order. `only` chooses the columns."""
    tabled = [recording for recording in dataset.recordings if recording.signals]
    with progress_bar("reading signals", "tables", tabled, shown=progress) as bar:
        tables = {recording.id: _survey(recording, only) for recording in bar}
    columns = list(only or dict.fromkeys(name for table in tables.values() for name in table.filled))
    for table in tables.values():
        _require_columns(table, columns)

    text = dict.fromkeys(name for table in tables.values() for name in table.text)
    if text and not only:
        log.warning(f"the signals leave out the columns that don't hold numbers: {some_of(text)}")
    bare = [recording.id for recording in dataset.recordings if not recording.signals]
    if bare:
        log.warning(f"no table of signals is named for {some_of(bare)}, so all cutoffs are invalid there")
    recordings = [
        replace(recording, signals=tables[recording.id].file) if recording.signals else recording
        for recording in dataset.recordings
    ]
    return replace(dataset, recordings=recordings, signal_columns=tuple(columns))


def signal_rows(recording: Recording, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """The arrays of a recording that `read_signals` gave. A row with an empty cell is invalid as a whole."""
    values = np.zeros((recording.cutoffs, len(columns)), np.float32)
    valid = np.zeros(recording.cutoffs, bool)
    file = recording.signals
    if file is not None:
        assert file.rows is not None
        table = read_signal_table(file.path)
        if _identify(hash_file(file.path), file.rows) != file.id:
            raise MediaError(f"{file.path}: changed while it was being extracted; run the same command again")
        for place, name in enumerate(columns):
            values[:, place] = table.columns[name][file.rows]
        valid = (file.rows >= 0) & ~np.isnan(values).any(1)
        values[~valid] = 0
    return {"signals": values, "signals_valid": valid}


def _identify(sha256: str, rows: np.ndarray) -> str:
    return digest([sha256, hash_bytes(rows.astype("<i8").tobytes())])


def _survey(recording: Recording, only: Sequence[str] | None) -> _Surveyed:
    file = recording.signals
    assert file is not None
    sha256 = hash_file(file.path)
    table = read_signal_table(file.path)
    columns = {name: values for name, values in table.columns.items() if not only or name in only}
    filled = {name: values for name, values in columns.items() if not np.isnan(values).all()}
    times = _times_in(table, file, recording)
    _check_range(file.path, filled, times)
    _check_gaps(file.path, filled, len(times))
    _note_repeats(file.path, filled, times)
    rows = plan.latest_signals(times, recording.cutoffs)
    empty = [name for name in columns if name not in filled]
    return _Surveyed(replace(file, rows=rows, id=_identify(sha256, rows)), list(filled), empty, table.text)


def _times_in(table: SignalTable, file: SignalFile, recording: Recording) -> np.ndarray:
    """In microseconds of the recording. A heading's unit wins over the manifest's, as it does for labels."""
    written = table.times * plan.MICROSECONDS
    if table.unit == "milliseconds":
        written = written / 1000
    row = Row(file.where, {UNIT_COLUMN: file.unit})
    return place_instants(row, UNIT_COLUMN, file.path, written, recording, has_unit=bool(table.unit))


def _check_range(path: Path, columns: dict[str, np.ndarray], times: np.ndarray) -> None:
    coarse = []
    for name, stored in columns.items():
        values = stored.astype(float)
        place = np.nanargmax(abs(values))
        if abs(values[place]) > LARGEST:
            raise EgocacheError(
                f"{path}: {name} is {values[place]:g} at {times[place] / plan.MICROSECONDS:g} s, which float32 "
                "can't hold; scale the column, or leave that cell empty"
            )
        spread = np.nanmax(values) - np.nanmin(values)
        if spread and np.nanmax(abs(values.astype(np.float32) - values)) > COARSE * spread:
            coarse.append(name)
    if coarse:
        log.warning(f"{path}: float32 keeps 7 digits, which blurs {some_of(coarse)}; subtract a constant first")


def _check_gaps(path: Path, columns: dict[str, np.ndarray], rows: int) -> None:
    incomplete = np.zeros(rows, bool)
    gaps = {}
    for name, values in columns.items():
        is_missing = np.isnan(values)
        incomplete |= is_missing
        gaps[name] = is_missing.sum()
    if incomplete.mean() <= MANY_GAPS:
        return
    found = (
        f"{path}: {incomplete.mean():.0%} of its rows have an empty cell, most often {max(gaps, key=gaps.__getitem__)}"
        ", and such a row is invalid as a whole. To keep the other columns, fill in the gaps"
    )
    if incomplete.all():
        raise EgocacheError(found)
    log.warning(found)


def _note_repeats(path: Path, columns: dict[str, np.ndarray], times: np.ndarray) -> None:
    order = np.argsort(times, kind="stable")
    repeats = np.flatnonzero(np.diff(times[order]) == 0)
    earlier = order[repeats]
    later = order[repeats + 1]
    if not all(np.array_equal(values[earlier], values[later], equal_nan=True) for values in columns.values()):
        log.warning(
            f"{path}: repeats a time in {counted(len(repeats), 'row')}, first {times[later[0]] / plan.MICROSECONDS:g} "
            "s, and only the last row of each time is used. If the rows are for several people, give each own columns"
        )


def _require_columns(table: _Surveyed, columns: Sequence[str]) -> None:
    path = table.file.path
    if not columns:
        raise EgocacheError(f"{path}: has no column of numbers beside its time")
    filled = set(table.filled)
    held = filled.union(table.empty)
    absent = [name for name in columns if name not in held]
    if absent:
        raise EgocacheError(
            f"{path}: has no numbers for {some_of(absent)}. Every table of signals needs the same columns, "
            f"here {some_of(columns)}"
        )
    empty = [name for name in columns if name not in filled]
    if empty:
        log.warning(f"{path}: has only empty cells for {some_of(empty)}, so all its cutoffs are invalid")

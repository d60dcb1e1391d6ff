"""Writing the `signals` stream. It comes from a manifest's tables, so it needs no model and decodes no media."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from egocache.datasets import Inputs
from egocache.datasets.manifest.signals import read_signals, signal_rows
from egocache.errors import EgocacheError, log
from egocache.extraction.caches import Caches
from egocache.extraction.opening import open_writer
from egocache.files.hashes import digest
from egocache.files.locks import lock
from egocache.recordings import Dataset, MediaError, Recording
from egocache.store import format
from egocache.store.destination import streams_at, update_index
from egocache.store.format import SIGNALS, Stream
from egocache.terminal.progress import progress_bar
from egocache.terminal.wording import some_of

RECIPE = 1


def add_signals(dataset: Dataset, inputs: Inputs, caches: Caches, progress: bool) -> tuple[Dataset, Caches]:
    """Read the tables if a cache is to store them. One that has signals keeps them up to date, as it does labels."""
    stored = {root: streams[SIGNALS] for root in caches if SIGNALS in (streams := streams_at(root))}
    is_asked = any(SIGNALS in settings.streams for settings in caches.values())
    has_tables = any(recording.signals for recording in dataset.recordings)
    if not dataset.recordings:
        return dataset, caches
    if not (is_asked or stored):
        if has_tables:
            log.info("the manifest's signals are stored only if --streams names signals")
        return dataset, caches
    if not has_tables:
        needs = "--streams signals needs" if is_asked else f"{next(iter(stored))}: holds signals, and so needs"
        raise EgocacheError(f"{needs} a manifest whose `signals` column names a table for at least one recording")

    begun = next((stream.columns for stream in stored.values()), ())
    dataset = read_signals(dataset, inputs.signal_columns or (None if is_asked else begun), progress)
    if set(begun) == set(dataset.signal_columns) and not inputs.signal_columns:
        dataset = replace(dataset, signal_columns=begun)  # the first table may now be one with another order
    for root, stream in stored.items():
        _require_same_columns(root, stream, dataset)
    kept_up = {
        root: replace(settings, streams=[*settings.streams, SIGNALS])
        for root, settings in caches.items()
        if root in stored and SIGNALS not in settings.streams and not settings.labels_only
    }
    return dataset, caches | kept_up


def _require_same_columns(root: Path, stream: Stream, dataset: Dataset) -> None:
    if stream.columns == dataset.signal_columns:
        return
    odd = sorted(set(stream.columns) ^ set(dataset.signal_columns))
    raise EgocacheError(
        f"{root}: holds signals with other columns than these tables, which differ in {some_of(odd) or 'their order'}; "
        "choose another folder for the cache"
    )


def signal_streams(dataset: Dataset, wanted: Collection[str]) -> dict[str, Stream]:
    """The stream of the dataset's signals, if it is among the wanted ones. Its columns say what its values mean."""
    if SIGNALS not in wanted or not dataset.signal_columns:
        return {}
    settings = {"encoder": "table", "recipe": RECIPE, "columns": list(dataset.signal_columns)}
    stream = Stream(
        name=SIGNALS,
        id=digest({"stream": SIGNALS, **settings})[:32],
        settings=settings,
        width=len(dataset.signal_columns),
        backbone="table",
        source="a manifest",
        random_weights=False,
        licence=None,
    )
    return {SIGNALS: stream}


def write_signals(
    dataset: Dataset, recordings: Collection[Recording], root: Path, streams: Collection[str], progress: bool
) -> tuple[int, dict[str, str]]:
    """Returns how many cutoffs were written, and why each failed recording did. `streams` are all that are made."""
    update_index(root, dataset, signal_streams(dataset, streams))
    written = 0
    faults = {}
    for recording in progress_bar("writing signals", "recordings", recordings, shown=progress):
        try:
            with lock(root, format.folder_name(recording.id)):
                written += _write_recording(root, recording, dataset, streams)
        except MediaError as error:
            faults[recording.id] = str(error)
    return written, faults


def _write_recording(root: Path, recording: Recording, dataset: Dataset, remade: Collection[str]) -> int:
    writer = open_writer(root, recording, [SIGNALS], list(remade))
    shards = writer.missing_shards(SIGNALS)
    if not shards:
        return 0
    arrays = signal_rows(recording, dataset.signal_columns)
    written = 0
    for shard in shards:
        cutoffs = format.shard_cutoffs(shard, recording.cutoffs)
        rows = {name: array[cutoffs.start - 1 : cutoffs.stop - 1] for name, array in arrays.items()}
        writer.write_shard(shard, rows, [SIGNALS], None)
        written += len(cutoffs)
    return written

"""Writing a cache's labels and no features. It needs no model, so nothing here imports PyTorch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from egocache.datasets import Inputs, read_dataset
from egocache.errors import EgocacheError
from egocache.extraction.caches import Out, name_caches
from egocache.extraction.command import with_commands
from egocache.extraction.opening import open_writer
from egocache.extraction.signals import add_signals
from egocache.extraction.summary import CacheSurvey, Summary, summarise
from egocache.extraction.tracks import add_known_tracks
from egocache.features.detected import detect_tracks
from egocache.files.locks import lock
from egocache.recordings import Dataset, MediaError
from egocache.settings import Execution, Settings
from egocache.store.destination import check_destination, outdated_recordings, streams_at, update_index
from egocache.store.format import folder_name
from egocache.terminal.progress import for_each_recording

WRITING_THREADS = 4


def extract_labels(
    inputs: Inputs, settings: Sequence[Settings], out: Out | Sequence[Out], execution: Execution, dry_run: bool
) -> Summary:
    if len(settings) > 1:
        raise EgocacheError("a cache of features holds the labels too, so extract labels_only in a call of its own")
    if execution.shard != (0, 1):
        raise EgocacheError("--labels-only runs no model and writes every recording, so leave out --shard")
    (root,) = name_caches(inputs, settings, out)
    # A cache that has features gets its labels updated, and goes on with the recordings that have media.
    dataset = read_dataset(inputs, labels_only=not streams_at(root))
    dataset = add_known_tracks(dataset, inputs, [root])
    dataset, _ = add_signals(dataset, inputs, {root: settings[0]}, execution.progress)
    check_destination(root, dataset, {})
    if dataset.tracker and not dry_run:
        dataset = detect_tracks(dataset, inputs, execution)
    (summary,) = summarise(dataset, [CacheSurvey(root, outdated_recordings(root, dataset))])
    if dry_run or not dataset.recordings:
        return summary
    dataset = with_commands(dataset, inputs, {root: settings[0]})
    return replace(summary, faults=write_labels(dataset, root, execution.progress))


def write_labels(dataset: Dataset, root: Path, progress: bool) -> dict[str, str]:
    """Any features that are there already stay. Returns why each failed recording did."""
    update_index(root, dataset, {})
    recordings = {recording.id: recording for recording in dataset.recordings}
    faults = dict(dataset.faults)

    def write(name: str) -> None:
        try:
            with lock(root, folder_name(name)):
                open_writer(root, recordings[name])
        except MediaError as error:
            faults[name] = str(error)

    for_each_recording("writing labels", write, list(recordings), WRITING_THREADS, progress)
    return dict(sorted(faults.items()))

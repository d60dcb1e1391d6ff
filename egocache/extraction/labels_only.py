"""Writing a cache's labels and no features. It needs no model, so nothing here imports torch."""

from pathlib import Path

from egocache.extraction.opening import open_writer
from egocache.files.locks import lock
from egocache.recordings import Dataset, MediaError
from egocache.store.destination import update_index
from egocache.store.format import folder_name
from egocache.terminal.progress import for_each_recording


def write_labels(dataset: Dataset, root: Path, progress: bool) -> dict[str, str]:
    """Any features that are there already stay. Returns why each failed recording did."""
    update_index(root, dataset, {})
    recordings, faults = {each.id: each for each in dataset.recordings}, dict(dataset.faults)

    def write(name: str) -> None:
        try:
            with lock(root, folder_name(name)):
                open_writer(root, recordings[name])
        except MediaError as error:
            faults[name] = str(error)

    for_each_recording("writing labels", write, list(recordings), 4, progress)
    return dict(sorted(faults.items()))

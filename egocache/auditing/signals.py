"""A cache's signals against their tables. How those were made is unknown, so this can't prove them causal."""

import numpy as np

from egocache.auditing.checks import Check
from egocache.datasets.manifest.signals import read_signals, signal_rows
from egocache.errors import log
from egocache.recordings import Dataset
from egocache.store.format import SIGNALS
from egocache.store.reader import Cache


def check_signals(cache: Cache, dataset: Dataset) -> list[Check]:
    """How many cutoffs of each of the dataset's recordings differ from what its table gives now."""
    log.warning("the signals are compared with their tables, but nothing can show that those were made causally")
    columns = cache.streams[SIGNALS].columns
    checks = []
    for recording in read_signals(dataset, columns).recordings:
        stored = cache.recordings[recording.id]
        differs = np.zeros(recording.cutoffs, bool)
        for array, expected in signal_rows(recording, columns).items():
            differs |= (stored.read(array) != expected).reshape(recording.cutoffs, -1).any(1)
        checks.append(Check("stored signals against their tables", int(differs.sum()), 0, recording.id))
    return checks

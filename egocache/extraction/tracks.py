"""The faces that earlier commands have tracked, which need not be detected again."""

from collections.abc import Sequence
from pathlib import Path

from egocache.datasets import Inputs
from egocache.features.detected import check_detector, with_known_tracks
from egocache.recordings import Dataset


def add_known_tracks(dataset: Dataset, inputs: Inputs, roots: Sequence[Path]) -> Dataset:
    """It also checks that the detector is there for the recordings that still need it."""
    dataset = with_known_tracks(dataset, inputs, roots)
    check_detector(dataset, inputs)
    return dataset

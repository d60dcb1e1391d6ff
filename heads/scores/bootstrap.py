"""Resamples of the scored rows. Whole conversations are drawn, since neighbouring rows are not independent."""

import math
from dataclasses import dataclass

import numpy as np

Measures = dict[str, np.ndarray]  # by name; each has one value for each resample
ROWS_IN_A_THREAD = 4096  # with fewer, NumPy's calls are so short that threads only wait for each other
RESAMPLES_LIKE_A_SORT = 64  # this many cost about as much as sorting the rows


@dataclass(frozen=True, eq=False)
class Resamples:
    cluster: np.ndarray  # [rows]: the cluster of each row
    counts: np.ndarray  # [resamples, clusters]: how often each cluster was drawn

    @classmethod
    def plain(cls, rows: int) -> "Resamples":
        """One resample that counts every row once, which gives the ordinary score."""
        return cls(np.zeros(rows, int), np.ones((1, 1)))

    @classmethod
    def draw(cls, cluster: np.ndarray, resamples: int, seed: int) -> "Resamples":
        """The first counts every cluster once, and the rest are drawn with replacement."""
        size = cluster.max() + 1
        drawn = np.random.default_rng(seed).multinomial(size, np.full(size, 1 / size), resamples)
        return cls(cluster, np.vstack([np.ones(size), drawn]))

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def clusters(self) -> int:
        return self.counts.shape[1]

    @property
    def useful_threads(self) -> int:
        """How many threads it is worth scoring these resamples in."""
        work = len(self.cluster) * (1 + len(self) // RESAMPLES_LIKE_A_SORT)
        return 1 + work // ROWS_IN_A_THREAD

    def in_parts(self, most: int) -> list[np.ndarray]:
        """The counts of at most this many resamples at a time, which bounds the memory that a measure needs."""
        parts = math.ceil(len(self) / max(1, most))
        return np.array_split(self.counts, parts)

    def total(self, rows: np.ndarray) -> np.ndarray:
        """For each resample, the number of these rows."""
        in_each_cluster = np.bincount(self.cluster[rows], minlength=self.clusters)
        return (self.counts * in_each_cluster).sum(1)

    def by_cluster(
        self, kind: np.ndarray, cluster: np.ndarray, kinds: int, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """The number of items of each kind in each cluster, or the sum of their weights, as [kinds, clusters]."""
        cells = np.bincount(kind * self.clusters + cluster, weights, kinds * self.clusters)
        return cells.reshape(kinds, self.clusters)


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.nan)


def nan_to_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None

"""The bootstrap. Rows are resampled in clusters, such as whole conversations, since neighbours are not independent."""

from dataclasses import dataclass

import numpy as np
from scipy import special  # scipy.stats would add a second to the start of every command

from heads.labels.castings import recording_of
from heads.labels.targets import ROWS_PER_MINUTE
from heads.labels.truth import Truth

FEW = 10  # with fewer groups, blocks of time are the clusters; with fewer clusters, an interval is unreliable
BLOCK_MINUTES = 3
CONFIDENCE = 0.95
MIN_DEFINED = 0.9  # the share of resamples that must have a value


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

    def in_parts(self, most: int) -> list[np.ndarray]:
        """The counts of at most this many resamples at a time, which bounds the memory that a measure needs."""
        return np.array_split(self.counts, -(-len(self) // max(1, most)))

    def total(self, rows: np.ndarray) -> np.ndarray:
        """For each resample, the number of these rows."""
        return (self.counts * np.bincount(self.cluster[rows], minlength=self.counts.shape[1])).sum(1)

    def by_cluster(
        self, kind: np.ndarray, cluster: np.ndarray, kinds: int, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """The number of items of each kind in each cluster, or the sum of their weights, as [kinds, clusters]."""
        clusters = self.counts.shape[1]
        return np.bincount(kind * clusters + cluster, weights, kinds * clusters).reshape(kinds, clusters)


def choose_clusters(truth: Truth) -> tuple[np.ndarray, str]:
    """Each row's cluster, and whether those are "groups" or "blocks"."""
    names, group = np.unique([timeline.group for timeline in truth.timelines], return_inverse=True)
    cluster = group[truth.recording]
    if len(names) >= FEW:
        return cluster, "groups"
    # The castings of a recording share its place in the group, so that one moment is always in one block.
    lengths, starts, firsts = [0] * len(names), dict[str, int](), []
    for timeline, each in zip(truth.timelines, group, strict=True):
        if (name := recording_of(timeline.id)) == timeline.id or name not in starts:
            starts[name], lengths[each] = lengths[each], lengths[each] + timeline.cutoffs
        firsts.append(starts[name])
    place = np.array(firsts)[truth.recording] + truth.cutoff - 1
    blocks, done = np.empty_like(cluster), 0
    for each in range(len(names)):
        rows = np.flatnonzero(cluster == each)
        count = max(1, round(lengths[each] / (BLOCK_MINUTES * ROWS_PER_MINUTE)))
        blocks[rows], done = done + place[rows] * count // lengths[each], done + count
    return blocks, "blocks"


def interval(whole: float, drawn: np.ndarray, clusters: int, limit: float = np.inf) -> tuple[float, float] | None:
    """Hesterberg's (2015) expanded percentile interval around the score `whole`. The plain one is too narrow.

    With few clusters, no resample lies far enough out, so Student's t scales their spread instead. That can reach
    past what a difference can be, so it is cut at plus and minus `limit`.
    """
    defined = drawn[~np.isnan(drawn)]
    if clusters < 2 or np.isnan(whole) or len(defined) < MIN_DEFINED * len(drawn):
        return None
    reach = np.sqrt(clusters / (clusters - 1)) * -special.stdtrit(clusters - 1, (1 - CONFIDENCE) / 2)
    if clusters < FEW:
        low, high = np.clip([whole - reach * defined.std(), whole + reach * defined.std()], -limit, limit)
    else:
        low, high = np.quantile(defined, special.ndtr([-reach, reach]))
    return float(low), float(high)


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.nan)

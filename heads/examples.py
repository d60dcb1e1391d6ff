"""`Examples`: a cache's rows with their targets, for a training loop of your own."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from egocache import Cache, EgocacheError, open_cache
from egocache.constants import SPLITS, STEPS_PER_SECOND
from heads.batches.corpus import open_corpus, verify
from heads.batches.feed import Feed
from heads.batches.identities import require_held_out
from heads.batches.joining import widest_grid
from heads.batches.loading import plain_copy
from heads.batches.paths import CachePaths
from heads.batches.readers import row_shapes
from heads.fusions import CustomFusion, own_row
from heads.labels.targets import HORIZONS, has_target
from heads.settings import STEP_SECONDS, Execution, Settings, Splits


class Examples(torch.utils.data.Dataset[dict[str, Any]]):
    """A PyTorch dataset with one item for each cutoff of a split's labelled recordings.

    An item is one row of the batch that a `Head` with the same `reads` and `history` gets. It also has `targets`
    [10 horizons, 3 classes], their mask `targets_valid` [10], and the cutoff's `recording` and `time`. Features that
    don't fit in `memory` GB are read from disk as they are asked for.
    """

    def __init__(
        self,
        cache: Cache | str | Path,
        reads: Sequence[str],
        split: str = "train",
        history: float | None = None,
        *,
        label_rule: str = Settings.label_rule,
        wearer: str = Settings.wearer,
        memory: float = Execution.memory,
    ) -> None:
        if split not in SPLITS:
            raise EgocacheError(f"split is {split!r}; choose from {', '.join(SPLITS)}")
        fusion = CustomFusion.of("examples", own_row(reads, history))
        settings = Settings(fusion=fusion, label_rule=label_rule, wearer=wearer)
        path = cache.path if isinstance(cache, Cache) else cache
        corpus = open_corpus(CachePaths(path), settings, Splits((), (), (split,)))
        opened = open_cache(path)
        require_held_out(opened, split)
        verify(corpus)
        shapes = dict(corpus.shapes)
        if "grid" in shapes:  # so that every split has the same
            filmed = (recording for recording in opened.recordings.values() if "visual" in recording.arrays)
            shapes["grid"] = widest_grid(filmed)
        execution = Execution(memory=memory)  # which checks the number
        self._feed = Feed(corpus.scored, shapes, settings, torch.device("cpu"), execution.memory)
        self._whole = None if self._feed.streamed else next(self._feed.loads(1, shuffle=False))
        self._again = partial(
            Examples, Path(path).absolute(), reads, split, history, label_rule=label_rule, wearer=wearer, memory=memory
        )
        self._starts = np.cumsum([0, *(recording.cutoffs for recording in corpus.scored)])
        self.shapes = row_shapes(settings, shapes)  # what a `Head` is built from

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again, ()  # a spawned worker opens the cache for itself

    def __len__(self) -> int:
        return self._feed.rows

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        number = int(self._starts.searchsorted(index, "right")) - 1
        recording = self._feed.recordings[number]
        row = int(index - self._starts[number])
        if self._whole:
            batch = self._whole.batch(slice(index, index + 1))
        else:
            batch = self._feed.load([(recording.id, range(row, row + 1))]).batch(slice(None))
        targets = torch.tensor(recording.targets[row])
        return {name: rows[0] for name, rows in plain_copy(batch).items()} | {
            "targets": targets.float(),
            "targets_valid": has_target(targets),
            "recording": recording.id,
            "time": (row + 1) / STEPS_PER_SECOND,
        }

    def numpy(self, horizon: float = STEP_SECONDS) -> tuple[np.ndarray, np.ndarray]:
        """The features as [rows, features], and the classes at one horizon as [rows, 3] of bool.

        Each row has the arrays of `shapes`, flattened and side by side. A cutoff whose horizon lies past the end of
        its recording is left out.
        """
        steps = round(horizon * STEPS_PER_SECOND)
        if not (1 <= steps <= HORIZONS and np.isclose(steps * STEP_SECONDS, horizon)):
            raise EgocacheError(f"horizon is {horizon}; give a multiple of 0.2 seconds, up to 2")
        parts = []
        for batch in self._feed.batches():
            parts.append(torch.cat([batch[array].flatten(1).float() for array in self.shapes], 1))
        targets = np.concatenate([recording.targets[:, steps - 1] for recording in self._feed.recordings])
        inside = has_target(targets)
        return torch.cat(parts).numpy()[inside], targets[inside]

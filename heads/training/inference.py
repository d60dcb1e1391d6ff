"""Runs trained heads over whole recordings."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heads.batches.feed import Feed
from heads.batches.spans import side_by_side
from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import FusionHead, HeadOutput
from heads.models.recurrent import Carried

RECORDINGS_AT_ONCE = 128


class RecordingForecast(NamedTuple):
    probabilities: np.ndarray  # [heads, cutoffs, horizons, classes]
    attention: np.ndarray | None  # [heads, cutoffs, 1 + tokens], with the null token first
    grid: tuple[int, ...]  # the rows and columns of those tokens


@torch.no_grad()
def forecast(heads: Sequence[FusionHead], feed: Feed) -> dict[str, RecordingForecast]:
    """The forecasts for each of the feed's recordings, by its id."""
    videos = [each.sources.get("visual") for each in feed.recordings]
    grids = [video.shape("visual")[1:3] if video else (0, 0) for video in videos]
    heads, widest = [head.to(feed.device) for head in heads], 1 + max(1, *map(math.prod, grids))
    # Each has one more row at its end, where the padding of spans goes.
    scores = torch.empty(len(heads), feed.rows + 1, HORIZONS, len(CLASSES), device=feed.device)
    weights = None
    for rows, outputs in _remembering(heads, feed) if feed.settings.recurrent else _row_by_row(heads, feed):
        scores[:, rows] = heads[0].probabilities(torch.stack([output.logits for output in outputs]))
        if own := [output.attention for output in outputs if output.attention is not None]:
            weights = scores.new_zeros(*scores.shape[:2], widest, dtype=torch.half) if weights is None else weights
            weights[:, rows, : own[0].shape[1]] = torch.stack(own).half()
    probabilities, attention = scores.cpu().numpy(), None if weights is None else weights.cpu().numpy()
    forecasts, start = {}, 0
    for recording, grid in zip(feed.recordings, grids, strict=True):
        rows, start = slice(start, start + recording.cutoffs), start + recording.cutoffs
        attended = None if attention is None else attention[:, rows, : 1 + math.prod(grid)]
        forecasts[recording.id] = RecordingForecast(probabilities[:, rows], attended, grid)
    return forecasts


def _row_by_row(heads: Sequence[FusionHead], feed: Feed) -> Iterator[tuple[Tensor | slice, list[HeadOutput]]]:
    start = 0
    for batch in feed.batches():
        outputs = [head.outputs(batch) for head in heads]
        yield slice(start, start := start + len(outputs[0].logits)), outputs


def _remembering(heads: Sequence[FusionHead], feed: Feed) -> Iterator[tuple[Tensor | slice, list[HeadOutput]]]:
    """Carry each recording's state from its first cutoff to its last. Those that are loaded whole go side by side."""
    start, carried = 0, Carried()
    for loaded in feed.loads(1, shuffle=False):
        stretches, size = loaded.stretches(), 1 if feed.streamed else RECORDINGS_AT_ONCE
        for first in range(0, len(stretches), size):
            if loaded.chunks[first].rows.start == 0:
                carried = Carried()
            for spans in side_by_side(stretches[first : first + size], feed.settings):
                rows, carried.spans = spans.flatten().to(feed.device), len(spans)
                batch = loaded.batch(rows)
                yield (start + rows).where(rows >= 0, -1), [head.outputs(batch, carried) for head in heads]
        start += len(loaded)

"""Runs trained heads over whole recordings."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heads.batches.feed import Feed
from heads.batches.joining import JoinedRecording
from heads.batches.spans import side_by_side
from heads.labels.targets import CLASSES, HORIZONS
from heads.models.parts import FusionHead, HeadOutput
from heads.models.recurrent import Carried

RECORDINGS_AT_ONCE = 128


class RecordingForecast(NamedTuple):
    probabilities: np.ndarray  # [heads, cutoffs, horizons, classes], with one head for each seed
    attention: np.ndarray | None  # [heads, cutoffs, 1 + tokens], with the null token first
    grid: tuple[int, ...]  # the rows and columns of those tokens


# Which of the feed's rows a batch holds, with -1 for padding, and each head's output for them.
_Scored = tuple[Tensor | slice, list[HeadOutput]]


@torch.no_grad()
def forecast(heads: Sequence[FusionHead], feed: Feed) -> dict[str, RecordingForecast]:
    """The forecasts for each of the feed's recordings, by its id."""
    grids = [_grid_of(recording) for recording in feed.recordings]
    most_tokens = max(1, *map(math.prod, grids))
    probabilities, attention = _score_rows([head.to(feed.device) for head in heads], feed, most_tokens)

    forecasts = {}
    start = 0
    for recording, grid in zip(feed.recordings, grids, strict=True):
        rows = slice(start, start + recording.cutoffs)
        attended = None if attention is None else attention[:, rows, : 1 + math.prod(grid)]
        forecasts[recording.id] = RecordingForecast(probabilities[:, rows], attended, grid)
        start = rows.stop
    return forecasts


def _grid_of(recording: JoinedRecording) -> tuple[int, ...]:
    video = recording.sources.get("visual")
    return video.shape("visual")[1:3] if video else (0, 0)


def _score_rows(heads: Sequence[FusionHead], feed: Feed, most_tokens: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Each head's probabilities, as [heads, rows + 1, horizons, classes], and its attention if it has any."""
    size = (len(heads), feed.rows + 1)  # the padding of spans goes to the extra row at the end
    probabilities = torch.empty(*size, HORIZONS, len(CLASSES), device=feed.device)
    attention = None
    run_heads = _remembering if feed.settings.recurrent else _row_by_row
    for rows, outputs in run_heads(heads, feed):
        logits = torch.stack([output.logits for output in outputs])
        probabilities[:, rows] = heads[0].probabilities(logits)
        weights = [output.attention for output in outputs if output.attention is not None]
        if weights:
            if attention is None:
                attention = probabilities.new_zeros(*size, 1 + most_tokens, dtype=torch.half)
            attention[:, rows, : weights[0].shape[1]] = torch.stack(weights).half()
    return probabilities.cpu().numpy(), None if attention is None else attention.cpu().numpy()


def _row_by_row(heads: Sequence[FusionHead], feed: Feed) -> Iterator[_Scored]:
    start = 0
    for batch in feed.batches():
        outputs = [head.outputs(batch) for head in heads]
        stop = start + len(outputs[0].logits)
        yield slice(start, stop), outputs
        start = stop


def _remembering(heads: Sequence[FusionHead], feed: Feed) -> Iterator[_Scored]:
    """Carry each recording's state from its first cutoff to its last. Those that are loaded whole go side by side."""
    at_once = 1 if feed.streamed else RECORDINGS_AT_ONCE
    carried = Carried()
    start = 0
    for loaded in feed.loads(1, shuffle=False):
        stretches = loaded.stretches()
        for first in range(0, len(stretches), at_once):
            begins_recording = loaded.chunks[first].rows.start == 0
            if begins_recording:
                carried = Carried()
            for spans in side_by_side(stretches[first : first + at_once], feed.settings):
                carried.spans = len(spans)
                rows = spans.flatten().to(feed.device)
                batch = loaded.batch(rows)
                outputs = [head.outputs(batch, carried) for head in heads]
                yield (start + rows).where(rows >= 0, -1), outputs
        start += len(loaded)

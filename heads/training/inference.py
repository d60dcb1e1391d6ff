"""Runs trained heads over whole recordings."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from heads.batches.feed import Feed
from heads.models.parts import FusionHead


class RecordingForecast(NamedTuple):
    probabilities: np.ndarray  # [heads, cutoffs, horizons, classes]
    attention: np.ndarray | None  # [heads, cutoffs, 1 + tokens], with the null token first
    grid: tuple[int, ...]  # the rows and columns of those tokens


@torch.no_grad()
def forecast(heads: Sequence[FusionHead], feed: Feed) -> dict[str, RecordingForecast]:
    """The forecasts for each of the feed's recordings, by its id."""
    videos = [each.sources.get("visual") for each in feed.recordings]
    grids = [video.shape("visual")[1:3] if video else (0, 0) for video in videos]
    widest, scores, weights = 1 + max(map(math.prod, grids)), [], []
    heads = [head.to(feed.device) for head in heads]
    for batch in feed.batches():
        outputs = [head.outputs(batch) for head in heads]
        scores.append(heads[0].probabilities(torch.stack([output.logits for output in outputs])))
        if own := [output.attention for output in outputs if output.attention is not None]:
            weights.append(torch.nn.functional.pad(torch.stack(own).half(), (0, widest - own[0].shape[1])))
    probabilities = torch.cat(scores, dim=1).cpu().numpy()
    attention = torch.cat(weights, dim=1).cpu().numpy() if weights else None
    forecasts, start = {}, 0
    for recording, grid in zip(feed.recordings, grids, strict=True):
        rows, start = slice(start, start + recording.cutoffs), start + recording.cutoffs
        attended = None if attention is None else attention[:, rows, : 1 + math.prod(grid)]
        forecasts[recording.id] = RecordingForecast(probabilities[:, rows], attended, grid)
    return forecasts

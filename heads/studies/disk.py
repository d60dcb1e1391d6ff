"""Estimates how much disk an arm's run will take."""

from collections.abc import Mapping
from pathlib import Path

import torch

import egocache
from egocache import Summary
from egocache.constants import STREAM_OF
from heads.batches.corpus import CachePaths
from heads.labels.targets import HORIZONS
from heads.studies.recipe import Arm

PREDICTION_BYTES, ATTENTION_BYTES = 16, 2  # for each cutoff and horizon, and for each cutoff and token


def run_size(arm: Arm, paths: CachePaths, summaries: Mapping[Path, Summary]) -> int:
    """In bytes. Each cache is either finished or has a summary of its planned extraction."""
    settings, main, shapes = arm.settings, Path(paths.main), {}
    for array in settings.arrays:
        path, stream = Path(paths.holding(array)), STREAM_OF[array]
        known = summaries[path].widths.get(stream) if path in summaries else None
        layers = (settings.layers or egocache.Settings.layers,) * (array == "global")
        shapes[array] = (*layers, known or egocache.open_cache(path).streams[stream].width)
    head = 0  # a counterfactual stores none, and the size of a user's head is unknown until it has run
    if not (arm.counterfactual or settings.row.source):
        with torch.device("meta"):
            head = sum(tensor.nbytes for tensor in settings.row.model(settings, shapes).state_dict().values())
    if main in summaries:
        cutoffs, cache_size = list(summaries[main].cutoffs_by_split.items()), summaries[main].size
    else:
        recordings = egocache.open_cache(main).recordings.values()
        cutoffs, cache_size = [(each.split, each.cutoffs) for each in recordings], sum(each.size for each in recordings)
    scored = sum(count for split, count in cutoffs if split in settings.splits.scored)
    tokens = arm.features.get("frame_tokens", egocache.Settings.frame_tokens) if settings.row.has_attention else 0
    results = scored * (HORIZONS * PREDICTION_BYTES + tokens * ATTENTION_BYTES)
    if arm.tuning:  # it extracts the cache again, with the adapter
        return head + results + cache_size
    return len(settings.seeds) * ((settings.folds or 1) * head + results)

"""Estimates how much disk an arm's run will take."""

import math
from collections.abc import Mapping
from pathlib import Path

import egocache
from egocache import Summary
from egocache.constants import STREAM_OF
from heads.batches.corpus import CachePaths
from heads.batches.vectors import Shapes
from heads.labels.targets import HORIZONS
from heads.settings import Settings
from heads.studies.recipe import Arm

PREDICTION_BYTES, ATTENTION_BYTES = 16, 2  # for each cutoff and horizon, and for each cutoff and token
WEIGHT_BYTES = 4
GLOBAL_FAN_OUT, GATE_WEIGHTS = 2048, 1.1e6


def head_size(settings: Settings, shapes: Shapes) -> int:
    """About how many bytes a built-in head takes. Building it would tell exactly, but that needs torch."""
    row = settings.row
    fan_outs = {array: GLOBAL_FAN_OUT if array == "global" else row.fan_out for array in settings.arrays}
    projections = sum(math.prod(shapes[array]) * fan_outs[array] for array in fan_outs if array != "person_valid")
    return int(WEIGHT_BYTES * (row.body + projections + GATE_WEIGHTS * settings.gated))


def run_size(arm: Arm, paths: CachePaths, summaries: Mapping[Path, Summary], cutoffs: Mapping[str, int]) -> int:
    """In bytes. Each cache is either finished or has a summary of its planned extraction. `cutoffs` are by split."""
    settings, main, shapes = arm.settings, Path(paths.main), {}
    for array in settings.arrays:
        path, stream = Path(paths.holding(array)), STREAM_OF[array]
        known = summaries[path].widths.get(stream) if path in summaries else None
        layers = (settings.layers or egocache.Settings.layers,) * (array == "global")
        shapes[array] = (*layers, known or egocache.open_cache(path).streams[stream].width)
    head = 0  # a counterfactual stores none, and the size of a user's head is unknown until it has run
    if not (arm.counterfactual or settings.row.source):
        head = head_size(settings, shapes)
    scored = sum(count for split, count in cutoffs.items() if split in settings.splits.scored)
    tokens = arm.features.get("frame_tokens", egocache.Settings.frame_tokens) if settings.row.has_attention else 0
    results = scored * (HORIZONS * PREDICTION_BYTES + tokens * ATTENTION_BYTES)
    if arm.tuning:  # it extracts the cache again, with the adapter
        return head + results + summaries[main].size
    return len(settings.seeds) * ((settings.folds or 1) * head + results)

"""About how much room an arm's run takes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

import egocache
from egocache import Summary
from heads.batches.corpus import Features
from heads.fusions import STREAM_OF
from heads.labels.targets import HORIZONS
from heads.models import build_head
from heads.settings import arrays_of, fusion_of, splits_of
from heads.studies.recipe import Arm

BYTES_A_PAIR, BYTES_A_WEIGHT = 16, 2  # of predictions, and of attention


def run_size(arm: Arm, features: Features, summaries: Mapping[Path, Summary]) -> int:
    """A cache either has a summary of its extraction, or is finished."""
    settings, fusion, shapes = arm.settings, fusion_of(arm.settings), {}
    for array in arrays_of(settings):
        path, stream = Path(features.holding(array)), STREAM_OF[array]
        known = summaries[path].widths.get(stream) if path in summaries else None
        layers = (settings.layers or egocache.Settings.layers,) * (array == "global")
        shapes[array] = (*layers, known or egocache.open_cache(path).streams[stream].width)
    with torch.device("meta"):
        head = (
            0
            if arm.counterfactual
            else sum(tensor.nbytes for tensor in build_head(settings, shapes).state_dict().values())
        )
    by_split = _cutoffs_by_split(Path(features.main), summaries)
    scored = sum(by_split.get(split, 0) for split in splits_of(settings).scored)
    tokens = arm.features.get("frame_tokens", egocache.Settings.frame_tokens) if fusion.slots else 0
    a_cutoff = HORIZONS * BYTES_A_PAIR + tokens * BYTES_A_WEIGHT
    if arm.tuning:
        main = Path(features.main)
        recordings = () if main in summaries else egocache.open_cache(main).recordings.values()
        return (
            head + scored * a_cutoff + (summaries[main].size if main in summaries else sum(r.size for r in recordings))
        )
    return len(settings.seeds) * ((settings.folds or 1) * head + scored * a_cutoff)


def _cutoffs_by_split(cache: Path, summaries: Mapping[Path, Summary]) -> Mapping[str, int]:
    if cache in summaries:
        return summaries[cache].cutoffs_by_split
    return sum((Counter({r.split: r.cutoffs}) for r in egocache.open_cache(cache).recordings.values()), Counter())

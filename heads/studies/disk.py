"""A study's check of disk space: its caches and its predictions, against what is free."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import egocache
from heads.labels.targets import HORIZONS
from heads.studies.arms import Arm

PREDICTION_BYTES = 16  # for each cutoff and horizon
ATTENTION_BYTES = 2  # for each cutoff and token


def predictions_size(arm: Arm, cutoffs_by_split: Mapping[str, int]) -> int:
    """About how many bytes the arm's predictions take. Its heads' weights are not counted."""
    settings = arm.settings
    scored = sum(count for split, count in cutoffs_by_split.items() if split in settings.splits.scored)
    scored += len(arm.candidates) * cutoffs_by_split.get("dev", 0)
    per_cutoff = HORIZONS * PREDICTION_BYTES
    if settings.row.has_attention:
        per_cutoff += ATTENTION_BYTES * arm.features.get("frame_tokens", egocache.Settings.frame_tokens)
    seeds = 1 if arm.tuning else len(settings.seeds)
    return seeds * scored * per_cutoff


def free_space(folder: Path) -> int:
    """In bytes, on the disk where the folder is or will be."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(nearest).free

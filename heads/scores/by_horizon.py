"""Average precision by class and horizon, pooled over the scored recordings, as EgoSpeak defines it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score

from heads.labels.targets import BINS_PER_SECOND, CLASSES, HORIZONS


def average_precisions(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[classes, horizons] in percent from two [rows, horizons, classes]; NaN where a class has no positive."""
    table = np.full((len(CLASSES), HORIZONS), np.nan)
    for kind, horizon in np.argwhere(targets.any(0).T):
        counts = targets[:, horizon].any(1)
        table[kind, horizon] = average_precision_score(
            targets[counts, horizon, kind], probabilities[counts, horizon, kind]
        )
    return 100 * table


def summarise(seeds: Sequence[int], probabilities: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    """The content of metrics.json. What is undefined, such as one seed's spread, is null."""
    ap = np.ma.masked_invalid([average_precisions(own, targets) for own in probabilities])
    figures = {"mean_map": ap.mean(1).mean(1), "map": ap.mean(1), "ap": ap}
    pairs = targets.any(2).sum(0)
    metrics = {"horizons": [horizon / BINS_PER_SECOND for horizon in range(1, HORIZONS + 1)], "pairs": pairs.tolist()}
    for name, by_seed in figures.items():
        spread = by_seed.std(0, ddof=1) if len(seeds) > 1 else np.ma.masked_all(by_seed.shape[1:])
        metrics |= {name: _plain(by_seed.mean(0)), f"{name}_std": _plain(spread)}
    return metrics | {
        "share": _plain(100 * np.ma.divide(targets.sum(0).T, pairs)),
        "seeds": {str(seed): {name: _plain(figures[name][i]) for name in figures} for i, seed in enumerate(seeds)},
    }


def _plain(figure: np.ndarray) -> Any:
    values = np.ma.asarray(figure).tolist()
    return dict(zip(CLASSES, values, strict=True)) if np.ndim(figure) == 2 else values

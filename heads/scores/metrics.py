"""Forecasts to measures, and the content of metrics.json."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from egocache import EgocacheError
from heads.batches.corpus import log
from heads.labels.controls import CONTROLS, control_scores
from heads.labels.events import PROTOCOL
from heads.labels.targets import WEARER
from heads.labels.truth import Truth
from heads.scores.average_precision import boundary_measures, dense_measures
from heads.scores.bootstrap import Resamples
from heads.scores.by_horizon import summarise
from heads.scores.thresholds import Measures, Thresholds, at_thresholds, choose_thresholds

DESCRIPTIVE = "descriptive_"  # before the name of a measure whose threshold was chosen on the scored recordings
FEW_ONSETS = 20

# By seed or control: the frozen thresholds as run.json holds them, with null for NaN.
Frozen = Mapping[str, Mapping[str, float | None]]


def entry_scores(probabilities: np.ndarray) -> np.ndarray:
    """q, from [..., rows, horizons, classes]."""
    return probabilities[..., 0, WEARER].astype(float)


def require_onsets(dev: Truth, cache: object) -> None:
    if not (onsets := len(dev.onsets.rows)):
        raise EgocacheError(
            f"{cache}: --calibrate needs a wearer onset in dev (0.4 s of speech after 1 s of their silence), and "
            "there is none. Put more recordings in dev, or leave out --calibrate"
        )
    if onsets < FEW_ONSETS:
        log.warning(f"dev has only {onsets} onset(s), so its thresholds are rough")


def calibrate(dev: Truth, seeds: Sequence[int], probabilities: np.ndarray) -> dict[str, Any]:
    """The `calibration` entry of run.json."""
    return {
        "counts": dev.counts(),
        "thresholds": {
            name: {key: plain(value) for key, value in own_thresholds(dev, q).items()}
            for name, q in _all_scores(dev, seeds, probabilities).items()
        },
    }


def own_thresholds(truth: Truth, q: np.ndarray) -> dict[str, float]:
    return {key: float(each[0]) for key, each in choose_thresholds(truth, q, Resamples.plain(len(q))).items()}


def thawed(frozen: Frozen | None, name: object) -> dict[str, float]:
    """One seed's or control's thresholds; none where the run is not calibrated."""
    return {key: np.nan if value is None else value for key, value in (frozen or {}).get(str(name), {}).items()}


def event_measures(
    truth: Truth, q: np.ndarray, frozen: Thresholds, resamples: Resamples, descriptive: Thresholds | None = None
) -> Measures:
    """Descriptive thresholds that are not given are chosen anew in each resample."""
    at_equal_recall = at_thresholds(truth, q, descriptive or choose_thresholds(truth, q, resamples), resamples)
    return {
        **boundary_measures(truth, q, resamples),
        **at_thresholds(truth, q, frozen, resamples),
        **{DESCRIPTIVE + name: values for name, values in at_equal_recall.items()},
    }


def judge(truth: Truth, seeds: Sequence[int], probabilities: np.ndarray, frozen: Frozen | None) -> dict[str, Any]:
    whole = Resamples.plain(len(truth.targets))
    scores = _all_scores(truth, seeds, probabilities)
    own = {name: own_thresholds(truth, q) for name, q in scores.items()}
    measured = {name: event_measures(truth, q, thawed(frozen, name), whole, own[name]) for name, q in scores.items()}
    events = {
        "protocol": asdict(PROTOCOL),
        "counts": truth.counts(),
        "excluded": truth.excluded(),
        **_over_seeds([measured[str(seed)] for seed in seeds]),
        "seeds": {str(seed): _over_seeds([measured[str(seed)]])["mean"] for seed in seeds},
        "controls": {name: _over_seeds([measured[name]])["mean"] for name in CONTROLS},
    }
    members, conversations = defaultdict(list), {}
    for number, timeline in enumerate(truth.timelines):
        members[timeline.group].append(number)
    for group, recordings in members.items():
        part, rows = truth.part(recordings)
        alone = Resamples.plain(len(rows))
        by_seed = [
            dense_measures(forecast[rows], part.targets, alone)
            | event_measures(part, scores[str(seed)][rows], thawed(frozen, seed), alone, own[str(seed)])
            for seed, forecast in zip(seeds, probabilities, strict=True)
        ]
        conversations[group] = {"counts": part.counts(), **_over_seeds(by_seed)}
    return summarise(seeds, probabilities, truth.targets) | {"events": events, "conversations": conversations}


def _all_scores(truth: Truth, seeds: Sequence[int], probabilities: np.ndarray) -> dict[str, np.ndarray]:
    by_seed = dict(zip(map(str, seeds), entry_scores(probabilities), strict=True))
    return by_seed | {name: control_scores(name, truth) for name in CONTROLS}


def _over_seeds(by_seed: Sequence[Measures]) -> dict[str, dict[str, float | None]]:
    """A measure that one seed lacks has no mean: the other seeds alone would flatter it."""
    values = {name: np.array([each[name][0] for each in by_seed]) for name in by_seed[0]}
    return {
        "mean": {name: plain(each.mean()) for name, each in values.items()},
        "std": {name: plain(each.std(ddof=1)) if len(each) > 1 else None for name, each in values.items()},
    }


def plain(value: float) -> float | None:
    return None if np.isnan(value) else float(value)

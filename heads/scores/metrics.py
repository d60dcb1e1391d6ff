"""Scores a run's forecasts, giving the content of metrics.json, and chooses its thresholds on dev."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from egocache import EgocacheError, counted
from egocache.constants import STEPS_PER_SECOND
from heads.labels.controls import CONTROLS, control_scores
from heads.labels.events import PROTOCOL
from heads.labels.pauses import PAUSE_RULES
from heads.labels.targets import CLASSES, HORIZONS, WEARER
from heads.labels.truth import Truth
from heads.scores.average_precision import ap_table, boundary_measures, dense_measures, given_scores
from heads.scores.bootstrap import Resamples, choose_clusters, interval
from heads.scores.next_speaker import pause_measures, pause_scores
from heads.scores.thresholds import Measures, Thresholds, at_thresholds, choose_thresholds
from heads.settings import RESAMPLES
from heads.wording import log

DESCRIPTIVE = "descriptive_"  # before the name of a measure whose threshold was chosen on the scored recordings
FEW_ONSETS = 20

# The thresholds that were chosen on dev, by seed or control, as run.json holds them: with None for NaN.
FrozenThresholds = Mapping[str, Mapping[str, float | None]]


def entry_scores(probabilities: np.ndarray) -> np.ndarray:
    """The wearer's score q for the next 0.2 s, from [..., rows, horizons, classes]."""
    return probabilities[..., 0, WEARER].astype(float)


def require_onsets(dev: Truth, cache: object) -> None:
    if not (onsets := len(dev.onsets.rows)):
        raise EgocacheError(
            f"{cache}: --calibrate needs a wearer onset in dev (0.4 s of speech after 1 s of their silence), and "
            "there is none. Put more recordings in dev, or leave out --calibrate"
        )
    if onsets < FEW_ONSETS:
        log.warning(f"dev has only {counted(onsets, 'onset')}, so its thresholds are rough")


def calibrate(dev: Truth, seeds: Sequence[int], probabilities: np.ndarray) -> dict[str, Any]:
    """The `calibration` entry of run.json."""
    return {
        "counts": dev.counts(),
        "thresholds": {
            name: {key: nan_to_none(value) for key, value in thresholds_on(dev, q).items()}
            for name, q in _all_scores(dev, seeds, probabilities).items()
        },
    }


def thresholds_on(truth: Truth, q: np.ndarray) -> dict[str, float]:
    """Choose the thresholds on these recordings."""
    return {key: float(each[0]) for key, each in choose_thresholds(truth, q, Resamples.plain(len(q))).items()}


def thresholds_for(frozen: FrozenThresholds | None, name: object) -> dict[str, float]:
    """The thresholds of one seed or control. They are empty if the run is not calibrated."""
    return {key: np.nan if value is None else value for key, value in (frozen or {}).get(str(name), {}).items()}


def event_measures(
    truth: Truth, q: np.ndarray, frozen: Thresholds, resamples: Resamples, descriptive: Thresholds | None = None
) -> Measures:
    """The measures at the frozen and the descriptive thresholds. By default each resample chooses the latter anew."""
    at_equal_recall = at_thresholds(truth, q, descriptive or choose_thresholds(truth, q, resamples), resamples)
    return {
        **boundary_measures(truth, q, resamples),
        **at_thresholds(truth, q, frozen, resamples),
        **{DESCRIPTIVE + name: values for name, values in at_equal_recall.items()},
    }


def score_run(
    truth: Truth, seeds: Sequence[int], probabilities: np.ndarray, frozen: FrozenThresholds | None
) -> dict[str, Any]:
    whole = Resamples.plain(len(truth.targets))
    scores = _all_scores(truth, seeds, probabilities)
    own = {name: thresholds_on(truth, q) for name, q in scores.items()}
    measured = {
        name: event_measures(truth, q, thresholds_for(frozen, name), whole, own[name]) for name, q in scores.items()
    }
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
        once = Resamples.plain(len(rows))
        by_seed = [
            dense_measures(forecast, part.targets, once)
            | event_measures(part, scores[str(seed)][rows], thresholds_for(frozen, seed), once, own[str(seed)])
            | pause_measures(part, pause_scores(part, forecast), once)
            for seed, forecast in zip(seeds, probabilities[:, rows], strict=True)
        ]
        conversations[group] = {"counts": part.counts(), **_over_seeds(by_seed)}
    sections = {"events": events, "pauses": score_pauses(truth, seeds, probabilities), "conversations": conversations}
    return ap_by_horizon(seeds, probabilities, truth.targets) | sections


def score_pauses(truth: Truth, seeds: Sequence[int], probabilities: np.ndarray) -> dict[str, Any]:
    """The `pauses` entry of metrics.json. Its intervals use the resamples that `compare` uses by default."""
    cluster, kind = choose_clusters(truth)
    resamples = Resamples.draw(cluster, RESAMPLES, 0)
    clusters = resamples.counts.shape[1]

    def summary(measured: Sequence[Measures]) -> dict[str, Any]:
        means = {name: np.mean([each[name] for each in measured], 0) for name in measured[0]}
        ends = {name: interval(values[0], values[1:], clusters) for name, values in means.items()}
        cut = {name: own and np.clip(own, 0, 100).tolist() for name, own in ends.items()}
        return {**_over_seeds(measured), "interval": cut}

    by_seed = [pause_measures(truth, pause_scores(truth, forecast), resamples) for forecast in probabilities]
    controls = {name: control_scores(name, truth)[truth.pauses["row"]] for name in CONTROLS}
    return {
        "protocol": asdict(PAUSE_RULES),
        "counts": truth.pause_counts(),
        "clusters": clusters,
        "clustered_by": kind,
        **summary(by_seed),
        "seeds": {str(seed): _over_seeds([own])["mean"] for seed, own in zip(seeds, by_seed, strict=True)},
        "controls": {name: summary([pause_measures(truth, own, resamples)]) for name, own in controls.items()},
    }


def ap_by_horizon(seeds: Sequence[int], probabilities: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    """AP by class and horizon, over all the rows, as EgoSpeak defines it. What is undefined is None."""

    def listed(values: np.ndarray) -> Any:
        lists = np.ma.asarray(values).tolist()
        return dict(zip(CLASSES, lists, strict=True)) if np.ndim(values) == 2 else lists

    whole, pairs = Resamples.plain(len(targets)), targets.any(2).sum(0)
    ap = np.ma.masked_invalid([ap_table(own, targets, whole)[..., 0] for own in probabilities])
    complete = given_scores(probabilities[0]).all(0)  # a mean that needs a score which was left out is undefined
    by_horizon = np.ma.masked_where(np.tile(~complete, (len(seeds), 1)), ap.mean(1))
    overall = by_horizon.mean(1) if complete.all() else np.ma.masked_all(len(seeds))
    scores = {"mean_map": overall, "map": by_horizon, "ap": ap}
    metrics = {"horizons": [horizon / STEPS_PER_SECOND for horizon in range(1, HORIZONS + 1)], "pairs": pairs.tolist()}
    for name, by_seed in scores.items():
        spread = by_seed.std(0, ddof=1) if len(seeds) > 1 else np.ma.masked_all(by_seed.shape[1:])
        metrics |= {name: listed(by_seed.mean(0)), f"{name}_std": listed(spread)}
    return metrics | {
        "share": listed(100 * np.ma.divide(targets.sum(0).T, pairs)),
        "seeds": {str(seed): {name: listed(scores[name][i]) for name in scores} for i, seed in enumerate(seeds)},
    }


def _all_scores(truth: Truth, seeds: Sequence[int], probabilities: np.ndarray) -> dict[str, np.ndarray]:
    by_seed = dict(zip(map(str, seeds), entry_scores(probabilities), strict=True))
    return by_seed | {name: control_scores(name, truth) for name in CONTROLS}


def _over_seeds(by_seed: Sequence[Measures]) -> dict[str, dict[str, float | None]]:
    """If one seed lacks a measure it has no mean, since the other seeds alone could make it look too good."""
    values = {name: np.array([each[name][0] for each in by_seed]) for name in by_seed[0]}
    return {
        "mean": {name: nan_to_none(each.mean()) for name, each in values.items()},
        "std": {name: nan_to_none(each.std(ddof=1)) if len(each) > 1 else None for name, each in values.items()},
    }


def nan_to_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None

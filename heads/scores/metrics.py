"""Scores a run's forecasts, giving the content of metrics.json, and chooses its thresholds on dev."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from egocache import EgocacheError, counted
from egocache.constants import STEPS_PER_SECOND
from heads.labels.controls import CONTROLS, control_scores
from heads.labels.events import DEFAULT_RECALL, PROTOCOL
from heads.labels.pauses import PAUSE_MEASURES, PAUSE_RULES
from heads.labels.targets import CLASSES, HORIZONS, WEARER
from heads.labels.truth import Truth
from heads.notices import log
from heads.scores import held_out
from heads.scores.average_precision import ap_table, boundary_measures, dense_measures, given_scores
from heads.scores.bootstrap import Resamples, nan_to_none
from heads.scores.intervals import Bootstrap, Estimates
from heads.scores.measures import AT_A_BOUNDARY, AT_A_THRESHOLD
from heads.scores.next_speaker import pause_measures, pause_scores
from heads.scores.threads import in_threads
from heads.scores.thresholds import Measures, Thresholds, at_thresholds, choose_thresholds
from heads.settings import RESAMPLES

FEW_ONSETS = 20
CONSTANT = "constant"  # a forecast that never changes, which has the prior's AP
EVENT_MEASURES = (*AT_A_BOUNDARY, *AT_A_THRESHOLD)
# What a run's own verdict needs to know of its differences from each control.
AGAINST_CONTROLS = (
    "onset_ap",
    *(f"{name}_{DEFAULT_RECALL}" for name in ("false_entries", "false_entries_in_silence")),
    *(f"{name}_{DEFAULT_RECALL}" for name in ("onset_recall", "onset_latency")),
    "yield_recall",
    "false_yields",
    *PAUSE_MEASURES,
)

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


def event_measures(truth: Truth, q: np.ndarray, frozen: Thresholds | None, resamples: Resamples) -> Measures:
    """The measures of the wearer's score q. Without `frozen` thresholds, the other conversations choose them."""
    return boundary_measures(truth, q, resamples) | held_out.resampled(truth, q, frozen, resamples)


def estimate_run(
    bootstrap: Bootstrap,
    seeds: Sequence[int],
    probabilities: np.ndarray,
    frozen: FrozenThresholds | None,
    trained: bool,
) -> Estimates:
    """Every measure of a run's forecasts, which are [seeds, rows, horizons, classes]."""
    truth, resamples = bootstrap.truth, bootstrap.resamples

    def at_events(seed: int, forecast: np.ndarray) -> Measures:
        at_pauses = pause_measures(truth, pause_scores(truth, forecast), resamples)
        return event_measures(truth, entry_scores(forecast), thresholds_for(frozen, seed), resamples) | at_pauses

    by_seed = in_threads(at_events, seeds, probabilities)
    dense = [dense_measures(forecast, truth.targets, resamples) for forecast in probabilities]
    return bootstrap.estimates([first | second for first, second in zip(dense, by_seed, strict=True)], trained)


def _estimate_control(bootstrap: Bootstrap, name: str, frozen: FrozenThresholds | None) -> Estimates:
    truth, resamples = bootstrap.truth, bootstrap.resamples
    q = control_scores(name, truth)
    measures = event_measures(truth, q, thresholds_for(frozen, name), resamples)
    return bootstrap.estimates([measures | pause_measures(truth, q[truth.pauses["row"]], resamples)], trained=False)


def _estimate_prior(bootstrap: Bootstrap) -> Estimates:
    targets = bootstrap.truth.targets
    constant = np.broadcast_to(np.float32(0), targets.shape)
    return bootstrap.estimates([dense_measures(constant, targets, bootstrap.resamples)], trained=False)


def score_run(
    truth: Truth, seeds: Sequence[int], probabilities: np.ndarray, frozen: FrozenThresholds | None, trained: bool
) -> dict[str, Any]:
    """The content of metrics.json. Its intervals use the resamples that `compare` uses by default."""
    bootstrap = Bootstrap(truth, RESAMPLES, 0)
    run = estimate_run(bootstrap, seeds, probabilities, frozen, trained)
    controls = {name: _estimate_control(bootstrap, name, frozen) for name in CONTROLS}
    against = {name: bootstrap.differences(control, run, AGAINST_CONTROLS) for name, control in controls.items()}
    against[CONSTANT] = bootstrap.differences(_estimate_prior(bootstrap), run, ["mean_map"])

    def at_pauses(estimates: Estimates) -> dict[str, Any]:
        intervals = {name: bootstrap.interval(estimates, name) for name in PAUSE_MEASURES}
        return _summary(estimates, PAUSE_MEASURES) | {"interval": intervals}

    return ap_by_horizon(seeds, probabilities, truth.targets) | {
        "events": {
            "protocol": asdict(PROTOCOL),
            "thresholds_from": _thresholds_from(truth, frozen),
            "counts": truth.counts(),
            "excluded": truth.excluded(),
            **_summary(run, EVENT_MEASURES),
            "seeds": _by_seed(run, seeds, EVENT_MEASURES),
            "controls": {name: _summary(control, EVENT_MEASURES)["mean"] for name, control in controls.items()},
        },
        "pauses": {
            "protocol": asdict(PAUSE_RULES),
            "counts": truth.pause_counts(),
            "clusters": len(truth.conversations),
            **at_pauses(run),
            "seeds": _by_seed(run, seeds, PAUSE_MEASURES),
            "controls": {name: at_pauses(control) for name, control in controls.items()},
        },
        "against": {name: {key: asdict(value) for key, value in found.items()} for name, found in against.items()},
        "conversations": _by_conversation(truth, seeds, probabilities, frozen),
    }


def _thresholds_from(truth: Truth, frozen: FrozenThresholds | None) -> str | None:
    if frozen:
        return "dev"
    return "other conversations" if len(truth.conversations) > 1 else None


def _by_conversation(
    truth: Truth, seeds: Sequence[int], probabilities: np.ndarray, frozen: FrozenThresholds | None
) -> dict[str, Any]:
    scores = entry_scores(probabilities)
    thresholds = [
        held_out.held_out_thresholds(truth, q, thresholds_for(frozen, seed))
        for seed, q in zip(seeds, scores, strict=True)
    ]
    of_recording = truth.conversation[truth.first_rows[:-1]]
    conversations = {}
    for number, group in enumerate(truth.conversations):
        part, rows = truth.part(np.flatnonzero(of_recording == number))
        once = Resamples.plain(len(rows))
        by_seed = [
            dense_measures(forecast, part.targets, once)
            | boundary_measures(part, q, once)
            | at_thresholds(part, q, {key: values[number] for key, values in chosen.items()}, once)
            | pause_measures(part, pause_scores(part, forecast), once)
            for forecast, q, chosen in zip(probabilities[:, rows], scores[:, rows], thresholds, strict=True)
        ]
        values = {name: np.concatenate([measures[name] for measures in by_seed]) for name in by_seed[0]}
        conversations[group] = {"counts": part.counts(), **over_seeds(values)}
    return conversations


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


def _by_seed(run: Estimates, seeds: Sequence[int], names: Collection[str]) -> dict[str, dict[str, float | None]]:
    return {
        str(seed): {name: nan_to_none(run.by_name[name].by_seed[number]) for name in names}
        for number, seed in enumerate(seeds)
    }


def _summary(run: Estimates, names: Collection[str]) -> dict[str, Any]:
    return over_seeds({name: run.by_name[name].by_seed for name in names})


def over_seeds(by_name: Mapping[str, np.ndarray]) -> dict[str, dict[str, float | None]]:
    """If one seed lacks a measure it has no mean, since the other seeds alone could make it look too good."""
    return {
        "mean": {name: nan_to_none(values.mean()) for name, values in by_name.items()},
        "std": {name: nan_to_none(values.std(ddof=1)) if values[1:].size else None for name, values in by_name.items()},
    }

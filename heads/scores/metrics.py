"""Scores a run's forecasts, giving the content of metrics.json, and chooses its thresholds on dev."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from egocache import EgocacheError, counted
from egocache.constants import STEPS_PER_SECOND
from heads.labels.controls import CONTROLS, control_scores
from heads.labels.events import PROTOCOL
from heads.labels.pauses import PAUSE_RULES
from heads.labels.targets import CLASSES, HORIZONS, has_target
from heads.labels.truth import Truth
from heads.notices import log
from heads.scores.average_precision import dense_ap
from heads.scores.bootstrap import Measures, Resamples, nan_to_none
from heads.scores.forecast import Forecast, entry_scores
from heads.scores.held_out_thresholds import held_out_thresholds
from heads.scores.intervals import Bootstrap, Estimates
from heads.scores.measure import Kind, Measure
from heads.scores.measures import MEAN_MAP, MEASURES, compute, in_verdicts, of_kind
from heads.scores.threads import in_threads
from heads.scores.thresholds import choose_thresholds
from heads.settings import RESAMPLES

FEW_ONSETS = 20
CONSTANT = "constant"  # a forecast that never changes, which has the prior's AP

# The thresholds that were chosen on dev, by seed or control, as run.json holds them: with None for NaN.
FrozenThresholds = Mapping[str, Mapping[str, float | None]]


def require_onsets(dev: Truth, cache: object) -> None:
    onsets = len(dev.onsets.rows)
    if not onsets:
        raise EgocacheError(
            f"{cache}: --calibrate needs a wearer onset in dev (0.4 s of speech after 1 s of their silence), and "
            "there is none. Put more recordings in dev, or leave out --calibrate"
        )
    if onsets < FEW_ONSETS:
        log.warning(f"dev has only {counted(onsets, 'onset')}, so its thresholds are rough")


def calibrate(dev: Truth, seeds: Sequence[int], probabilities: np.ndarray) -> dict[str, Any]:
    """The `calibration` entry of run.json."""
    scores = dict(zip(map(str, seeds), entry_scores(probabilities), strict=True))
    scores |= {name: control_scores(name, dev) for name in CONTROLS}
    thresholds = {}
    for name, q in scores.items():
        thresholds[name] = {key: nan_to_none(value) for key, value in thresholds_on(dev, q).items()}
    return {"counts": dev.counts(), "thresholds": thresholds}


def thresholds_on(truth: Truth, q: np.ndarray) -> dict[str, float]:
    """Choose the thresholds on these recordings. `q` is the wearer's score for the next 0.2 s, as [rows]."""
    chosen = choose_thresholds(truth, q, Resamples.plain(len(q)))
    return {key: float(by_resample[0]) for key, by_resample in chosen.items()}


def thresholds_for(frozen: FrozenThresholds | None, name: object) -> dict[str, float]:
    """The thresholds of one seed or control. They are empty if the run is not calibrated."""
    stored = (frozen or {}).get(str(name), {})
    return {key: np.nan if value is None else value for key, value in stored.items()}


def estimate_run(
    bootstrap: Bootstrap,
    seeds: Sequence[int],
    probabilities: np.ndarray,
    frozen: FrozenThresholds | None,
    trained: bool,
) -> Estimates:
    """Every measure of a run's forecasts, which are [seeds, rows, horizons, classes]."""
    forecasts = [
        Forecast(bootstrap.truth, scores, bootstrap.resamples, thresholds_for(frozen, seed))
        for seed, scores in zip(seeds, probabilities, strict=True)
    ]
    # The AP of one seed fills the cores by itself. The other measures take a thread for each seed.
    dense = [compute(of_kind(Kind.DENSE), forecast) for forecast in forecasts]
    others = in_threads(_measures_of_the_wearer, forecasts, most=bootstrap.resamples.useful_threads)
    by_seed = [first | second for first, second in zip(dense, others, strict=True)]
    return bootstrap.estimates(by_seed, trained)


def _measures_of_the_wearer(forecast: Forecast) -> Measures:
    return compute(of_kind(Kind.EVENTS, Kind.PAUSES), forecast)


def _estimate_control(bootstrap: Bootstrap, name: str, frozen: FrozenThresholds | None) -> Estimates:
    q = control_scores(name, bootstrap.truth)
    forecast = Forecast(bootstrap.truth, q, bootstrap.resamples, thresholds_for(frozen, name))
    return bootstrap.estimates([_measures_of_the_wearer(forecast)], trained=False)


def _estimate_prior(bootstrap: Bootstrap) -> Estimates:
    constant = np.broadcast_to(np.float32(0), bootstrap.truth.targets.shape)
    forecast = Forecast(bootstrap.truth, constant, bootstrap.resamples)
    return bootstrap.estimates([compute([MEAN_MAP], forecast)], trained=False)


def score_run(
    truth: Truth, seeds: Sequence[int], probabilities: np.ndarray, frozen: FrozenThresholds | None, trained: bool
) -> dict[str, Any]:
    """The content of metrics.json, from `probabilities` of [seeds, rows, horizons, classes].

    `frozen` holds the thresholds that were chosen on dev, if any were. The intervals use the resamples that `compare`
    uses by default.
    """
    bootstrap = Bootstrap(truth, RESAMPLES, seed=0)
    run = estimate_run(bootstrap, seeds, probabilities, frozen, trained)
    controls = {name: _estimate_control(bootstrap, name, frozen) for name in CONTROLS}

    metrics = ap_by_horizon(seeds, probabilities, truth.targets)
    beyond_the_curves = [measure for measure in of_kind(Kind.DENSE) if not measure.required]
    if beyond_the_curves:
        metrics["dense"] = _summary(run, beyond_the_curves)
    metrics["events"] = _events_part(truth, seeds, run, controls, frozen)
    metrics["pauses"] = _pauses_part(bootstrap, seeds, run, controls)
    metrics["against"] = _against_part(bootstrap, run, controls)
    metrics["conversations"] = _conversations_part(truth, seeds, probabilities, frozen)
    return metrics


def lacks_a_measure(metrics: Mapping[str, Any]) -> bool:
    """Whether this metrics.json was written before a measure joined the table, and so must be scored again."""
    added = {measure.name for measure in MEASURES if not measure.required}
    added_to_verdicts = added & {measure.name for measure in in_verdicts()}
    if not added or "against" not in metrics:  # the first formats have no events to add to
        return False
    stored = {name for kind in Kind for name in metrics.get(kind.value, {}).get("mean", ())}
    in_each_verdict = all(added_to_verdicts <= metrics["against"][name].keys() for name in CONTROLS)
    return not (added <= stored and in_each_verdict)


def _events_part(
    truth: Truth,
    seeds: Sequence[int],
    run: Estimates,
    controls: Mapping[str, Estimates],
    frozen: FrozenThresholds | None,
) -> dict[str, Any]:
    measures = of_kind(Kind.EVENTS)
    return {
        "protocol": asdict(PROTOCOL),
        "thresholds_from": _thresholds_from(truth, frozen),
        "counts": truth.counts(),
        "excluded": truth.excluded(),
        **_summary(run, measures),
        "seeds": _by_seed(run, seeds, measures),
        "controls": {name: _summary(control, measures)["mean"] for name, control in controls.items()},
    }


def _thresholds_from(truth: Truth, frozen: FrozenThresholds | None) -> str | None:
    if frozen:
        return "dev"
    return "other conversations" if len(truth.conversations) > 1 else None


def _pauses_part(
    bootstrap: Bootstrap, seeds: Sequence[int], run: Estimates, controls: Mapping[str, Estimates]
) -> dict[str, Any]:
    measures = of_kind(Kind.PAUSES)

    def with_intervals(estimates: Estimates) -> dict[str, Any]:
        intervals = {measure.name: bootstrap.interval(estimates, measure.name) for measure in measures}
        return _summary(estimates, measures) | {"interval": intervals}

    return {
        "protocol": asdict(PAUSE_RULES),
        "counts": bootstrap.truth.pause_counts(),
        "clusters": len(bootstrap.truth.conversations),
        **with_intervals(run),
        "seeds": _by_seed(run, seeds, measures),
        "controls": {name: with_intervals(control) for name, control in controls.items()},
    }


def _against_part(bootstrap: Bootstrap, run: Estimates, controls: Mapping[str, Estimates]) -> dict[str, Any]:
    """What a run's own verdict needs to know of its differences from each control, and from the prior."""

    def differences(rival: Estimates, measures: Sequence[Measure]) -> dict[str, Any]:
        found = bootstrap.differences(rival, run, [measure.name for measure in measures])
        return {name: asdict(difference) for name, difference in found.items()}

    against = {name: differences(control, in_verdicts()) for name, control in controls.items()}
    against[CONSTANT] = differences(_estimate_prior(bootstrap), [MEAN_MAP])
    return against


def _conversations_part(
    truth: Truth, seeds: Sequence[int], probabilities: np.ndarray, frozen: FrozenThresholds | None
) -> dict[str, Any]:
    """Each conversation's scores, at the thresholds that it is judged at among all the others."""
    thresholds_by_seed = [
        held_out_thresholds(truth, q, thresholds_for(frozen, seed))
        for seed, q in zip(seeds, entry_scores(probabilities), strict=True)
    ]
    conversation_of_recording = truth.conversation[truth.first_rows[:-1]]
    conversations = {}
    for number, group in enumerate(truth.conversations):
        part, rows = truth.part(np.flatnonzero(conversation_of_recording == number))
        once = Resamples.plain(len(rows))
        by_seed = []
        for scores, chosen in zip(probabilities[:, rows], thresholds_by_seed, strict=True):
            thresholds = {key: by_conversation[number] for key, by_conversation in chosen.items()}
            by_seed.append(compute(MEASURES, Forecast(part, scores, once, thresholds)))
        values = {name: np.array([found[name].item() for found in by_seed]) for name in by_seed[0]}
        conversations[group] = {"counts": part.counts(), **over_seeds(values)}
    return conversations


def ap_by_horizon(seeds: Sequence[int], probabilities: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    """AP by class and horizon, over all the rows, as EgoSpeak defines it. What is undefined is None."""
    whole = Resamples.plain(len(targets))
    found = [dense_ap(scores, targets, whole) for scores in probabilities]
    curves = {  # each is [seeds, ...]
        "mean_map": np.ma.masked_invalid([ap.mean[0] for ap in found]),
        "map": np.ma.masked_invalid([ap.by_horizon[:, 0] for ap in found]),
        "ap": np.ma.masked_invalid([ap.table[..., 0] for ap in found]),
    }
    pairs = has_target(targets).sum(0)  # for each horizon, the cutoffs whose bin lies inside the recording
    metrics: dict[str, Any] = {
        "horizons": [horizon / STEPS_PER_SECOND for horizon in range(1, HORIZONS + 1)],
        "pairs": pairs.tolist(),
    }
    for name, by_seed in curves.items():
        spread = by_seed.std(0, ddof=1) if len(seeds) > 1 else np.ma.masked_all(by_seed.shape[1:])
        metrics[name] = _as_json(by_seed.mean(0))
        metrics[f"{name}_std"] = _as_json(spread)
    metrics["share"] = _as_json(100 * np.ma.divide(targets.sum(0).T, pairs))
    metrics["seeds"] = {
        str(seed): {name: _as_json(by_seed[number]) for name, by_seed in curves.items()}
        for number, seed in enumerate(seeds)
    }
    return metrics


def _as_json(values: np.ndarray) -> Any:
    """A number, a list by horizon, or such a list for each class. A masked value becomes None."""
    lists = np.ma.asarray(values).tolist()
    return dict(zip(CLASSES, lists, strict=True)) if np.ndim(values) == 2 else lists


def _by_seed(run: Estimates, seeds: Sequence[int], measures: Sequence[Measure]) -> dict[str, dict[str, float | None]]:
    return {
        str(seed): {measure.name: nan_to_none(run.by_name[measure.name].by_seed[number]) for measure in measures}
        for number, seed in enumerate(seeds)
    }


def _summary(run: Estimates, measures: Sequence[Measure]) -> dict[str, Any]:
    return over_seeds({measure.name: run.by_name[measure.name].by_seed for measure in measures})


def over_seeds(by_name: Mapping[str, np.ndarray]) -> dict[str, dict[str, float | None]]:
    """If one seed lacks a measure it has no mean, since the other seeds alone could make it look too good."""
    means = {}
    spreads = {}
    for name, by_seed in by_name.items():
        means[name] = nan_to_none(by_seed.mean())
        spreads[name] = nan_to_none(by_seed.std(ddof=1)) if len(by_seed) > 1 else None
    return {"mean": means, "std": spreads}

"""What a run is and how it did, as plain data. `heads info`, `fit` and `tune` print this."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from functools import reduce
from operator import getitem
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from heads.comparison import why_no_intervals
from heads.reporting import verdicts
from heads.reporting.score_tables import Runs, counts_of, statistics_of
from heads.runs.caveats import caveats, counterfactual_of, scored_part
from heads.runs.folder import ABOUT_FILE, read_file
from heads.runs.record import Record, as_json
from heads.runs.run import Run, as_run
from heads.runs.train_overlap import is_held_out
from heads.scores.intervals import Difference
from heads.scores.measure import PER_MINUTE, Kind, Measure, Place
from heads.scores.measures import MEAN_MAP, ONSET_AP, in_verdicts, shown_in
from heads.scores.metrics import CONSTANT, FEW_ONSETS

Scores = dict[str, dict[str, Any]]  # by measure: the run's "mean" and "std" over seeds, and what it is set beside


def run_info(run: Run | str | Path) -> dict[str, Any]:
    """Describe a run, as `heads info --json` does. It needs no cache, and what an old run didn't record is None."""
    run = as_run(run)
    record = run.record
    change = counterfactual_of(run)
    return {
        "path": str(run.path),
        "fusion": str(run.settings.fusion),
        "code": run.settings.row.source,
        "description": run.settings.row.summary,
        "about": _about(run),
        "parameters": run.parameters,
        "features": {name: _feature(record, name) for name in run.streams},
        "dataset": record.dataset,
        "recordings": {
            "trained_on": len(record.trained_on),
            "calibrated_on": len(record.calibrated_on),
            "scored_on": len(record.scored_on),
        },
        "trained_hours": record.trained_hours,
        "learnt_from": [
            {"option": other.option, "name": other.name, "trained_on": len(other.trained_on)}
            for other in record.learnt_from
        ],
        "split": scored_part(run),
        "settings": asdict(run.settings),
        "tuning": record.tuning_options or None,
        "counterfactual": change._asdict() if change else None,
        "command": record.provenance.command,
        "created": record.provenance.created,
        "device": record.provenance.device,
        "egocache": record.provenance.egocache,
        "learning_curve": run.learning_curve,
        "scores": _main_scores(run),
        "counts": counts_of(run) or None,
        "verdict": _verdict(run),
        **marks([run]),
    }


def _about(run: Run) -> dict[str, str]:
    """The paragraphs of its about.txt, each by the label before its colon."""
    if ABOUT_FILE not in run.record.files:
        return {}
    text = read_file(run, run.path / ABOUT_FILE).decode(errors="replace")
    paragraphs = (" ".join(paragraph.split()).partition(": ") for paragraph in text.split("\n\n"))
    return {label: words for label, _, words in paragraphs}


def _feature(record: Record, stream: str) -> dict[str, Any]:
    model = None
    if record.models is not None:
        model = as_json(record.models[stream])
        del model["behaviour"]  # the many numbers by which a function is recognised
    return {"id": record.streams[stream], "model": model, "settings": record.stream_settings.get(stream)}


def runs_info(runs: Runs) -> dict[str, Any]:
    return {"runs": {name: run_info(run) for name, run in runs.items()}, **marks(runs.values())}


def marks(runs: Collection[Run]) -> dict[str, Any]:
    """The warnings that go with these runs' numbers, as flags and as sentences."""
    return {
        "random_weights": any(run.random_weights for run in runs),
        "synthetic": any(run.synthetic for run in runs),
        "deployable": all(run.deployable for run in runs),
        "causality_checked": all(run.record.causality_checked for run in runs),
        "held_out": all(map(is_held_out, runs)),
        "labels_by": sorted({maker for run in runs for maker in run.labels_by}),
        "caveats": caveats(runs),
    }


def by_epoch(run: Run, key: str) -> np.ndarray:
    """One entry of its learning curve, as [epochs, heads]. There is a head for each seed and fold."""
    epochs: dict[int, list[float | None]] = {}
    for entry in run.learning_curve:
        epochs.setdefault(entry["epoch"], []).append(entry[key])
    heads = min(map(len, epochs.values()), default=0)
    return np.array([values[:heads] for values in epochs.values()], float)


def _main_scores(run: Run) -> Scores:
    """The dense measures stand beside the prior, and the others beside the best control."""
    statistics = statistics_of(run)
    scores: Scores = {}
    for measure in shown_in(Place.SUMMARY):
        if measure.name not in statistics["mean"]:  # format 1 has only the AP by horizon
            continue
        score = {"mean": statistics["mean"][measure.name], "std": statistics["std"][measure.name]}
        if measure.kind is Kind.PAUSES:
            score["interval"] = run.metrics["pauses"]["interval"][measure.name]
        if measure.kind is Kind.DENSE:
            score["prior"] = _prior_score(run.metrics["share"], measure)
        else:
            rival = _rival(run, measure)
            score["control"] = _control_scores(run, measure)[rival] if rival else None
            score["control_name"] = rival
        scores[measure.name] = score
    return scores


def _control_scores(run: Run, measure: Measure) -> dict[str, float | None]:
    if measure.kind is Kind.PAUSES:
        return {name: summary["mean"][measure.name] for name, summary in run.metrics["pauses"]["controls"].items()}
    return {name: scores[measure.name] for name, scores in run.metrics["events"]["controls"].items()}


def _best_control(run: Run, measure: Measure) -> str | None:
    defined = {name: value for name, value in _control_scores(run, measure).items() if value is not None}
    best = max if measure.higher_is_better else min
    return best(defined, key=defined.__getitem__, default=None)


def _rival(run: Run, measure: Measure) -> str | None:
    """The control that a measure is set beside.

    False entries mean little without what they cost, so all of those share the control that enters least.
    """
    if not (measure.aim or measure.cost):
        return _best_control(run, measure)
    rates = [rate for rate in shown_in(Place.SUMMARY) if rate.aim and rate.unit == PER_MINUTE]
    return next(filter(None, (_best_control(run, rate) for rate in rates)), None)


def _prior_score(share: Mapping[str, list[float | None]], measure: Measure) -> float | None:
    """The prior gives the same score at every cutoff, so its AP for a class is that class's share of the cutoffs."""

    def mean(values: Iterable[float | None]) -> float | None:
        present = [value for value in values if value]
        return fmean(present) if present else None

    if not measure.in_ap_curves:
        return None
    by_horizon = [mean(shares) for shares in zip(*share.values(), strict=False)]
    curves: Any = {"ap": share, "map": by_horizon, "mean_map": mean(by_horizon)}
    return reduce(getitem, measure.in_ap_curves, curves) or None


def _verdict(run: Run) -> str:
    """How the run differs from the prior and from the best controls, by the intervals that `compare` would give."""
    if "against" not in run.metrics:
        return "None, because a run in format 1 holds no speech times. `heads eval --features` writes one that does."
    cause = why_no_intervals([run], len(run.metrics["conversations"]))
    if cause:
        return f"None, because {cause}."

    def against(control: str | None, measure: Measure) -> Difference:
        return Difference(**run.metrics["against"][control or "random"][measure.name])

    sentences = []
    mean_map = against(CONSTANT, MEAN_MAP)
    if mean_map.low is not None:
        sentences.append(f"Against the prior, it has {verdicts.higher_or_lower(mean_map, MEAN_MAP.in_a_sentence)}.")

    counts = counts_of(run)
    differences = {measure.name: against(_rival(run, measure), measure) for measure in in_verdicts()}
    found = []
    onset_ap = differences[ONSET_AP.name]
    if onset_ap.low is not None and counts["onsets"] >= FEW_ONSETS:
        found.append(verdicts.higher_or_lower(onset_ap, ONSET_AP.in_a_sentence))
    found.append(verdicts.verdict(differences, counts, None))
    sentences.append(f"Against the best control, it has {', and '.join(found)}.")
    return " ".join(sentences)

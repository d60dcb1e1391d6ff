"""What a run is and how it did, as plain data. `heads info`, `fit` and `tune` print this."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from heads.comparison import why_no_intervals
from heads.labels.events import DEFAULT_RECALL
from heads.labels.pauses import PAUSE_MEASURES
from heads.reporting import verdicts
from heads.reporting.score_tables import Runs, counts_of, statistics_of
from heads.runs.caveats import caveats, counterfactual_of, scored_part
from heads.runs.folder import record_of
from heads.runs.held_out import is_held_out
from heads.runs.run import Run, as_run
from heads.runs.streams import is_causality_checked
from heads.scores.intervals import Difference
from heads.scores.metrics import CONSTANT, FEW_ONSETS

Scores = dict[str, dict[str, Any]]  # by measure: the run's "mean" and "std" over seeds, and what it is set beside


def run_info(run: Run | str | Path) -> dict[str, Any]:
    """Describe a run, as `heads info --json` does. It needs no cache, and what an old run didn't record is None."""
    record = record_of(run := as_run(run))
    made, change, scores = record.get("provenance", {}), counterfactual_of(run), _main_scores(run)
    return {
        "path": str(run.path),
        "fusion": str(run.settings.fusion),
        "code": run.settings.row.source,
        "description": run.settings.row.summary,
        "parameters": run.parameters,
        "features": {
            name: {
                "id": identity,
                "model": _model(record, name),
                "settings": record.get("stream_settings", {}).get(name),
            }
            for name, identity in run.streams.items()
        },
        "dataset": record["dataset"],
        "recordings": {use: len(record.get(use, ())) for use in ("trained_on", "calibrated_on", "scored_on")},
        "split": scored_part(run),
        "settings": asdict(run.settings),
        "tuning": {key: value for key, value in (record.get("tuning") or {}).items() if key != "from"} or None,
        "counterfactual": change and change._asdict(),
        **{key: made.get(key) for key in ("command", "created", "device", "egocache")},
        "learning_curve": run.learning_curve,
        "scores": scores,
        "counts": run.metrics.get("events", {}).get("counts"),
        "verdict": _verdict(run, scores),
        **marks([run]),
    }


def _model(record: Mapping[str, Any], stream: str) -> dict[str, Any] | None:
    """What made a stream, without the many numbers by which a function is recognised."""
    if "models" not in record:
        return None
    return {key: value for key, value in record["models"][stream].items() if key != "behaviour"}


def runs_info(runs: Runs) -> dict[str, Any]:
    return {"runs": {name: run_info(run) for name, run in runs.items()}, **marks(runs.values())}


def marks(runs: Collection[Run]) -> dict[str, Any]:
    """The warnings that go with these runs' numbers, as flags and as sentences."""
    return {
        "random_weights": any(run.random_weights for run in runs),
        "synthetic": any(run.synthetic for run in runs),
        "deployable": all(run.deployable for run in runs),
        "causality_checked": all(is_causality_checked(record_of(run)) for run in runs),
        "held_out": all(map(is_held_out, runs)),
        "labels_by": sorted({maker for run in runs for maker in run.labels_by}),
        "caveats": caveats(runs),
    }


def by_epoch(run: Run, key: str) -> np.ndarray:
    """One entry of its learning curve, as [epochs, heads]. There is a head for each seed and fold."""
    epochs: dict[int, list[float | None]] = {}
    for entry in run.learning_curve:
        epochs.setdefault(entry["epoch"], []).append(entry[key])
    return np.array(list(zip(*zip(*epochs.values(), strict=False), strict=False)), float)


def _main_scores(run: Run) -> Scores:
    """The dense measures stand beside the prior, and the event measures beside the best control."""
    own = statistics_of(run)
    scores = {
        measure: {"mean": own["mean"][measure], "std": own["std"][measure], "prior": prior}
        for measure, prior in _prior_scores(run.metrics["share"]).items()
    }
    if not (controls := run.metrics.get("events", {}).get("controls")):
        return scores

    def best_control(measure: str, choose: Any) -> str | None:
        values = {name: each[measure] for name, each in controls.items() if each[measure] is not None}
        return choose(values, key=values.get, default=None)

    entries, recall = verdicts.FALSE_ENTRIES, f"onset_recall_{DEFAULT_RECALL}"
    # False entries mean little without the recall that they buy, so these rows show the same control.
    in_silence = f"false_entries_in_silence_{DEFAULT_RECALL}"
    for_entries = best_control(entries, min) or best_control(in_silence, min)
    beside = {"onset_ap": best_control("onset_ap", max)} | dict.fromkeys((entries, in_silence, recall), for_entries)
    for measure, name in beside.items():
        scores[measure] = {kind: own[kind][measure] for kind in ("mean", "std")}
        scores[measure] |= {"control": controls[name][measure] if name else None, "control_name": name}
    return scores | _pause_scores(run.metrics["pauses"])


def _pause_scores(pauses: Mapping[str, Any]) -> Scores:
    scores: Scores = {}
    for measure in PAUSE_MEASURES:
        values = {name: each["mean"][measure] for name, each in pauses["controls"].items()}
        best = max((name for name in values if values[name] is not None), key=values.__getitem__, default=None)
        scores[measure] = {kind: pauses[kind][measure] for kind in ("mean", "std", "interval")}
        scores[measure] |= {"control": values.get(best), "control_name": best}
    return scores


def _prior_scores(share: Mapping[str, list[float | None]]) -> dict[str, float | None]:
    """The prior gives the same score at every cutoff, so its AP for a class is that class's share of the cutoffs."""

    def mean(values: Any) -> float | None:
        return fmean(present) if (present := list(filter(None, values))) else None

    by_horizon = [mean(shares) for shares in zip(*share.values(), strict=False)]
    return {"map_0.2": by_horizon[0], "wearer_ap_0.2": share["wearer"][0] or None, "mean_map": mean(by_horizon)}


def _verdict(run: Run, scores: Scores) -> str:
    """How the run differs from the prior and from the best controls, by the intervals that `compare` would give."""
    if "against" not in run.metrics:
        return "None, because a run in format 1 holds no speech times. `heads eval --features` writes one that does."
    if cause := why_no_intervals([run], len(run.metrics["conversations"])):
        return f"None, because {cause}."

    def against(control: str | None, measure: str) -> Difference:
        return Difference(**run.metrics["against"][control or "random"][measure])

    def against_best(measure: str) -> Difference:
        return against(scores[measure]["control_name"], measure)

    sentences = []
    if (mean_map := against(CONSTANT, "mean_map")).low is not None:
        sentences.append(f"Against the prior, it has {verdicts.higher_or_lower(mean_map, 'mean mAP')}.")
    found = []
    counts = counts_of(run)
    if (onset_ap := against_best("onset_ap")).low is not None and counts["onsets"] >= FEW_ONSETS:
        found.append(verdicts.higher_or_lower(onset_ap, "onset AP"))
    rival = scores[verdicts.FALSE_ENTRIES]["control_name"]
    differences = {measure: against(rival, measure) for measure in (verdicts.FALSE_ENTRIES, *verdicts.COSTS)}
    differences |= {measure: against_best(measure) for measure in PAUSE_MEASURES}
    found.append(verdicts.verdict(differences, counts, None))
    return " ".join([*sentences, f"Against the best control, it has {', and '.join(found)}."])

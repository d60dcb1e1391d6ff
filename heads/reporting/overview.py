"""What a run is and how it did, as plain data. `heads info`, `fit` and `tune` print this."""

from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from egocache import counted
from heads.labels.events import DEFAULT_RECALL
from heads.labels.pauses import PAUSE_MEASURES, SIDES
from heads.reporting.score_tables import Runs, counts_of, pauses_lead, statistics_of
from heads.runs.caveats import caveats, counterfactual_of, scored_part
from heads.runs.folder import Run, as_run, record_of
from heads.scores.metrics import DESCRIPTIVE, FEW_ONSETS
from heads.settings import as_shown

FEW_MINUTES = 1  # of exchange, below which no verdict on false entries is given
FEW_PAUSES = 20  # after one side, below which no verdict on them is given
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
                "model": record.get("models", {}).get(name),
                "settings": record.get("stream_settings", {}).get(name),
            }
            for name, identity in run.streams.items()
        },
        "dataset": record["dataset"],
        "recordings": {use: len(record.get(use, ())) for use in ("trained_on", "calibrated_on", "scored_on")},
        "split": scored_part(run),
        "settings": as_shown(run.settings),
        "tuning": {key: value for key, value in (record.get("tuning") or {}).items() if key != "from"} or None,
        "counterfactual": change and change._asdict(),
        **{key: made.get(key) for key in ("command", "created", "device", "egocache")},
        "learning_curve": run.learning_curve,
        "scores": scores,
        "counts": run.metrics.get("events", {}).get("counts"),
        "verdict": _verdict(run, scores),
        **marks([run]),
    }


def runs_info(runs: Runs) -> dict[str, Any]:
    return {"runs": {name: run_info(run) for name, run in runs.items()}, **marks(runs.values())}


def marks(runs: Collection[Run]) -> dict[str, Any]:
    """The warnings that go with these runs' numbers, as flags and as sentences."""
    return {
        "random_weights": any(run.random_weights for run in runs),
        "synthetic": any(run.synthetic for run in runs),
        "deployable": all(run.deployable for run in runs),
        "causality_checked": not any(run.settings.row.outside for run in runs),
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

    prefix = "" if run.thresholds else DESCRIPTIVE
    entries, recall = (f"{prefix}{name}_{DEFAULT_RECALL}" for name in ("false_entries", "onset_recall"))
    # False entries mean little without the recall that they buy, so both rows show the same control.
    for_entries = best_control(entries, min) or best_control(recall, max)
    for measure, name in (("onset_ap", best_control("onset_ap", max)), (entries, for_entries), (recall, for_entries)):
        scores[measure] = {kind: own[kind][measure] for kind in ("mean", "std")}
        scores[measure] |= {"control": controls[name][measure] if name else None, "control_name": name}
    return scores | _pause_scores(run.metrics.get("pauses"))


def _pause_scores(pauses: Mapping[str, Any] | None) -> Scores:
    scores: Scores = {}
    if not pauses:
        return scores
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
    """Say which way the scores differ. No difference has an interval here, so it never calls a difference real."""
    gaps = [_gap(scores["mean_map"], "mean mAP", "prior"), _gap(scores.get("onset_ap", {}), "onset AP", "control")]
    sentences = [f"Its {', and its '.join(filter(None, gaps))}."] if any(gaps) else []
    if "onset_ap" in scores and "pauses" in run.metrics and pauses_lead(counts_of(run)):
        sentences.append(_on_pauses(run.metrics["pauses"]["counts"], scores))
    elif "onset_ap" in scores:
        *_, entries, recall = (score for measure, score in scores.items() if measure not in PAUSE_MEASURES)
        sentences.append(_on_interruptions(run.metrics["events"]["counts"], entries, recall))
    return " ".join([*sentences, "These differences have no error bars, so a small one may be chance."])


def _gap(score: Mapping[str, Any], name: str, beside: str) -> str | None:
    if score.get("mean") is None or score.get(beside) is None:
        return None
    gain = round(score["mean"], 1) - round(score[beside], 1)  # of the numbers as they are printed
    size = f"{abs(gain):.1f} points {'above' if gain > 0 else 'below'}" if gain else "the same as"
    return f"{name} is {size} the {'best control' if beside == 'control' else beside}'s"


def _on_pauses(counts: Mapping[str, int], scores: Scores) -> str:
    judged = {side: counts[f"pauses_after_{side}"] for side in SIDES}
    gaps = [
        _gap(scores[measure], f"pause AUC after {name}", "control")
        for measure, (side, name) in zip(PAUSE_MEASURES, SIDES.items(), strict=True)
        if judged[side] >= FEW_PAUSES
    ]
    if any(gaps):
        return f"Its {', and its '.join(filter(None, gaps))}."
    if max(judged.values()) >= FEW_PAUSES:
        return "It has no pause AUC, because it leaves out some scores or the same side always speaks next."
    return (
        f"With {counted(sum(judged.values()), 'pause')}, there is too little data to say if it tells who speaks next."
    )


def _on_interruptions(counts: Mapping[str, Any], entries: Mapping[str, Any], recall: Mapping[str, Any]) -> str:
    if counts["onsets"] < FEW_ONSETS or counts["exchange_minutes"] < FEW_MINUTES:
        return (
            f"With {counted(counts['onsets'], 'onset')} and {counts['exchange_minutes']:.1f} minutes of talk between "
            "others, there is too little data to say whether it interrupts less than the controls."
        )
    if None in (entries["mean"], recall["mean"], entries["control"], recall["control"]):
        return (
            f"False entries can't be compared, because this run or every control can't reach {DEFAULT_RECALL}% recall."
        )

    def than(score: Mapping[str, Any], less: str, same: str, more: str) -> str:
        own, control = round(score["mean"], 1), round(score["control"], 1)
        return less if own < control else more if own > control else same

    return (
        f"It makes {than(entries, 'fewer false entries than', 'as many false entries as', 'more false entries than')} "
        f"the best control, while catching {than(recall, 'fewer', 'as many', 'more')} onsets."
    )

"""Puts differences into words. A difference is called real only where its interval leaves out zero."""

from collections.abc import Mapping
from typing import Any

from egocache import counted
from egocache.terminal.wording import listed
from heads.labels.events import DEFAULT_RECALL
from heads.labels.pauses import SIDES
from heads.reporting.table import MIN_MINUTES
from heads.scores.intervals import Difference
from heads.scores.measures import FALSE_ENTRIES, MEASURES, ONSET_AP, PAUSE_AUC
from heads.scores.metrics import FEW_ONSETS

Differences = Mapping[str, Difference]  # B minus A, by measure
FEW_MINUTES = 1  # of exchange, below which no verdict on false entries is given
FEW_PAUSES = 20  # after one side, below which no verdict on them is given


def pauses_lead(counts: Mapping[str, Any]) -> bool:
    """Whether the pause measure is the headline, because others talk too little among themselves, as in a dyad."""
    has_pauses = any(counts[f"pauses_after_{side}"] for side in SIDES)
    return has_pauses and counts["exchange_minutes"] < MIN_MINUTES


def is_on_pauses(differences: Differences, counts: Mapping[str, Any]) -> bool:
    """Whether the verdict is on pauses: either they lead, or a run has scores nowhere else."""
    only_at_pauses = counts["onsets"] > 0 and differences[ONSET_AP.name].difference is None
    return only_at_pauses or pauses_lead(counts)


def question(differences: Differences, counts: Mapping[str, Any]) -> str:
    """What `verdict` answers."""
    return "Does B tell better who speaks next?" if is_on_pauses(differences, counts) else "Does B interrupt less?"


def verdict(differences: Differences, counts: Mapping[str, Any], no_intervals: str | None) -> str:
    """What B has that A hasn't. As in the floor-action draft, every cost in onsets or yields is named too."""
    if no_intervals:
        return f"no verdict, because {no_intervals}"
    judge = on_pauses if is_on_pauses(differences, counts) else _on_false_entries
    found = judge(differences, counts)
    costs = _costs(differences) if counts["onsets"] >= FEW_ONSETS else []
    return f"{found}, with {listed(costs)}" if costs else found


def higher_or_lower(difference: Difference, name: str) -> str:
    """Such as "a higher onset AP"."""
    words = {-1: "a lower", 0: "no clear difference in", 1: "a higher"}
    return f"{words[difference.direction]} {name}"


def on_pauses(differences: Differences, counts: Mapping[str, Any]) -> str:
    judged = {side: counts[f"pauses_after_{side}"] for side in SIDES}
    if max(judged.values()) < FEW_PAUSES:
        return f"too little data to judge who speaks next ({counted(sum(judged.values()), 'pause')})"
    found = []
    for side, measure in PAUSE_AUC.items():
        difference = differences[measure.name]
        if judged[side] >= FEW_PAUSES and difference.low is not None:
            found.append(higher_or_lower(difference, measure.in_a_sentence))
    if not found:
        return "no pause AUC to compare (one side ends every pause, or they lie in too few conversations)"
    return ", and ".join(found)


def _on_false_entries(differences: Differences, counts: Mapping[str, Any]) -> str:
    entries = differences[FALSE_ENTRIES.name]
    enough_onsets = counts["onsets"] >= FEW_ONSETS
    minutes = counts["exchange_minutes"]
    if entries.difference is None and enough_onsets and minutes:
        return f"no verdict on false entries (one side can't reach {DEFAULT_RECALL}% recall)"
    if not enough_onsets or minutes < FEW_MINUTES or entries.low is None:
        data = f"{counted(counts['onsets'], 'onset')}, {minutes:.1f} minutes of exchange"
        return f"too little data to judge false entries ({data})"
    words = {-1: "fewer", 0: "no clear difference in", 1: "more"}
    return f"{words[entries.direction]} false entries"


def _costs(differences: Differences) -> list[str]:
    """Few conversations give wide intervals, which must not let a gain pass for free."""
    gains = differences[FALSE_ENTRIES.name].direction < 0
    costs = []
    for measure in MEASURES:
        # The controls have no dense measures, so a verdict against one has no such cost.
        if not measure.cost or measure.name not in differences:
            continue
        change = differences[measure.name]
        worsening = measure.worse * (change.difference or 0)
        if change.direction == measure.worse:
            costs.append(measure.cost.words)
        elif gains and worsening >= measure.cost.notable:
            costs.append(f"perhaps {measure.cost.words}")
    return costs

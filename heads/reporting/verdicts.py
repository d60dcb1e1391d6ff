"""Puts differences into words. A difference is called real only where its interval leaves out zero."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from egocache import counted
from egocache.terminal.wording import listed
from heads.labels.events import DEFAULT_RECALL
from heads.labels.pauses import PAUSE_MEASURES, SIDES
from heads.reporting.table import MIN_MINUTES
from heads.scores.intervals import Difference
from heads.scores.metrics import FEW_ONSETS

Differences = Mapping[str, Difference]  # B minus A, by measure
FEW_MINUTES = 1  # of exchange, below which no verdict on false entries is given
FEW_PAUSES = 20  # after one side, below which no verdict on them is given
FALSE_ENTRIES = f"false_entries_{DEFAULT_RECALL}"


class Cost(NamedTuple):
    """A way of paying for fewer false entries."""

    words: str
    worse: int  # the sign of a change for the worse
    notable: float  # a change this large is named beside a gain even if its interval holds zero


COSTS = {
    f"onset_recall_{DEFAULT_RECALL}": Cost("lower onset recall", -1, 2),
    f"onset_latency_{DEFAULT_RECALL}": Cost("later onsets", 1, 0.1),
    f"false_entries_in_silence_{DEFAULT_RECALL}": Cost("more entries in any silence", 1, 1),
    "yield_recall": Cost("lower yield recall", -1, 2),
    "false_yields": Cost("more false yields", 1, 2),
}


def pauses_lead(counts: Mapping[str, Any]) -> bool:
    """Whether the pause measure is the headline, because others talk too little among themselves, as in a dyad."""
    return counts["exchange_minutes"] < MIN_MINUTES and any(counts[f"pauses_after_{side}"] for side in SIDES)


def question(counts: Mapping[str, Any]) -> str:
    """What `verdict` answers."""
    return "Does B tell better who speaks next?" if pauses_lead(counts) else "Does B interrupt less?"


def verdict(differences: Differences, counts: Mapping[str, Any], no_intervals: str | None) -> str:
    """What B has that A hasn't. As in the floor-action draft, every cost in onsets or yields is named too."""
    if no_intervals:
        return f"no verdict, because {no_intervals}"
    found = on_pauses(differences, counts) if pauses_lead(counts) else _on_false_entries(differences, counts)
    costs = _costs(differences) if counts["onsets"] >= FEW_ONSETS else []
    return f"{found}, with {listed(costs)}" if costs else found


def higher_or_lower(difference: Difference, name: str) -> str:
    """Such as "a higher onset AP"."""
    return {-1: f"a lower {name}", 0: f"no clear difference in {name}", 1: f"a higher {name}"}[difference.direction]


def on_pauses(differences: Differences, counts: Mapping[str, Any]) -> str:
    judged = [counts[f"pauses_after_{side}"] for side in SIDES]
    if max(judged) < FEW_PAUSES:
        return f"too little data to judge who speaks next ({counted(sum(judged), 'pause')})"
    found = [
        higher_or_lower(differences[measure], f"pause AUC after {side}")
        for measure, side, count in zip(PAUSE_MEASURES, SIDES.values(), judged, strict=True)
        if count >= FEW_PAUSES and differences[measure].low is not None
    ]
    return ", and ".join(found) or "no pause AUC to compare (some scores are left out, or one side ends every pause)"


def _on_false_entries(differences: Differences, counts: Mapping[str, Any]) -> str:
    entries = differences[FALSE_ENTRIES]
    if entries.difference is None and counts["onsets"] >= FEW_ONSETS and counts["exchange_minutes"]:
        return f"no verdict on false entries (one side can't reach {DEFAULT_RECALL}% recall)"
    if counts["onsets"] < FEW_ONSETS or counts["exchange_minutes"] < FEW_MINUTES or entries.low is None:
        data = f"{counted(counts['onsets'], 'onset')}, {counts['exchange_minutes']:.1f} minutes of exchange"
        return f"too little data to judge false entries ({data})"
    words = {-1: "fewer false entries", 0: "no clear difference in false entries", 1: "more false entries"}
    return words[entries.direction]


def _costs(differences: Differences) -> list[str]:
    """Few conversations give wide intervals, which must not let a gain pass for free."""
    gains = differences[FALSE_ENTRIES].direction < 0
    costs = []
    for measure, cost in COSTS.items():
        change = differences[measure]
        if change.direction == cost.worse:
            costs.append(cost.words)
        elif gains and cost.worse * (change.difference or 0) >= cost.notable:
            costs.append(f"perhaps {cost.words}")
    return costs

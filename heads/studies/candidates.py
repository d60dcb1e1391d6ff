"""Reads an arm's `choose` table, which lists the settings to try on dev."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from egocache import EgocacheError
from heads.settings import Settings

MAX_CANDIDATES = 64
# These change only how a head is built and trained, so every candidate reads the same caches and is scored alike.
CHOOSABLE = (
    "asd_weight",
    "audio_delay",
    "batch_size",
    "epochs",
    "gated",
    "history",
    "hold",
    "layers",
    "loss",
    "lr",
    "recurrent",
    "schedule",
    "span",
)
EXAMPLE = "choose = { lr = [1e-3, 3e-3] }"


@dataclass(frozen=True)
class Candidate:
    values: Mapping[str, Any]  # one from each list of `choose`
    settings: Settings  # of the arm's run, if this candidate wins

    def __str__(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self.values.items())

    @property
    def on_dev(self) -> Settings:
        """The settings that it is tried with. They train on train, score dev, and leave test unread."""
        return replace(self.settings, eval="dev", calibrate=False)


def with_defaults(table: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """An arm's own word on a key wins over the defaults', whether it fixes that key or chooses it."""
    if "choose" in table:
        chosen = _lists(table["choose"])
        return {key: value for key, value in defaults.items() if key not in chosen} | dict(table)
    inherited = {key: values for key, values in _lists(defaults.get("choose", {})).items() if key not in table}
    return {**defaults, **table, "choose": inherited}


def combinations(keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every way of taking one value from each list of the arm's `choose`. A key that is overridden is not chosen."""
    lists = _lists(overrides.get("choose", keys.get("choose", {})))
    for key in lists:
        if key in keys:
            raise EgocacheError(f"{key} is both given and in choose; keep only one of them")
    lists = {key: values for key, values in lists.items() if key not in overrides}
    count = math.prod(map(len, lists.values()))
    if count > MAX_CANDIDATES:
        raise EgocacheError(f"choose makes {count:,} candidates, and the limit is {MAX_CANDIDATES}")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _lists(choose: object) -> dict[str, list[Any]]:
    if not isinstance(choose, Mapping):
        raise EgocacheError(f"choose = {choose!r}: give a table of lists, as in {EXAMPLE}")
    for key, values in choose.items():
        if key not in CHOOSABLE:
            raise EgocacheError(f"choose can't pick {key!r}; it can pick {', '.join(CHOOSABLE)}")
        if not isinstance(values, list) or not 1 <= len(values) <= MAX_CANDIDATES:
            raise EgocacheError(f"choose: give {key} a list of 1 to {MAX_CANDIDATES} values, as in {EXAMPLE}")
        for value in values:
            if values.count(value) > 1:
                raise EgocacheError(f"choose: {key} has {value!r} twice")
    return dict(choose)


def require_scored_on_test(settings: Settings) -> None:
    if settings.eval != "test":
        raise EgocacheError(
            "choose picks the best score on dev, so that score would flatter the winner. "
            'Leave out eval = "dev" and folds, or give the lists as keys of the arm, to see each value as an arm'
        )

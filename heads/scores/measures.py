"""The table of measures: what each is called, how far it can range, and which rows it rests on."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from egocache.constants import STEPS_PER_SECOND
from heads.labels.events import PROTOCOL
from heads.labels.pauses import PAUSE_MEASURES
from heads.labels.targets import CLASSES, HORIZONS, ROWS_PER_MINUTE
from heads.labels.truth import Truth

LEAD_SECONDS = PROTOCOL.lead / 1000


class Measure(NamedTuple):
    title: str
    rests_on: Callable[[Truth], np.ndarray]  # the rows of the events or cutoffs that it is computed from
    width: float = 100  # of its range
    rate_over: str | None = None  # for a rate, the count of minutes that it is measured over


def _cutoffs(truth: Truth) -> np.ndarray:
    return np.flatnonzero(truth.scored)


def _pauses(truth: Truth, after_wearer: bool) -> np.ndarray:
    return truth.pauses["row"][truth.pauses["after_wearer"] == after_wearer]


AT_AN_ENTRY = {
    "false_entries": Measure(
        "False entries a minute", attrgetter("exchange_rows"), ROWS_PER_MINUTE, "exchange_minutes"
    ),
    "false_entry_count": Measure("False entries", attrgetter("exchange_rows"), math.inf),
    "false_entries_in_silence": Measure(
        "Entries a minute in any silence", attrgetter("silence_rows"), ROWS_PER_MINUTE, "silence_minutes"
    ),
    "onset_recall": Measure("Onset recall", attrgetter("onsets.last")),
    "onset_latency": Measure("Onset latency (s)", attrgetter("onsets.last"), LEAD_SECONDS),
}
AT_A_THRESHOLD = {
    **{
        f"{name}_{recall}": measure._replace(title=f"{measure.title}, aiming at {recall}%")
        for recall in PROTOCOL.recalls
        for name, measure in AT_AN_ENTRY.items()
    },
    "yield_recall": Measure("Yield recall", attrgetter("yields.last")),
    "yield_latency": Measure("Yield latency (s)", attrgetter("yields.last"), LEAD_SECONDS),
    "false_yields": Measure("False yields", attrgetter("hold_rows")),
}
AT_A_BOUNDARY = {
    "onset_ap": Measure("Onset AP", lambda truth: np.flatnonzero(truth.starts_next)),
    "offset_ap": Measure("Offset AP", lambda truth: np.flatnonzero(truth.stops_next)),
}
MEASURES = {
    "mean_map": Measure("Mean mAP", _cutoffs),
    **{
        f"map_{step / STEPS_PER_SECOND}": Measure(f"mAP, {step / STEPS_PER_SECOND:g} s", _cutoffs)
        for step in range(1, HORIZONS + 1)
    },
    "wearer_ap_0.2": Measure("Wearer AP, 0.2 s", _cutoffs),
    **{f"mean_{name}_ap": Measure(f"Mean {name} AP", _cutoffs) for name in CLASSES},
    **AT_A_BOUNDARY,
    **AT_A_THRESHOLD,
    "pause_auc_after_others": Measure(PAUSE_MEASURES["pause_auc_after_others"], lambda truth: _pauses(truth, False)),
    "pause_auc_after_wearer": Measure(PAUSE_MEASURES["pause_auc_after_wearer"], lambda truth: _pauses(truth, True)),
}

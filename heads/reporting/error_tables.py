"""False entries and missed onsets, broken down by what was going on. No head reads the labels used for this."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from egocache import Speech
from egocache.constants import MICROSECONDS, SLOTS_PER_SECOND
from heads.labels.events import STEP_MS, Events
from heads.labels.targets import ROWS_PER_MINUTE
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.reporting.table import Cell, Number, Table, number
from heads.reporting.thresholded import ThresholdedScores
from heads.scores.entries import entries

SPEAKER_MEMORY_US = 2 * MICROSECONDS  # how long another person stays "the speaker" after they stop
BACKCHANNEL_MS = 1000
NO_BOXES = "no boxes"
NOBODY = "no speaker"
UNTIED = "unknown (detected tracks)"
LEVELS = {
    "Visible people": ("0", "1", "2", "3 or more", NO_BOXES),
    "Speaker": ("in view", "out of view", NOBODY, UNTIED, NO_BOXES),
    "Speaker's track age": ("under 1 s", "1 to 5 s", "5 s or more", "no track", UNTIED, NO_BOXES),
    "Others speaking": ("none", "one", "two or more (overlap)"),
    "Addressee": ("the wearer", "the group", "another person", "not labelled", NOBODY),
}
NOTE = (
    "The speaker is the other person who spoke most recently, within 2 s. If several are speaking, it is the one who "
    "began last. An onset takes the case of the last cutoff at or before it. A dash means too little to measure."
)
UNTIED_NOTE = " Detected tracks are not tied to speakers, so the speaker's place in view and track age are left out."


class Case(NamedTuple):
    """One row of the tables."""

    factor: str
    level: str


def describe_cutoffs(timeline: Timeline, events: Events) -> dict[str, np.ndarray]:
    """For each factor in LEVELS, the index of the level that holds at every cutoff."""
    others = [said for said in timeline.speech if said.person != timeline.wearer]
    others.sort(key=lambda said: said.start_us)
    latest = _latest_utterance(others, timeline.cutoffs)
    talking = np.zeros(timeline.cutoffs, int)
    for person in events.segments.keys() - {timeline.wearer}:
        talking += is_speaking(timeline, events, person)
    addressees = [*(_addressee(said, timeline.wearer) for said in others), NOBODY]
    addressee_levels = np.array([LEVELS["Addressee"].index(addressee) for addressee in addressees])
    heard = {"Others speaking": talking.clip(max=2), "Addressee": addressee_levels[latest]}
    if timeline.sightings is None:
        return heard | _throughout(NO_BOXES, timeline.cutoffs)

    ages = track_ages(timeline)
    known = heard | {"Visible people": (ages >= 0).sum(1).clip(max=3)}
    if timeline.untied:
        return known | _throughout(UNTIED, timeline.cutoffs)

    speaker = np.array([*(said.person for said in others), -1])[latest]
    has_a_track = np.flatnonzero((speaker >= 0) & (speaker < ages.shape[1]))
    age = np.full(timeline.cutoffs, -1.0)
    age[has_a_track] = ages[has_a_track, speaker[has_a_track]]
    out_of_view = age < 0
    no_speaker = LEVELS["Speaker"].index(NOBODY)
    no_track = LEVELS["Speaker's track age"].index("no track")
    return known | {
        "Speaker": np.where(latest == len(others), no_speaker, out_of_view),
        "Speaker's track age": np.where(out_of_view, no_track, np.digitize(age, [1, 5])),
    }


def _latest_utterance(others: Sequence[Speech], cutoffs: int) -> np.ndarray:
    """The index of the speaker's utterance at each cutoff. One past the last stands for nobody."""
    now = STEP_MS * 1000 * np.arange(1, cutoffs + 1)

    def between(start_us: int, end_us: int) -> slice:
        return slice(*now.searchsorted([start_us, end_us], "right"))

    latest = np.full(cutoffs, len(others))
    for index, said in sorted(enumerate(others), key=lambda pair: pair[1].end_us):
        latest[between(said.end_us, said.end_us + SPEAKER_MEMORY_US)] = index
    for index, said in enumerate(others):
        latest[between(said.start_us, said.end_us)] = index
    return latest


def _throughout(level: str, cutoffs: int) -> dict[str, np.ndarray]:
    """This level at every cutoff, for each factor that has it."""
    return {factor: np.full(cutoffs, levels.index(level)) for factor, levels in LEVELS.items() if level in levels}


def is_speaking(timeline: Timeline, events: Events, person: int) -> np.ndarray:
    """Whether the person is speaking just before each cutoff."""
    speaking = np.zeros(timeline.cutoffs, bool)
    for span in events.segments.get(person, ()):
        speaking[span.start // STEP_MS : span.stop // STEP_MS] = True
    return speaking


def track_ages(timeline: Timeline) -> np.ndarray:
    """The seconds that each person has been in view without a break, or -1 if out of view: [cutoffs, people]."""
    assert timeline.sightings is not None and timeline.latest_slot is not None
    seen = np.zeros((timeline.latest_slot[-1] + 1, timeline.sightings["person"].max(initial=0) + 1), bool)
    seen[timeline.sightings["slot"], timeline.sightings["person"]] = True
    slots = np.arange(len(seen))[:, None]
    last_absent = np.maximum.accumulate(np.where(seen, -1, slots))
    return np.where(seen, (slots - last_absent - 1) / SLOTS_PER_SECOND, -1)[timeline.latest_slot]


def _addressee(said: Speech, wearer: int) -> str:
    if wearer in (said.addressees or ()):
        return "the wearer"
    if said.to_group:
        return "the group"
    return "another person" if said.addressees else "not labelled"


def error_tables(
    truth: Truth, runs: Mapping[str, ThresholdedScores], groups: Sequence[Sequence[str]], about: str
) -> list[Table]:
    cases = _cases(truth)
    note = f"{about} {NOTE}"
    if any(timeline.untied for timeline in truth.timelines):
        note += UNTIED_NOTE
    column_of = {name: column for column, name in enumerate(runs, 3)}
    panels = [[0, 1, 2, *(column_of[name] for name in group)] for group in groups]
    entry_header = ["Split", "Case", "Exchange min", *runs]
    onset_header = ["Split", "Case", "Onsets", *runs]
    entry_rows = _entry_rows(truth, runs, cases)
    onset_rows = _onset_rows(truth, runs, cases)
    folded = True if len(panels) > 1 else None
    table = partial(Table, note=note, panels=panels, keys=3, folded=folded)
    return [
        table("errors-entries", "False entries a minute", entry_header, entry_rows),
        table("errors-onsets", "Missed onsets, in percent", onset_header, onset_rows),
    ]


def _cases(truth: Truth) -> dict[Case, np.ndarray]:
    """For each case, whether it holds at each row."""
    described = list(map(describe_cutoffs, truth.timelines, truth.events))
    cases = {}
    for factor, levels in LEVELS.items():
        by_row = np.concatenate([recording[factor] for recording in described])
        for index, level in enumerate(levels):
            cases[Case(factor, level)] = by_row == index
    return cases


def _entry_rows(
    truth: Truth, runs: Mapping[str, ThresholdedScores], cases: Mapping[Case, np.ndarray]
) -> list[list[Cell]]:
    entered = [[entries(truth.exchange_rows, margins, 0) for margins in run.margins] for run in runs.values()]
    rows: list[list[Cell]] = []
    for case, holds in cases.items():
        minutes = holds[truth.exchange_rows].sum() / ROWS_PER_MINUTE
        if not minutes:
            continue
        row: list[Cell] = [*case, Number(minutes, 2)]
        for by_seed in entered:
            rates = [holds[entry_rows].sum() / minutes for entry_rows in by_seed]
            row.append(_over_seeds(rates, minutes))
        rows.append(row)
    return rows


def _onset_rows(
    truth: Truth, runs: Mapping[str, ThresholdedScores], cases: Mapping[Case, np.ndarray]
) -> list[list[Cell]]:
    lengths = np.array([onset.segment.length for events in truth.events for onset in events.onsets])
    at_onsets = {case: holds[truth.onsets.last] for case, holds in cases.items()}
    at_onsets[Case("Onset length", "under 1 s (as a backchannel)")] = lengths < BACKCHANNEL_MS
    at_onsets[Case("Onset length", "1 s or more")] = lengths >= BACKCHANNEL_MS
    missed = [[margins[truth.onsets.rows].max(1) < 0 for margins in run.margins] for run in runs.values()]
    rows: list[list[Cell]] = []
    for case, holds in at_onsets.items():
        if not holds.any():
            continue
        row: list[Cell] = [*case, Number(int(holds.sum()), 0)]
        for by_seed in missed:
            row.append(_over_seeds([100 * is_missed[holds].mean() for is_missed in by_seed]))
        rows.append(row)
    return rows


def _over_seeds(values: list[float], minutes: float | None = None) -> Cell:
    if not values:
        return None
    sd = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return number(float(np.mean(values)), 1, sd, minutes)

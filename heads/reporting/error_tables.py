"""False entries and missed onsets, broken down by what was going on. No head reads the labels used for this."""

from collections.abc import Mapping, Sequence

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
NO_BOXES, NOBODY, UNTIED = "no boxes", "no speaker", "unknown (detected tracks)"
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


def describe_cutoffs(timeline: Timeline, events: Events) -> dict[str, np.ndarray]:
    """For each factor in LEVELS, the index of the level that holds at every cutoff."""
    now = STEP_MS * 1000 * np.arange(1, timeline.cutoffs + 1)
    others = sorted((said for said in timeline.speech if said.person != timeline.wearer), key=lambda s: s.start_us)
    latest = np.full(timeline.cutoffs, len(others))  # one past the last stands for nobody
    for index, said in sorted(enumerate(others), key=lambda pair: pair[1].end_us):
        latest[slice(*now.searchsorted([said.end_us, said.end_us + SPEAKER_MEMORY_US], "right"))] = index
    for index, said in enumerate(others):
        latest[slice(*now.searchsorted([said.start_us, said.end_us], "right"))] = index
    talking = np.zeros(timeline.cutoffs, int)
    for person in events.segments.keys() - {timeline.wearer}:
        talking += is_speaking(timeline, events, person)
    addressee = np.array([*(_addressee(said, timeline.wearer) for said in others), 4])[latest]
    heard = {"Others speaking": talking.clip(max=2), "Addressee": addressee}
    if timeline.sightings is None:
        return {factor: np.full(timeline.cutoffs, len(levels) - 1) for factor, levels in LEVELS.items()} | heard
    ages = track_ages(timeline)
    known = heard | {"Visible people": (ages >= 0).sum(1).clip(max=3)}
    if timeline.untied:
        return known | {name: np.full(len(now), own.index(UNTIED)) for name, own in LEVELS.items() if UNTIED in own}
    speaker = np.array([*(said.person for said in others), -1])[latest]
    age = np.where((speaker >= 0) & (speaker < ages.shape[1]), ages[np.arange(len(ages)), speaker % ages.shape[1]], -1)
    return known | {
        "Speaker": np.where(latest == len(others), 2, age < 0),
        "Speaker's track age": np.where(age < 0, 3, np.digitize(age, [1, 5])),
    }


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


def _addressee(said: Speech, wearer: int) -> int:
    return 0 if wearer in (said.addressees or ()) else 1 if said.to_group else 2 if said.addressees else 3


def error_tables(
    truth: Truth, runs: Mapping[str, ThresholdedScores], groups: Sequence[Sequence[str]], about: str
) -> list[Table]:
    described = [describe_cutoffs(*pair) for pair in zip(truth.timelines, truth.events, strict=True)]
    places = {factor: np.concatenate([each[factor] for each in described]) for factor in LEVELS}
    masks = {(factor, name): places[factor] == level for factor in LEVELS for level, name in enumerate(LEVELS[factor])}
    false = [[entries(truth.exchange_rows, margins, 0) for margins in run.margins] for run in runs.values()]
    missed = [[margins[truth.onsets.rows].max(1) < 0 for margins in run.margins] for run in runs.values()]

    entry_rows: list[list[Cell]] = []
    for stratum, mask in masks.items():
        if minutes := mask[truth.exchange_rows].sum() / ROWS_PER_MINUTE:
            rates = (_over_seeds([mask[rows].sum() / minutes for rows in seeds], minutes) for seeds in false)
            entry_rows.append([*stratum, Number(minutes, 2), *rates])
    short = np.array([each.segment.length < BACKCHANNEL_MS for events in truth.events for each in events.onsets], bool)
    onsets = {stratum: mask[truth.onsets.last] for stratum, mask in masks.items()}
    onsets |= {("Onset length", "under 1 s (as a backchannel)"): short, ("Onset length", "1 s or more"): ~short}
    onset_rows: list[list[Cell]] = [
        [*stratum, Number(int(own.sum()), 0), *(_over_seeds([100 * m[own].mean() for m in seeds]) for seeds in missed)]
        for stratum, own in onsets.items()
        if own.any()
    ]
    note = f"{about} {NOTE}" + UNTIED_NOTE * any(each.untied for each in truth.timelines)
    panels = [[0, 1, 2, *(3 + list(runs).index(name) for name in group)] for group in groups]
    by_minute, by_onset = (["Split", "Case", size, *runs] for size in ("Exchange min", "Onsets"))
    return [
        Table("errors-entries", "False entries a minute", by_minute, entry_rows, note, panels),
        Table("errors-onsets", "Missed onsets, in percent", by_onset, onset_rows, note, panels),
    ]


def _over_seeds(values: list[float], minutes: float | None = None) -> Cell:
    sd = float(np.std(values, ddof=1)) if values[1:] else None
    return number(float(np.mean(values)), 1, sd, minutes) if values else None

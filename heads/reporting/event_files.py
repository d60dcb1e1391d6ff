"""The events as files for Praat and ELAN, so that a person can check them by ear."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from praatio import textgrid
from pympi import Eaf

from heads.labels.events import STEP_MS, Span
from heads.labels.truth import Truth
from heads.reporting.table import Cell, Number, Table, as_csv

SAMPLE = 100
KINDS = ("onset", "yield", "exchange")

Tiers = dict[str, list[tuple[Span, str]]]


class ListedEvent(NamedTuple):
    recording: int
    span: Span  # an exchange, or the wearer's segment that the onset starts or the yield ends
    kind: str


def write_events(folder: Path, truth: Truth, seed: int, caveat: str = "") -> None:
    """Write one folder with every event, and one with a random sample. An event has the same number in both."""
    found = []
    for number, events in enumerate(truth.events):
        found += [ListedEvent(number, onset.segment, "onset") for onset in events.onsets]
        found += [ListedEvent(number, handover.segment, "yield") for handover in events.yields]
        found += [ListedEvent(number, exchange, "exchange") for exchange in events.exchanges]
    numbered = dict(enumerate(sorted(found), 1))
    drawn = np.sort(np.random.default_rng(seed).permutation(len(numbered))[:SAMPLE]) + 1
    _write_list(folder / "events", truth, numbered, caveat)
    _write_list(folder / "events-sample", truth, {number: numbered[number] for number in drawn.tolist()}, caveat)


def _write_list(folder: Path, truth: Truth, events: dict[int, ListedEvent], caveat: str) -> None:
    folder.mkdir()
    tiers: dict[int, Tiers] = defaultdict(lambda: {kind: [] for kind in KINDS})
    rows: list[list[Cell]] = []
    for number, (recording, span, kind) in events.items():
        tiers[recording][kind].append((span, f"{kind} {number}"))
        times = (Number(time / 1000) for time in span)
        rows.append([Number(number), kind, truth.timelines[recording].id, *times, _stem(truth, recording)])
    table = Table("events", "", ["number", "kind", "recording", "start", "end", "file"], rows)
    (folder / "events.csv").write_text(as_csv(table, caveat), "utf-8-sig", newline="")
    for recording, event_tiers in tiers.items():
        end = truth.timelines[recording].cutoffs * STEP_MS
        all_tiers = event_tiers | _speech_tiers(truth, recording)
        if caveat:
            all_tiers["comments"] = [(Span(0, end), caveat)]
        stem = _stem(truth, recording)
        _write_textgrid(folder / f"{stem}.TextGrid", all_tiers, end)
        _write_eaf(folder / f"{stem}.eaf", all_tiers)


def _speech_tiers(truth: Truth, recording: int) -> Tiers:
    tiers = {}
    for person, spans in sorted(truth.events[recording].segments.items()):
        if person == truth.timelines[recording].wearer:
            name = "wearer"
        elif person < 0:
            name = "unknown"
        else:
            name = f"person {person}"
        tiers[name] = [(span, name) for span in spans]
    return tiers


def _stem(truth: Truth, recording: int) -> str:
    words = re.findall(r"\w+", truth.timelines[recording].id[:80], re.ASCII)
    return "-".join([f"{recording + 1:03}", *words])


def _write_textgrid(path: Path, tiers: Tiers, end: int) -> None:
    grid = textgrid.Textgrid(0, end / 1000)
    for name, marks in tiers.items():
        intervals = [(span.start / 1000, span.stop / 1000, text) for span, text in marks]
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, end / 1000))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)


def _write_eaf(path: Path, tiers: Tiers) -> None:
    document = Eaf(author="")
    document.remove_tier("default")
    for name, marks in tiers.items():
        document.add_tier(name)
        for span, text in marks:
            document.add_annotation(name, *span, text)
    document.to_file(str(path))

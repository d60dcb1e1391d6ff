"""What was read of each recording, for a person to check before anything is extracted."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from egocache import plan
from egocache.datasets.text import as_printable
from egocache.recordings import UNKNOWN_PERSON, Recording, covered
from egocache.store.pooling import sightings
from egocache.terminal.wording import counted, some_of

MAX_ROWS = 500
MACHINE_MADE = {
    "labels_by": "The labels of {} are machine-made, by {}.",
    "boxes_by": "The boxes of {} are tracks that are not tied to speakers, by {}.",
}


def overview(recordings: Sequence[Recording]) -> str:
    rows = [("recording", "split", "minutes", "with boxes", "minutes of speech")]
    rows += [(r.id, r.split, f"{float(r.duration) / 60:.2f}", _coverage(r), _speech(r)) for r in recordings[:MAX_ROWS]]
    width = max(len(row[0]) for row in rows)
    lines = [
        f"{name:{width}}  {split:5}  {minutes:>7}  {boxes:>10}  {speech}"
        for name, split, minutes, boxes, speech in rows
    ]
    lines += [f"and {len(recordings) - MAX_ROWS:,} more"] * (len(recordings) > MAX_ROWS)
    for name, sentence in MACHINE_MADE.items():
        if makers := Counter(filter(None, (getattr(each.annotations, name) for each in recordings))):
            lines.append(sentence.format(counted(makers.total(), "recording"), some_of(makers, 3)))
    return "\n".join(lines)


def _coverage(recording: Recording) -> str:
    """The share of frame slots in which somebody is visible."""
    if recording.annotations.awaits_tracks:
        return "to detect"
    if recording.annotations.boxes is None or recording.picture is None:
        return "-"
    slots = sightings(recording.annotations.boxes, recording.picture, recording.cutoffs)["slot"]
    return f"{len(np.unique(slots)) / plan.count_slots(recording.cutoffs):.0%}"


def _speech(recording: Recording) -> str:
    labels, length = recording.annotations, int(recording.duration * plan.MICROSECONDS)
    if labels.speech is None:
        return "unlabelled"
    spans: dict[int, list[tuple[int, int]]] = {} if labels.wearer is None else {labels.wearer: []}
    for said in labels.speech:
        spans.setdefault(said.person, []).append((said.start_us, min(said.end_us, length)))
    minutes = {person: covered(own) / plan.MICROSECONDS / 60 for person, own in spans.items()}
    names = {**dict(enumerate(labels.names)), UNKNOWN_PERSON: "unknown people"}
    if labels.wearer is not None:
        names[labels.wearer] += " (wearer)"
    people = sorted(minutes, key=lambda person: (person != labels.wearer, -minutes[person]))
    return some_of(f"{as_printable(names[person])} {minutes[person]:.2f}" for person in people)

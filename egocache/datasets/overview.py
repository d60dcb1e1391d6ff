"""What was read of each recording, for a person to check before anything is extracted."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from egocache import plan
from egocache.channels import name_channel
from egocache.datasets.text import as_printable
from egocache.recordings import UNKNOWN_PERSON, Recording, covered
from egocache.store.pooling import sightings
from egocache.terminal.tables import padded
from egocache.terminal.wording import counted, some_of

MAX_ROWS = 500
MACHINE_MADE = {
    "labels_by": "The labels of {} are machine-made, by {}.",
    "boxes_by": "The boxes of {} are tracks that are not tied to speakers, by {}.",
}


def overview(recordings: Sequence[Recording]) -> str:
    rows = [("recording", "split", "minutes", "with boxes", "minutes of speech")]
    rows += map(_row, recordings[:MAX_ROWS])
    lines = padded(rows, left=(0, 1, 4))
    if len(recordings) > MAX_ROWS:
        lines.append(f"and {len(recordings) - MAX_ROWS:,} more")
    orders = Counter(recording.channel for recording in recordings if recording.audio and recording.channel_count > 1)
    if orders:
        uses = (f"{name_channel(order)} in {counted(count, 'recording')}" for order, count in orders.items())
        lines.append(f"The sound is {some_of(uses)}.")
    for name, sentence in MACHINE_MADE.items():
        named = (getattr(recording.annotations, name) for recording in recordings)
        makers = Counter(filter(None, named))
        if makers:
            lines.append(sentence.format(counted(makers.total(), "recording"), some_of(makers, 3)))
    return "\n".join(lines)


def _row(recording: Recording) -> tuple[str, str, str, str, str]:
    minutes = float(recording.duration) / 60
    return recording.id, recording.split, f"{minutes:.2f}", _coverage(recording), _speech(recording)


def _coverage(recording: Recording) -> str:
    """The share of frame slots in which somebody is visible."""
    if recording.annotations.awaits_tracks:
        return "to detect"
    if recording.annotations.boxes is None or recording.picture is None:
        return "-"
    slots = sightings(recording.annotations.boxes, recording.picture, recording.cutoffs)["slot"]
    return f"{len(np.unique(slots)) / plan.count_slots(recording.cutoffs):.0%}"


def _speech(recording: Recording) -> str:
    labels = recording.annotations
    length = int(recording.duration * plan.MICROSECONDS)
    if labels.speech is None:
        return "unlabelled"
    spans: dict[int, list[tuple[int, int]]] = {} if labels.wearer is None else {labels.wearer: []}
    for said in labels.speech:
        spans.setdefault(said.person, []).append((said.start_us, min(said.end_us, length)))
    minutes = {person: covered(spoken) / plan.MICROSECONDS / 60 for person, spoken in spans.items()}
    names = {**dict(enumerate(labels.names)), UNKNOWN_PERSON: "unknown people"}
    if labels.wearer is not None:
        names[labels.wearer] += " (wearer)"
    people = sorted(minutes, key=lambda person: (person != labels.wearer, -minutes[person]))
    return some_of(f"{as_printable(names[person])} {minutes[person]:.2f}" for person in people)

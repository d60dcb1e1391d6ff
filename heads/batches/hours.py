"""Draws the part of the training recordings that `--hours` keeps."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from egocache.constants import STEPS_PER_SECOND
from egocache.files.hashes import hash_bytes
from heads.batches.joining import JoinedRecording

CUTOFFS_PER_HOUR = 3600 * STEPS_PER_SECOND
DRAW_SEED = 0  # and not a head's seed, so that all seeds and fusions learn from the same hours


def first_hours(recordings: Sequence[JoinedRecording], hours: float | None) -> list[JoinedRecording]:
    """Whole recordings in a fixed random order, and the start of one more. Fewer hours are always part of more."""
    if hours is None:
        return list(recordings)
    lengths = _lengths(recordings)
    left = round(hours * CUTOFFS_PER_HOUR)
    kept = {}
    for name in sorted(lengths, key=_place_in_draw):
        kept[name] = min(left, lengths[name])
        left -= kept[name]
    return [_start_of(recording, kept[recording.main.id]) for recording in recordings if kept[recording.main.id]]


def hours_in(recordings: Iterable[JoinedRecording]) -> float:
    return sum(_lengths(recordings).values()) / CUTOFFS_PER_HOUR


def _lengths(recordings: Iterable[JoinedRecording]) -> dict[str, int]:
    """The cutoffs of each recording. It counts once, however many of its speakers are cast as the wearer."""
    return {recording.main.id: recording.cutoffs for recording in recordings}


def _place_in_draw(name: str) -> str:
    """It depends on the id alone, so the order is the same in every cache of these recordings."""
    return hash_bytes(f"{DRAW_SEED} {name}".encode())


def _start_of(recording: JoinedRecording, cutoffs: int) -> JoinedRecording:
    if cutoffs == recording.cutoffs:
        return recording
    return replace(recording, targets=recording.targets[:cutoffs], cut_from=recording)

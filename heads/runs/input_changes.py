"""Says where recordings differ from those of a run in what its head hears and sees."""

from collections.abc import Iterator, Sequence
from typing import Any

from egocache import EgocacheError
from egocache.channels import name_channel
from egocache.terminal.wording import listed
from heads.batches.inputs import UNKNOWN, RunInputs
from heads.runs.run import Run

BOXES = {"none": "no boxes", "given": "given boxes", "detected": "detected tracks"}


def name_channels(channels: Sequence[Any]) -> str:
    return listed([f"channel {UNKNOWN}" if channel == UNKNOWN else name_channel(channel) for channel in channels])


def name_tracks(tracks: Sequence[object]) -> str:
    return listed([f"audio track {track}" for track in tracks])


def name_boxes(kinds: Sequence[str]) -> str:
    return listed([BOXES[kind] for kind in kinds])


def heard_apart(inputs: RunInputs) -> bool:
    """Whether the head's streams heard different channels of one recording."""
    known = {tuple(channels) for channels in inputs["heard"].values() if UNKNOWN not in channels}
    return len(known) > 1


def other_inputs(then: RunInputs, now: RunInputs) -> Iterator[str]:
    """A phrase for each thing that a head gets now and never got in its run."""
    for stream in sorted(then["heard"].keys() & now["heard"].keys()):
        old_channels = then["heard"][stream]
        channels = now["heard"][stream]
        if _is_new(old_channels, channels):
            yield f"{stream} hears {name_channels(channels)}, where the run heard {name_channels(old_channels)}"
    if then["heard"] and _is_new(then["tracks"], now["tracks"]):
        yield f"the sound is {name_tracks(now['tracks'])}, where the run heard {name_tracks(then['tracks'])}"
    for stream in sorted(then["boxes"].keys() & now["boxes"].keys()):
        old_boxes = then["boxes"][stream]
        boxes = now["boxes"][stream]
        if _is_new(old_boxes, boxes):
            yield f"{stream} has {name_boxes(boxes)}, where the run had {name_boxes(old_boxes)}"


def _is_new(then: Sequence[object], now: Sequence[object]) -> bool:
    if not then or UNKNOWN in then or UNKNOWN in now:
        return False
    return not set(now) <= set(then)


def use_of_other_media(a: Run, b: Run) -> str | None:
    """What run B did with recordings that have other media in run A, if there are any."""
    in_a = a.record.recordings
    other = {
        name
        for name, identity in b.record.recordings.items()
        if name in in_a and identity["labels"] == in_a[name]["labels"] and identity["media"] != in_a[name]["media"]
    }
    uses = []
    if other.intersection([*b.record.trained_on, *b.record.calibrated_on]):
        uses.append("fitted")
    if other.intersection(b.record.scored_on):
        uses.append("scored")
    return f"{' and '.join(uses)} on" if uses else None


def require_channels_in_place(run: Run, now: RunInputs, cache: object) -> None:
    """Refuse caches that lose or swap a run's channels, as a forgotten --audio-from does."""
    then = run.record.inputs
    if not heard_apart(then) or not any(now["heard"].values()):
        return
    for stream, channels in then["heard"].items():
        found = now["heard"].get(stream, channels)
        is_swapped = found in then["heard"].values()
        if found != channels and (is_swapped or not heard_apart(now)):
            raise EgocacheError(
                f"{cache}: the streams of {run.path} heard different channels, and its {stream} "
                f"stream would now hear {name_channels(found)} in place of {name_channels(channels)}. "
                "Give a cache of each channel with --audio-from or --with, in the run's order"
            )

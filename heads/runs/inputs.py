"""Reads from a run's record what its head heard and saw, and says where other recordings differ in that."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from egocache import EgocacheError
from egocache.terminal.wording import listed
from heads.batches.corpus import media_digest
from heads.batches.inputs import UNKNOWN, RunInputs, hears, reads_boxes
from heads.batches.leaks import is_published
from heads.runs.folder import record_of
from heads.runs.run import Run

CHANNELS_TRIED = (None, *range(1, 65))
BOXES = {"none": "no boxes", "given": "given boxes", "detected": "detected tracks"}


def inputs_of(run: Run) -> RunInputs:
    """For a run of an earlier release, this is as much as the rest of its record shows."""
    record = record_of(run)
    if "inputs" in record:
        return record["inputs"]
    streams = {name: record.get("stream_settings", {}).get(name, {}) for name in run.streams}
    published = is_published(record["dataset"]) and all(streams.values())
    proven = [] if published else _channel_in_digest(run)
    channels = {}
    for name in filter(hears, streams):
        chosen = streams[name].get("channel")  # for the whole dataset. A manifest's rows may have chosen their own.
        is_known = (chosen is None and published) or (type(chosen) is int and chosen >= 1)
        channels[name] = proven or [chosen if is_known else UNKNOWN]
    return {
        "heard": channels,
        "tracks": [1 if published else UNKNOWN],
        "cropped": [record["dataset"] == "easycom" if published else UNKNOWN],
        "boxes": {name: [_boxes_in(record, has_none=bool(proven))] for name in filter(reads_boxes, streams)},
    }


def _channel_in_digest(run: Run) -> list[Any]:
    """The channel that gives the run's `media_digest`, if all its recordings had that channel and no boxes."""
    record = record_of(run)
    if "recordings" not in record:
        return []
    names = dict.fromkeys([*record["trained_on"], *record.get("calibrated_on", ()), *record["scored_on"]])
    for channel in CHANNELS_TRIED:
        for arrays in range(1, len(run.settings.arrays) + 1):  # a recording without video has fewer
            read = {name: [(record["recordings"][name]["media"], channel, None)] * arrays for name in names}
            if media_digest(read, ()) == record.get("media_digest"):
                return [channel]
    return []


def _boxes_in(record: Mapping[str, Any], has_none: bool) -> Any:
    if record.get("boxes_by"):
        return "detected"
    if has_none:
        return "none"
    return "given" if is_published(record["dataset"]) or "person" in record["shapes"] else UNKNOWN


def name_channels(channels: Sequence[object]) -> str:
    return listed(["the mean of the channels" if channel is None else f"channel {channel}" for channel in channels])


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
        if _is_new(then["heard"][stream], now["heard"][stream]):
            old, new = (name_channels(inputs["heard"][stream]) for inputs in (then, now))
            yield f"{stream} hears {new}, where the run heard {old}"
    if then["heard"] and _is_new(then["tracks"], now["tracks"]):
        yield f"the sound is {name_tracks(now['tracks'])}, where the run heard {name_tracks(then['tracks'])}"
    for stream in sorted(then["boxes"].keys() & now["boxes"].keys()):
        if _is_new(then["boxes"][stream], now["boxes"][stream]):
            old, new = (name_boxes(inputs["boxes"][stream]) for inputs in (then, now))
            yield f"{stream} has {new}, where the run had {old}"


def _is_new(then: Sequence[object], now: Sequence[object]) -> bool:
    return bool(then) and UNKNOWN not in (*then, *now) and not set(now) <= set(then)


def require_channels_in_place(run: Run, now: RunInputs, cache: object) -> None:
    """Refuse caches that lose or swap the channels that a run kept apart, as a forgotten --audio-from does."""
    then = inputs_of(run)
    if not heard_apart(then) or not any(now["heard"].values()):
        return
    was_heard = list(then["heard"].values())
    for stream, channels in then["heard"].items():
        found = now["heard"].get(stream, channels)
        if found != channels and (found in was_heard or not heard_apart(now)):
            raise EgocacheError(
                f"{cache}: the streams of {run.path} heard different channels, and its {stream} stream would now "
                f"hear {name_channels(found)} in place of {name_channels(channels)}. Give a cache of each channel "
                "with --audio-from or --with, in the run's order"
            )

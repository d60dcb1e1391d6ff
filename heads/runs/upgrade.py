"""Turns a run.json of any format into today's `Record`. No other file knows how the formats differ.

Format 1 has no timelines, and knows its recordings and streams only by their ids.
Format 2 has no checksum, and hashes only its heads.
Formats 2 and 3 store event scores that follow other rules.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from egocache import EgocacheError, ami_series
from egocache.files.hashes import digest
from egocache.files.validation import Malformed, typed
from heads.batches.identities import media_digest
from heads.batches.inputs import UNKNOWN, RunInputs, hears, reads_boxes
from heads.batches.leaks import is_published
from heads.runs.consistency import check_inputs, check_record, checking, require_keys, settings_in
from heads.runs.record import FORMAT_VERSION, FolderHolds, InnerPath, Record, as_json
from heads.settings import Settings

CHANNELS_TRIED = (None, *range(1, 65))
STREAM_ID_DIGITS = 32


def checksum_of(content: Mapping[str, Any]) -> str:
    return digest({key: value for key, value in content.items() if key != "checksum"})


def parse_record(path: Path, content: dict[str, Any]) -> tuple[Record, Settings]:
    """Check the content of the run.json at `path`, and fill in what its format left out."""
    version = content.get("format_version", 0)
    if version not in range(1, FORMAT_VERSION + 1):
        raise EgocacheError(
            f"{path.parent}: is in format {version!r}, and this egocache reads up to {FORMAT_VERSION}; upgrade it"
        )
    has_checksum = version >= 3 or "checksum" in content
    if has_checksum and content.get("checksum") != checksum_of(content):
        raise EgocacheError(f"{path}: doesn't match its checksum, so it was changed or damaged")

    with checking(path):
        record = _typed_record(content, version)
        settings = settings_in(record)
        check_record(record, settings)
        if version >= 3:
            require_keys("files", record.files, ["metrics.json"])
        if version == 2:
            _check_stream_ids(record)
        if "files" not in content:
            record = structs.replace(record, files=_hashes_of_heads(content, settings))
        if "inputs" not in content:
            record = structs.replace(record, inputs=_inputs_shown_by(record, settings))
        check_inputs(record)

    if record.dataset == "ami":  # its runs may name each meeting as a group
        for identity in record.recordings.values():
            identity["group"] = ami_series(identity["group"])
    if "shared_groups" not in content:
        record = structs.replace(record, shared_groups=_shared_groups(record))
    record = structs.replace(
        record,
        deployable=not settings.row.reads_labels,
        causality_checked=_is_causality_checked(record),
    )
    return record, settings


def _typed_record(content: dict[str, Any], version: int) -> Record:
    defaults: dict[str, Any] = {"inputs": RunInputs(heard={}, tracks=[], cropped=[], boxes={})}
    if version == 1:
        defaults |= {"recordings": {}, "calibrated_on": []}
    files = content.get("files")
    is_slim = isinstance(files, dict) and not any(name.endswith(".parquet") for name in files)  # as we ship a run
    holds = FolderHolds(
        timelines=version >= 2 and not is_slim,
        every_hash="files" in content,
        event_scores=version >= 4,
    )
    record: Record = typed(defaults | content | {"holds": as_json(holds)}, Record)
    if "adapter" in record.settings:
        settings = dict(record.settings)
        settings["gated"] = settings.pop("adapter")
        record = structs.replace(record, settings=settings)
    return record


def _check_stream_ids(record: Record) -> None:
    """In format 2, a stream's id is the hash of its settings, so it can stand in for a checksum."""
    for name, settings in record.stream_settings.items():
        if record.streams.get(name) != digest({"stream": name, **settings})[:STREAM_ID_DIGITS]:
            raise Malformed(f"the settings of its {name} stream don't match the stream's id")


def _hashes_of_heads(content: dict[str, Any], settings: Settings) -> dict[str, str]:
    by_seed = typed(content.get("heads", {}), dict[InnerPath, str])
    if by_seed and not settings.folds:
        require_keys("heads", by_seed, settings.seeds)
    return {f"seed-{seed}/head.safetensors": sha256 for seed, sha256 in by_seed.items()}


def _shared_groups(record: Record) -> list[str]:
    excused = filter(record.excuses, record.overlaps())
    return sorted({overlap.group for overlap in excused if overlap.group})


def _is_causality_checked(record: Record) -> bool:
    """False for another program's predictions, and for a function that was never tried for state."""
    if record.predictions or not record.causality_checked:
        return False
    streams = map(record.stream, record.streams)
    return all(stream.causality_checked for stream in streams if stream)


def _inputs_shown_by(record: Record, settings: Settings) -> RunInputs:
    """As much about how the recordings were read as the rest of the record shows."""
    streams = {name: record.stream_settings.get(name, {}) for name in record.streams}
    published = is_published(record.dataset) and all(streams.values())
    proven = [] if published else _channel_in_digest(record, settings)
    heard = {}
    for name in filter(hears, streams):
        # This was chosen for the whole dataset. A manifest's rows may have chosen their own.
        chosen = streams[name].get("channel")
        is_known = (chosen is None and published) or (type(chosen) is int and chosen >= 1)
        heard[name] = proven or [chosen if is_known else UNKNOWN]
    boxes = _boxes_shown_by(record, has_none=bool(proven))
    return {
        "heard": heard,
        "tracks": [1 if published else UNKNOWN],
        "cropped": [record.dataset == "easycom" if published else UNKNOWN],
        "boxes": {name: [boxes] for name in filter(reads_boxes, streams)},
    }


def _channel_in_digest(record: Record, settings: Settings) -> list[Any]:
    """The channel that gives the `media_digest`, if all the recordings had that one and no boxes."""
    if not record.recordings:
        return []
    used = record.identities([*record.trained_on, *record.calibrated_on, *record.scored_on])
    for channel in CHANNELS_TRIED:
        for arrays in range(1, len(settings.arrays) + 1):  # a recording without video has fewer
            read = {name: [(identity["media"], channel, None)] * arrays for name, identity in used.items()}
            if media_digest(read, ()) == record.media_digest:
                return [channel]
    return []


def _boxes_shown_by(record: Record, has_none: bool) -> Any:
    if record.boxes_by:
        return "detected"
    if has_none:
        return "none"
    if is_published(record.dataset) or "person" in record.shapes:
        return "given"
    return UNKNOWN

"""cache.json and recording.json, read as a stranger's: every name, type and size is checked before it is used."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from egocache.channels import MAX_CHANNELS
from egocache.errors import EgocacheError
from egocache.files.hashes import digest
from egocache.files.validation import Malformed, entry, parse_json, typed
from egocache.recordings import MAX_CUTOFFS, SPLITS
from egocache.store import format
from egocache.store.behaviour import Behaviour
from egocache.store.folders import DamageError, Folder
from egocache.store.format import Stream
from egocache.terminal.wording import explain_path

MAX_JSON_BYTES = 64 * 10**6
MAX_FILE_BYTES = 2 * 10**9
MAX_RECORDINGS = 100_000
MAX_WIDTH = 16_384
MAX_LAYERS = 256
MAX_NAME = 1000
MAX_GRID_TOKENS = 2**16
MAX_RANK = 8  # of a later release's arrays
MAX_DEPTH = 4  # of the paths of a later release's other files
NAME = re.compile(r"[a-z][a-z0-9_-]{0,99}")  # of a stream or an array
FILE_NAME = re.compile(
    rf"(speech|boxes)\.parquet|features\.zarr/(zarr\.json|{NAME.pattern}/(zarr\.json|c(/[0-9]{{1,9}}){{1,{MAX_RANK}}}))"
)
DESCRIPTION = {  # what the fields that tie a recording to its inputs are called in a message
    "media_id": "media",
    "cutoffs": "length",
    "channel": "channel",
    "boxes_id": "boxes",
    "signals_id": "signals",
    "speech_id": "labels",
    "labels_by": "labels_by",
    "boxes_by": "boxes_by",
    "wearer": "wearer",
    "split": "split",
    "group": "group",
}

Record = dict[str, Any]


class _Origin(TypedDict):
    dataset: str
    synthetic: bool
    licence: str | None


class _Listed(TypedDict):
    id: str
    folder: str
    inputs_id: str | None


class _Source(TypedDict):
    sha256: str


class _File(TypedDict):
    size: int
    sha256: str


class _StreamEntry(TypedDict):
    id: str
    arrays: dict[str, int]
    provenance: list[dict[str, Any]]
    grid: NotRequired[tuple[int, int]]


class _RecordingFile(TypedDict):
    id: str
    split: str
    group: str
    cutoffs: int
    sources: list[_Source]
    inputs_id: str
    media_id: str
    speech_id: str | None
    boxes_id: str | None
    signals_id: NotRequired[str]
    labels_by: NotRequired[str]
    boxes_by: NotRequired[str]
    treatments: NotRequired[list[str]]
    banner_cut: NotRequired[bool]
    channel: int | Annotated[list[int], Meta(min_length=2, max_length=MAX_CHANNELS)] | None
    picture: tuple[int, int] | None
    wearer: int | None
    pooling: Literal["boxes", "whole-frame"] | None
    streams: dict[str, _StreamEntry]
    files: dict[str, _File]


@dataclass(frozen=True)
class Index:
    dataset: str
    synthetic: bool
    licence: str | None
    streams: Mapping[str, Stream]
    inputs: Mapping[str, str | None]  # each recording's `inputs_id` when it was last surveyed; None if that failed
    unknown: Mapping[str, Record] = field(default_factory=dict)  # a later release's streams, as it wrote them
    commands: tuple[str, ...] = field(default=(), compare=False)  # those that began the cache or added to it

    @property
    def expected(self) -> tuple[str, ...]:
        return tuple(self.inputs)

    def is_current(self, record: Record) -> bool:
        """False where an update of labels, split or media was interrupted before it reached this recording."""
        return record["inputs_id"] == self.inputs[record["id"]]

    def encode(self) -> bytes:
        streams = {name: asdict(self.streams[name]) for name in format.KNOWN_STREAMS if name in self.streams}
        for fields in streams.values():
            del fields["name"]
            if fields["behaviour"] is None:
                del fields["behaviour"]
        origin = {"dataset": self.dataset, "synthetic": self.synthetic, "licence": self.licence}
        listed = [{"id": name, "folder": format.folder_name(name), "inputs_id": id} for name, id in self.inputs.items()]
        content = {"origin": origin, "streams": {**streams, **self.unknown}, "recordings": listed}
        if self.commands:
            content["commands"] = list(self.commands)
        # A reader that ignored `behaviour` would take two functions' streams for one, because their ids are equal.
        has_behaviour = any(stream.behaviour for stream in self.streams.values())
        # One that ignored a window or the channels would make other features, and take them for these.
        hears_more = any(stream.settings.keys() & format.UNSTATED_SETTINGS for stream in self.streams.values())
        return format.encode_json(content, least_version=3 if has_behaviour or hears_more else 1)


@contextmanager
def well_formed(where: object) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise DamageError(where, f"is damaged, or was not written by egocache ({str(error)[:200]})") from None


def within(what: str, value: Any, lowest: int, highest: int) -> None:
    if type(value) is not int or not lowest <= value <= highest:
        raise Malformed(f"{what} is {value!r}, outside the limits of {lowest} to {highest:,}")


def _check_names(*values: Any) -> None:
    for value in values:
        if not isinstance(value, str) or not value.isprintable() or len(value) > MAX_NAME:
            raise Malformed(f"{value!r} is not a short printable name")


def _read_json(folder: Folder, name: str) -> Record | None:
    data = folder.read(name, MAX_JSON_BYTES)
    if data is None:
        return None
    with well_formed(folder / name):
        if len(data) > MAX_JSON_BYTES:
            raise Malformed(f"it is over the limit of {MAX_JSON_BYTES:,} bytes")
        content = parse_json(data)
        version = entry(content, "format_version", int)
        if version not in range(1, format.FORMAT_VERSION + 1):
            within("its format", version, 1, 10**6)
            raise EgocacheError(
                f"{folder / name}: is in format {version}, and this egocache reads up to {format.FORMAT_VERSION}; "
                "upgrade it"
            )
        if content.pop("checksum", None) != digest(content):
            raise DamageError(folder / name, "was altered: its checksum doesn't match")
    del content["format_version"]
    return content


def read_index(root: Folder) -> Index:
    content = _read_json(root, format.CACHE_FILE)
    if content is None:
        found = f". {explain_path(root.location)}" if isinstance(root.location, Path) else ""
        raise EgocacheError(f"{root}: is not a cache, since there is no {format.CACHE_FILE} there{found}")
    with well_formed(root / format.CACHE_FILE):
        listed = entry(content, "streams", dict[str, dict])
        streams = _parse_streams(listed)
        origin = entry(content, "origin", _Origin)
        _check_names(origin["dataset"], origin["licence"] or "")
        inputs = _parse_inputs(entry(content, "recordings", list[_Listed]))
        commands = tuple(typed(content.get("commands", []), list[str]))
    known = {name: stream for name, stream in streams.items() if name in format.KNOWN_STREAMS}
    unknown = {name: fields for name, fields in listed.items() if name not in known}
    return Index(origin["dataset"], origin["synthetic"], origin["licence"], known, inputs, unknown, commands)


def _parse_streams(listed: Mapping[str, Record]) -> dict[str, Stream]:
    for fields in listed.values():
        typed(fields.get("behaviour"), Behaviour | None)
    streams = {name: typed(fields | {"name": name}, Stream) for name, fields in listed.items()}
    if not all(map(NAME.fullmatch, streams)):
        raise Malformed(f"its streams are {list(streams)}")
    for stream in streams.values():
        within("a stream's width", stream.width, 1, MAX_WIDTH)
        _check_names(stream.id, stream.backbone, stream.source, stream.licence or "", *stream.settings.keys())
        typed(stream.settings.get("adapter_saw"), list[str] | None)
    if "global" in streams:
        within("the number of layers", streams["global"].settings.get("layers"), 1, MAX_LAYERS)
    return streams


def _parse_inputs(recordings: list[_Listed]) -> dict[str, str | None]:
    within("the number of recordings", len(recordings), 1, MAX_RECORDINGS)
    inputs = {recording["id"]: recording["inputs_id"] for recording in recordings}
    _check_names(*inputs)
    folders = [recording["folder"] for recording in recordings]
    if folders != list(map(format.folder_name, inputs)):
        raise Malformed("a recording is listed twice, or under a folder that is not its own")
    return inputs


def recording_folder(root: Folder, recording_id: str) -> Folder:
    return root / f"recordings/{format.folder_name(recording_id)}"


def read_record(root: Folder, recording_id: str, streams: Mapping[str, Stream]) -> Record | None:
    """The content of a recording's recording.json, or None where the recording was never started."""
    folder = recording_folder(root, recording_id)
    record = _read_json(folder, format.RECORDING_FILE)
    if record is None:
        return None
    where = folder / format.RECORDING_FILE
    with well_formed(where):
        typed(record, _RecordingFile)
        _check_facts(record, recording_id)
        _check_files(record)
        for name, stream in record["streams"].items():
            if name not in format.KNOWN_STREAMS:
                _check_unknown_stream(name, stream)
                continue
            _check_known_stream(name, stream)
            if name in streams and stream["id"] != streams[name].id:
                raise EgocacheError(f"{where}: belongs to a cache with other settings: its {name} stream's id differs")
    return record


def _check_facts(record: Record, recording_id: str) -> None:
    if record["id"] != recording_id or record["split"] not in SPLITS:
        raise Malformed("it is another recording's, or its split is unknown")
    if record["pooling"] == "boxes":
        within("the picture's shorter side", min(record["picture"] or [0]), 1, 2**31)
    _check_names(record["group"], record["media_id"], record["inputs_id"])
    _check_names(*(source["sha256"] for source in record["sources"]))
    _check_names(*(record.get(name, "") for name in format.MAKERS))
    within("the number of cutoffs", record["cutoffs"], 1, MAX_CUTOFFS)
    within("the wearer", record["wearer"] or 0, 0, 2**31 - 1)


def _check_files(record: Record) -> None:
    has_unknown_streams = bool(record["streams"].keys() - set(format.KNOWN_STREAMS))
    for name, file in record["files"].items():
        if not FILE_NAME.fullmatch(name) and not (has_unknown_streams and _is_extra_file(name)):
            raise Malformed(f"it lists {name!r}, which is no file of a cache")
        within(f"the size of {name}", file["size"], 1, MAX_FILE_BYTES)
        _check_names(file["sha256"])


def _check_unknown_stream(name: str, stream: Record) -> None:
    if not all(map(NAME.fullmatch, (name, *stream["arrays"]))):
        raise Malformed(f"it has a stream named {name!r}, with the arrays {list(stream['arrays'])}")
    for rank in stream["arrays"].values():
        within("an array's number of dimensions", rank, 1, MAX_RANK)


def _check_known_stream(name: str, stream: Record) -> None:
    rows, columns = stream.get("grid", (1, 1))
    within("the number of tokens a frame", rows * max(0, columns), 1, MAX_GRID_TOKENS)
    fewest = ranks(format.array_layouts(name, width=1, cutoffs=1, layers=1, grid=None, tracks=0))
    most = ranks(format.array_layouts(name, width=1, cutoffs=1, layers=1, grid=(1, 1), tracks=1))
    if not fewest.items() <= stream["arrays"].items() <= most.items():
        raise Malformed(f"the {name} stream has other arrays than it should")


def _is_extra_file(name: str) -> bool:
    """Whether a later release may keep a file of its own by this name, beside the arrays."""
    taken = format.RECORDING_FILE, format.FEATURES, format.SPEECH_FILE, format.BOXES_FILE
    parts = name.split("/")
    return parts[0] not in taken and len(parts) <= MAX_DEPTH and all(map(format.PLAIN_ID.fullmatch, parts))


def ranks(layouts: Mapping[str, format.ArrayLayout]) -> dict[str, int]:
    return {array: len(layout.shape) for array, layout in layouts.items()}


def stream_files(record: Record, stream: str) -> list[str]:
    """The files of a finished stream. An unknown stream is given every file that belongs to no other."""
    if stream not in format.KNOWN_STREAMS:
        all_arrays = {array for listed in record["streams"].values() for array in listed["arrays"]}
        other_arrays = all_arrays - record["streams"][stream]["arrays"].keys()
        others = tuple(f"{format.FEATURES}/{array}/" for array in other_arrays)
        common = format.GROUP_FILE, format.SPEECH_FILE, format.BOXES_FILE
        return [name for name in record["files"] if name not in common and not name.startswith(others)]
    shards = range(format.count_shards(record["cutoffs"]))
    files = []
    for array, rank in record["streams"][stream]["arrays"].items():
        files.append(format.metadata_file(array))
        files += [format.shard_file(array, shard, rank) for shard in shards]
    return files


def is_labelled(record: Record) -> bool:
    return record["wearer"] is not None or record["speech_id"] is not None


def label_files(record: Record) -> list[str]:
    present = {format.SPEECH_FILE: is_labelled(record), format.BOXES_FILE: record["pooling"] == "boxes"}
    return [name for name in present if present[name]]


def is_finished(record: Record | None, stream: str | None = None) -> bool:
    """Whether the labels are all written, and the stream too if one is named."""
    if record is None or (stream is not None and stream not in record["streams"]):
        return False
    features = [] if stream is None else stream_files(record, stream)
    return record["files"].keys() >= {format.GROUP_FILE, *label_files(record), *features}


def group_metadata(arrays: Mapping[str, Any]) -> Record:
    """The group's zarr.json, which repeats each array's."""
    consolidated = {"kind": "inline", "must_understand": False, "metadata": dict(arrays)}
    attributes = {} if arrays else {"egocache": "labels only"}  # with no array, nothing else shows that it is ours
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes, "consolidated_metadata": consolidated}


def differences(first: Record, second: Record, fields: Iterable[str] = DESCRIPTION) -> str:
    if not all(format.SIGNALS in record.get("streams", [format.SIGNALS]) for record in (first, second)):
        fields = [field for field in fields if field != "signals_id"]  # it says nothing of the other streams
    return ", ".join(DESCRIPTION[field] for field in fields if first.get(field) != second.get(field))


def stale_streams(old: Record, new: Record) -> tuple[set[str], str]:
    """The streams whose stored features don't follow from a recording's new inputs, and why."""
    readers = {"media_id": format.KNOWN_STREAMS, "channel": ("global", "audio"), "boxes_id": ("people",)}
    if format.SIGNALS in old["streams"]:
        readers["signals_id"] = (format.SIGNALS,)
    changed = [name for name in readers if old.get(name) != new.get(name)]
    # A later release's stream may depend on any of them.
    unknown = old["streams"].keys() - set(format.KNOWN_STREAMS)
    stale = {stream for name in changed for stream in (*readers[name], *unknown)}
    return stale, f"its {differences(old, new, changed)} changed"

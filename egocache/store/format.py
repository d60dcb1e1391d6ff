"""Format versions 1 to 3. Everything here is a promise to stored caches: see docs/formats.md."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from msgspec import Meta

from egocache import plan
from egocache.channels import MAX_CHANNELS
from egocache.files.hashes import digest, hash_bytes
from egocache.files.validation import refusing, typed
from egocache.store.behaviour import Behaviour, disagreement
from egocache.terminal.wording import changes

FORMAT_VERSION = 3  # the latest. A file is written in the earliest that can hold it.
STREAMS = ("global", "audio", "visual", "people")  # those that models make
SIGNALS = "signals"  # the stream that comes from tables
KNOWN_STREAMS = (*STREAMS, SIGNALS)
CACHE_FILE = "cache.json"
RECORDING_FILE = "recording.json"
FEATURES = "features.zarr"
SPEECH_FILE = "speech.parquet"
BOXES_FILE = "boxes.parquet"
GROUP_FILE = f"{FEATURES}/zarr.json"
MAKERS = ("labels_by", "boxes_by")  # a reader that ignored these would be misled, so they need format 2
SUSPECT_MARK = ".suspect"  # left by `verify` for `extract`; no part of the data
SPEECH_SCHEMA = pa.schema(
    {
        "person": pa.int32(),
        "start_us": pa.int64(),
        "end_us": pa.int64(),
        "addressees": pa.list_(pa.int32()),
        "to_group": pa.bool_(),
    }
)
BOXES_SCHEMA = pa.schema(
    {"time_us": pa.int64(), "person": pa.int32()} | dict.fromkeys(("x1", "y1", "x2", "y2"), pa.float32())
)

SHARD_BLOCKS = 30
SHARD_ROWS = {"time": SHARD_BLOCKS * plan.BLOCK_STEPS, "frame_time": SHARD_BLOCKS * plan.BLOCK_SLOTS}
# Rows a checksummed chunk, where that is less than a shard: the least that a reader has to fetch.
CHUNK_ROWS = {"global": 10, "audio": 10, "pooled": 10, "signals": 10, "visual": 1, "person": 4}
PLAIN_ID = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[a-z0-9]([a-z0-9_.-]{0,98}[a-z0-9_-])?")
LOCAL_WEIGHTS = "a local folder"  # a stream's `source` where the weights came from `--weights`
# The fields of `Settings` that decide each stream, besides its model and its dtype.
STREAM_SETTINGS = {
    "global": ("refresh", "context", "layers", "query", "frame_tokens"),
    "audio": ("audio_window",),
    "visual": ("frame_tokens",),
    "people": ("frame_tokens",),
    "signals": (),
}
# These are stored only where they have another value, so that the ids from before them still hold.
UNSTATED_SETTINGS = {"audio_window": 1, "channels": 1}
MAX_AUDIO_WINDOW = 30  # seconds, which is all that Whisper takes
# How the short audit went. It is "incomplete" where transformers itself failed, and so gave no reference.
Audit = Literal["passed", "skipped", "incomplete"]


@dataclass(frozen=True)
class Stream:
    """One kind of feature. Two streams hold values that mean the same if they have no `differences`."""

    name: str
    id: str
    settings: Mapping[str, Any]  # everything that the id is a hash of
    width: int  # of one vector
    backbone: str
    source: str  # where the weights came from
    random_weights: bool
    licence: str | None  # of the weights
    # What its function returned for the fixed inputs. None for a model, and in a cache from before format 3.
    behaviour: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        with refusing(f"the {self.name} stream's record of what its function returned is damaged"):
            typed(self.behaviour, Behaviour | None)
        with refusing(f"the {self.name} stream's list of columns is damaged"):
            typed(self.settings.get("columns") if self.name == SIGNALS else [], list[str])
        with refusing(f"the {self.name} stream's window or number of channels is damaged"):
            typed(self.audio_window, Annotated[float, Meta(ge=1, le=MAX_AUDIO_WINDOW)])
            typed(self.channels, Annotated[int, Meta(ge=1, le=MAX_CHANNELS)])

    @property
    def audio_window(self) -> float:
        """The seconds of sound that a row of `audio` is made from, unless its encoder has state."""
        return self.settings.get("audio_window", UNSTATED_SETTINGS["audio_window"])

    @property
    def channels(self) -> int:
        """How many channels its model was given. With `sides`, 2 stands for any number from two up."""
        return self.settings.get("channels", UNSTATED_SETTINGS["channels"])

    @property
    def has_sides(self) -> bool:
        """Whether a row has a value for the wearer and one for everyone else, or with one channel, one for anyone."""
        return "sides" in self.settings

    @property
    def columns(self) -> tuple[str, ...]:
        """What each entry of a row of `signals` is. Other streams have none."""
        return tuple(self.settings.get("columns", ()))

    @property
    def causality_checked(self) -> bool:
        """False for signals, and for what an earlier release let leak: a function, and CLAP at recipe 1."""
        if self.name == SIGNALS:
            return False
        if "code" in self.settings:
            return self.behaviour is not None
        return not ("clap" in self.backbone.lower() and self.settings.get("recipe") == 1)

    def differences(self, now: "Stream") -> dict[str, str]:
        """A phrase for each way in which another stream differs from this one, by the setting's name.

        Equal ids are not enough, since a function's values can change while its source stays the same.
        """
        found = changes({**UNSTATED_SETTINGS, **self.settings}, {**UNSTATED_SETTINGS, **now.settings})
        if self.behaviour and now.behaviour:
            cause = None if "code" in found else disagreement(self.behaviour, now.behaviour)
            if cause:
                found["behaviour"] = f"function has the same source but behaves differently: {cause}"
        elif (self.behaviour or now.behaviour) and "code" in self.settings and "code" in now.settings:
            found.pop("code", None)  # the two releases hashed different things
            found["unrecorded"] = "function can't be shown to be the same, as an earlier release kept no record of it"
        if self.width != now.width:
            found["width"] = f"width is {now.width}, and was {self.width}"
        if self.id != now.id and not found:
            found["id"] = "id differs"
        return found

    def adapter_saw(self, media_id: str) -> bool | None:
        """Whether an adapter behind it was trained on that recording. None where the adapter doesn't say."""
        seen = self.settings.get("adapter_saw", ())
        return None if seen is None else media_id.startswith(tuple(map(str, seen)))


@dataclass(frozen=True)
class ArrayLayout:
    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def array_layouts(
    stream: str, width: int, cutoffs: int, layers: int, grid: tuple[int, int] | None, tracks: int
) -> dict[str, ArrayLayout]:
    """The arrays that a stream needs in one recording. Streams share the axes and `frame_valid`."""
    rows, columns = grid or (0, 0)
    sizes = {"time": cutoffs, "frame_time": plan.count_slots(cutoffs), "recent": 2, "layer": layers}
    sizes |= {"row": rows, "column": columns, "track": tracks}
    # Each array is described by its dtype and then its dimensions.
    axes = {"time": "float64 time", "frame_time": "float64 frame_time", "slots": "int32 time recent"}
    features = {
        "global": {"global": "float32 time layer global_dim", "global_valid": "bool time"},
        "audio": {"audio": "float16 time audio_dim", "audio_valid": "bool time"},
        "visual": {"frame_valid": "bool frame_time", "visual": "float16 frame_time row column visual_dim"},
        "people": {
            "frame_valid": "bool frame_time",
            "pooled": "float16 time pooled_dim",
            "pooled_valid": "bool time",
            "person": "float16 frame_time track person_dim",
            "person_valid": "bool frame_time track",
        },
        "signals": {"signals": "float32 time signals_dim", "signals_valid": "bool time"},
    }[stream]
    layouts = {}
    for name, description in (axes | features).items():
        dtype, *dimensions = description.split()
        shape = tuple(sizes.get(dimension, width) for dimension in dimensions)
        if all(shape):
            layouts[name] = ArrayLayout(tuple(dimensions), shape, dtype)
    return layouts


_ARRAYS = {stream: set(array_layouts(stream, 1, 1, 1, (1, 1), 1)) for stream in KNOWN_STREAMS}  # all that each can have
KNOWN_ARRAYS = set[str]().union(*_ARRAYS.values())
# Which stream holds each array of features. The axes and `frame_valid` are shared, so they have none.
STREAM_OF = {
    array: stream
    for stream, arrays in _ARRAYS.items()
    for array in sorted(arrays.difference(*(_ARRAYS[other] for other in KNOWN_STREAMS if other != stream)))
}


def count_shards(cutoffs: int) -> int:
    return -(-cutoffs // SHARD_ROWS["time"])


def shard_cutoffs(shard: int, cutoffs: int) -> range:
    before = shard * SHARD_ROWS["time"]
    last = min(before + SHARD_ROWS["time"], cutoffs)
    return range(before + 1, last + 1)


def slot_rows(cutoffs: range) -> np.ndarray:
    return np.array([plan.recent_slots(cutoff) for cutoff in cutoffs])


def shard_file(array: str, shard: int, dimensions: int) -> str:
    return f"{FEATURES}/{array}/c/{shard}" + "/0" * (dimensions - 1)


def metadata_file(array: str) -> str:
    return f"{FEATURES}/{array}/zarr.json"


def folder_name(recording_id: str) -> str:
    """A name that every file system takes, and keeps apart from other ids."""
    if PLAIN_ID.fullmatch(recording_id):
        return recording_id
    slug = "-".join(re.findall("[a-z0-9]+", recording_id.lower()))[:60] or "recording"
    return f"{slug}-{hash_bytes(recording_id.encode())[:12]}"


def encode_json(content: Mapping[str, Any], least_version: int = 1) -> bytes:
    """The two JSON files vouch for all the others, so each carries its own checksum."""
    unworn = content.get("speech_id") is not None and content.get("wearer") is None
    needs_2 = unworn or content.get("streams") == {} or any(name in content for name in MAKERS)
    content = {"format_version": max(least_version, 2 if needs_2 else 1), **content}
    return json.dumps(content | {"checksum": digest(content)}, indent=1).encode()

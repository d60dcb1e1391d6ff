"""Going back from a cache to the recordings that it was made from."""

from dataclasses import replace

from egocache.datasets import Inputs
from egocache.errors import EgocacheError
from egocache.recordings import Recording
from egocache.store.folders import open_folder
from egocache.store.reader import Cache
from egocache.store.records import differences, read_record
from egocache.store.sources import describe_recording


def as_extracted(inputs: Inputs, cache: Cache) -> Inputs:
    """With the cache's channel and kind of box."""
    own = {key: value for stream in cache.streams.values() for key, value in stream.settings.items()}
    return replace(inputs, channel=own.get("channel"), boxes=own.get("boxes") or inputs.boxes)


def require_same_media(cache: Cache, recording: Recording, trust_times: bool = False) -> None:
    """With `trust_times`, a file that looks unchanged is not hashed again."""
    record = read_record(open_folder(cache.path), recording.id, cache.streams) or {}
    now = describe_recording(recording, record.get("sources", []) if trust_times else [])
    if differing := differences(record, now, ("media_id", "channel", "boxes_id")):
        raise EgocacheError(f"{cache.path}: {recording.id} was made from other {differing} than these")

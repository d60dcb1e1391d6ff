"""Which files egocache wrote. Nothing else is ever replaced or deleted, whatever its name."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from egocache.errors import EgocacheError
from egocache.files.locks import NOT_CONTENT
from egocache.files.validation import Malformed, parse_json
from egocache.recordings import MediaError
from egocache.store import format, integrity, metadata
from egocache.store.folders import DamageError, Folder
from egocache.store.metadata import Index, Record

# Any of these marks a file as ours even when it is cut short or edited: the opening of our two JSON files, a key
# that both have, the dimensions of `slots` in the Zarr metadata, and the attribute of a group with no arrays.
SIGNATURE = re.compile(
    rb'^\{\n "format_version": [123],\n "(origin|id)"|"inputs_id": ?"[0-9a-f]{32}"|"time",\s*"recent"'
    rb'|"egocache": "labels only"'
)
FIRST_FILES = format.metadata_file("slots"), format.GROUP_FILE  # `copy` begins with one, and writes the record last


def existing_index(root: Folder) -> Index | None:
    """The cache there. None where the folder is empty, or is a cache of ours whose cache.json is lost or damaged."""
    names = root.names() - NOT_CONTENT
    if format.CACHE_FILE in names:
        with suppress(DamageError):
            return metadata.read_index(root)
    folders = recording_folders(root)
    if names <= {"recordings"} and all(map(_is_empty_folder, folders)):
        return None
    if not _may_replace(root, format.CACHE_FILE, any(map(is_our_recording, folders))):
        raise EgocacheError(f"{root}: holds other files and no cache of egocache's; choose a new or empty folder")
    return None


def _is_empty_folder(folder: Folder) -> bool:
    return folder.is_folder() and not folder.names() - NOT_CONTENT


def recording_folders(root: Folder) -> list[Folder]:
    parent = root / "recordings"
    return [parent / name for name in sorted(parent.names())] if "recordings" in root.names() else []


def is_our_recording(folder: Folder) -> bool:
    witnesses = (format.RECORDING_FILE, *FIRST_FILES)
    return any(SIGNATURE.search(folder.read(name, metadata.MAX_JSON_BYTES) or b"") for name in witnesses)


def _may_replace(folder: Folder, name: str, among_ours: bool) -> bool:
    """Whether cache.json or recording.json is ours. Well-formed JSON without our signature never is."""
    data = folder.read(name, metadata.MAX_JSON_BYTES) or b""
    if SIGNATURE.search(data):
        return True
    with suppress(Malformed):
        return among_ours and not parse_json(data)
    return among_ours


def claimed_files(record: Record) -> set[str]:
    """What a record lists, and what it says is to come: a kill can leave a file in place that isn't listed yet."""
    due = (name for stream in record["streams"] for name in metadata.stream_files(record, stream))
    return {format.RECORDING_FILE, format.GROUP_FILE, *record["files"], *metadata.label_files(record), *due}


def check_replaceable(folder: Folder, old: Record | None, new: Record) -> None:
    """Refuse a new record that claims a file of someone else's. `old` is None where it is lost or damaged."""
    if old is not None:
        doubtful: Iterable[str] = sorted(claimed_files(new) - claimed_files(old))
    elif not is_our_recording(folder):
        doubtful = sorted(claimed_files(new)) if folder.names() - NOT_CONTENT else []
    else:
        doubtful = [] if _may_replace(folder, format.RECORDING_FILE, True) else [format.RECORDING_FILE]
    for name in doubtful:
        if folder.read(name, 0) is None:
            continue
        # An interrupted `copy` leaves files that are as the new record lists them.
        if name not in new["files"] or integrity.damage_to(folder, new, name):
            raise MediaError(f"{folder / name}: is in the way, and nothing shows that egocache wrote it; move it away")


def found_at(root: Folder, name: str, index: Index) -> tuple[Record | None, set[str]]:
    """A recording that may be there already: its record unless that is lost or damaged, and its streams."""
    with suppress(DamageError):
        record = metadata.read_record(root, name, index.streams)
        if record:
            return record, set(record["streams"])
    return None, stored_streams(metadata.recording_folder(root, name), None, index.unknown)


def stored_streams(folder: Folder, record: Record | None, unknown: Collection[str] = ()) -> set[str]:
    """The streams that have features in a recording's folder. `unknown` are those from a later release."""
    features = folder / format.FEATURES
    if record is None and not is_our_recording(folder):
        return set()
    arrays = {name for name in features.names() if (features / name / "c").is_folder()}
    stored = {stream for array, stream in format.STREAM_OF.items() if array in arrays}
    if record is None:
        return stored | set(unknown if arrays - format.KNOWN_ARRAYS else ())
    begun = stored | (record["streams"].keys() - set(format.KNOWN_STREAMS))
    return {stream for stream in record["streams"] if stream in begun or metadata.is_finished(record, stream)}

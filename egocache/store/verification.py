"""Every file of a cache against its recorded hash."""

from contextlib import suppress
from pathlib import Path

from egocache.files.validation import Malformed, parse_json
from egocache.store import format, integrity, metadata
from egocache.store.folders import DamageError, Folder, LocalFolder, open_folder
from egocache.store.metadata import Index
from egocache.store.reader import READING_THREADS, CachedRecording, array_metadata
from egocache.terminal.progress import for_each_recording


def verify(cache: str | Path, *, progress: bool = True) -> list[str]:
    """A line for each file that is missing, truncated or altered, and for each unfinished recording.

    Where it can, it marks a damaged recording, so that the next `extract` hashes its files and redoes the bad ones.
    """
    root = open_folder(cache)
    try:
        index = metadata.read_index(root)
    except DamageError as error:
        return [error.problem]

    def problems(name: str) -> list[str]:
        try:
            return _problems(root, index, name)
        except DamageError as error:
            return [error.problem]

    by_recording = for_each_recording("verifying", problems, index.expected, READING_THREADS, progress)
    return [problem for found in by_recording for problem in found]


def _problems(root: Folder, index: Index, name: str) -> list[str]:
    folder = metadata.recording_folder(root, name)
    record = metadata.read_record(root, name, index.streams)
    if record is None:
        return [f"{folder / format.RECORDING_FILE}: is missing, or {name} was never started"]
    damage = (integrity.damage_to(folder, record, file) for file in record["files"])
    problems = [problem for problem in damage if problem]
    if problems and isinstance(folder, LocalFolder):
        with suppress(OSError):
            folder.write(format.SUSPECT_MARK, b"")
    unfinished = [stream for stream in index.streams if not metadata.is_finished(record, stream)]
    if unfinished:
        problems.append(f"{folder}: is unfinished in {', '.join(unfinished)}")
    elif not metadata.is_finished(record):
        problems.append(f"{folder}: is unfinished in its labels")
    elif not index.is_current(record):
        problems.append(f"{folder}: is out of date: its inputs changed, or could not be read, at the last extraction")
    if problems:
        return problems
    # Hashes can be forged along with the files, so read what they describe.
    recording = CachedRecording(folder, record, index.streams)
    for array in recording.arrays:
        recording.shape(array)
    expected = array_metadata(folder, record, record["streams"])
    with metadata.well_formed(folder / format.GROUP_FILE):
        group = parse_json(integrity.read_listed(folder, record, format.GROUP_FILE))
        if group != metadata.group_metadata(expected):
            raise Malformed("it disagrees with the arrays' own metadata")
    recording.speech()
    recording.boxes()
    return []

"""cache.json: which streams and recordings a cache is meant to hold."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from egocache.errors import EgocacheError
from egocache.recordings import Dataset, log
from egocache.store import format
from egocache.store.files import LOCKS, PARTIAL, lock, write_atomically
from egocache.store.format import Stream
from egocache.store.reader import Cache, read_index


def check_destination(root: Path, dataset: Dataset, settings: Mapping[str, Mapping[str, object]]) -> Cache | None:
    """The cache already there, if any. Refuses one that differs in its origin, or in any of the given settings."""
    if root.exists() and not root.is_dir():
        raise EgocacheError(f"{root}: is a file; choose another --out")
    names = {path.name for path in root.iterdir()} if root.exists() else set()
    if format.CACHE_FILE not in names:
        if names - {LOCKS, PARTIAL, "recordings", "lost+found"}:
            raise EgocacheError(f"{root}: holds other files and no cache; choose another --out")
        return None
    cache = read_index(root)
    if (cache.dataset, cache.synthetic) != (dataset.name, dataset.synthetic):
        kind = f"{'synthetic ' * cache.synthetic}{cache.dataset}"
        raise EgocacheError(f"{root}: holds {kind} recordings, and these are not; choose another --out")
    differences = [
        f"  {name}.{key}: {cache.streams[name].settings.get(key)!r} in the cache, {value!r} now"
        for name in settings
        if name in cache.streams
        for key, value in settings[name].items()
        if cache.streams[name].settings.get(key) != value
    ]
    if differences:
        raise EgocacheError(
            "\n".join([f"{root}: was made with other settings; match them or choose another --out", *differences])
        )
    return cache


def update_index(root: Path, dataset: Dataset, streams: Mapping[str, Stream]) -> None:
    with lock(root, "_index"):
        cache = check_destination(root, dataset, {name: stream.settings for name, stream in streams.items()})
        expected = sorted([*(recording.id for recording in dataset.recordings), *dataset.faults])
        if cache and (left := sorted(set(cache.expected) - set(expected))):
            log.warning(f"no longer in the input, so taken off the cache's list (the files stay): {', '.join(left)}")
        streams = {**streams, **(cache.streams if cache else {})}
        if cache and (cache.streams, list(cache.expected)) == (streams, expected):
            return
        content = {
            "origin": {"dataset": dataset.name, "synthetic": dataset.synthetic, "licence": dataset.licence},
            "streams": {
                name: {key: value for key, value in asdict(streams[name]).items() if key != "name"}
                for name in format.STREAMS
                if name in streams
            },
            "recordings": [{"id": name, "folder": format.folder_name(name)} for name in expected],
        }
        write_atomically(root / format.CACHE_FILE, format.encode_json(content), root)

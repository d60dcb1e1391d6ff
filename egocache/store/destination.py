"""Entering an extraction's streams and recordings in cache.json."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from egocache.errors import EgocacheError, log
from egocache.recordings import Dataset
from egocache.store import format
from egocache.store.files import INDEX_LOCK, lock
from egocache.store.folders import DamageError, LocalFolder
from egocache.store.format import Stream
from egocache.store.metadata import Index, read_index
from egocache.store.ownership import existing_index, found_at
from egocache.store.sources import glance_at
from egocache.wording import some_of


def check_destination(root: Path, dataset: Dataset, settings: Mapping[str, Mapping[str, object]]) -> Index | None:
    """The cache already there, if any. Refuses one that differs in its origin, or in any of the given settings."""
    index = existing_index(LocalFolder(root))
    for parent, folders, files in os.walk(root):
        if link := next((path for name in (*folders, *files) if (path := Path(parent, name)).is_symlink()), None):
            raise EgocacheError(f"{link}: is a link, and nothing is written through one; copy the cache with `cp -rL`")
    if index is None:
        return None
    if (index.dataset, index.synthetic) != (dataset.name, dataset.synthetic):
        kind = f"{'synthetic ' * index.synthetic}{index.dataset}"
        raise EgocacheError(f"{root}: holds {kind} recordings, and these are not; choose another folder for the cache")
    # Streams that aren't asked for now still depend on the recordings' one channel and one kind of box.
    shared = {"channel": dataset.channel, "boxes": dataset.boxes, "tracker": dataset.tracker}
    settings = {
        name: {key: shared[key] for key in shared if key in stream.settings} | dict(settings.get(name, {}))
        for name, stream in index.streams.items()
    }
    if "weights" in settings.get("global", {}):
        settings["global"].setdefault("adapter", None)
    differences = [
        f"  {name}.{key}: {index.streams[name].settings.get(key)!r:.80} in the cache, {value!r:.80} now"
        for name in settings
        for key, value in settings[name].items()
        if index.streams[name].settings.get(key) != value
    ]
    recipes = ((own["recipe"], index.streams[name].settings) for name, own in settings.items() if "recipe" in own)
    if any(stored.get("recipe") != now for now, stored in recipes):
        raise EgocacheError(
            f"{root}: was made by a release that computed these features differently, so nothing can be added to it. "
            "It still opens and trains heads; to extract again, choose another folder for the cache"
        )
    for name, own in settings.items():
        if index.streams[name].settings.get("code") not in (None, own.get("code")) and "code" in own:
            raise EgocacheError(
                f"{root}: its {name} stream was made by {index.streams[name].backbone}, and this is other code. "
                "Give the function as it was then, or choose another folder for the cache"
            )
    if differences:
        heading = f"{root}: was made with other settings; match them or choose another folder for the cache"
        raise EgocacheError("\n".join([heading, *differences]))
    return index


def streams_at(root: Path) -> Mapping[str, Stream]:
    """The streams of the cache there, if there is one."""
    try:
        return read_index(LocalFolder(root)).streams if (root / format.CACHE_FILE).is_file() else {}
    except DamageError:
        return {}


def begun_streams(root: Path, backbone: str, streams: Collection[str]) -> list[Stream]:
    """Those of these streams that a cache there began with this model."""
    return [stream for name, stream in streams_at(root).items() if name in streams and stream.backbone == backbone]


def update_index(root: Path, dataset: Dataset, streams: Mapping[str, Stream]) -> None:
    with lock(root, INDEX_LOCK):
        old = check_destination(root, dataset, {name: stream.settings for name, stream in streams.items()})
        for name in streams.keys() & (old.streams if old else ()):
            if old and (then := old.streams[name].width) != (now := streams[name].width):
                raise EgocacheError(f"{root}: its {name} stream has a width of {then}, and would now have {now}")
        inputs = dict.fromkeys(dataset.faults) | {each.id: glance_at(each)["inputs_id"] for each in dataset.recordings}
        streams, unknown = ({**streams, **old.streams}, old.unknown) if old else (streams, {})
        new = Index(dataset.name, dataset.synthetic, dataset.licence, streams, dict(sorted(inputs.items())), unknown)
        if old is None:
            _check_orphans(LocalFolder(root), new)
        elif left := sorted(set(old.expected) - set(inputs)):
            log.warning(f"no longer in the input, so taken off the cache's list (the files stay): {some_of(left)}")
        if new != old:
            LocalFolder(root).write(format.CACHE_FILE, new.encode())


def _check_orphans(root: LocalFolder, index: Index) -> None:
    """A lost cache.json is written anew only by a command that accounts for all that the recordings hold."""
    for name in index.expected:
        _, held = found_at(root, name, index)
        if unknown := sorted(held - set(format.STREAMS)):
            raise EgocacheError(
                f"{root}: lost its cache.json, and holds {unknown[0]} from a later egocache; upgrade to restore it"
            )
        if held - index.streams.keys():
            needed = ",".join(stream for stream in format.STREAMS if stream in held or stream in index.streams)
            raise EgocacheError(f"{root}: lost its cache.json; give --streams {needed} to restore it")

"""Which cache each array of a run comes from, and opening those caches."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from egocache import Cache, EgocacheError, counted, open_cache
from egocache.constants import STREAM_OF
from heads.fusions import VISION_ARRAYS, split_added
from heads.settings import Settings

BRANCHES = ("audio", "visual", "pooled", "signals")  # the array of each local stream that `--with` adds
FIRST_ADDED = 2  # the number of the first `--with` cache, since the main cache is number 1
MAX_ADDED = 16


class CachePaths(NamedTuple):
    """The main cache gives the labels, and every stream that doesn't come from one of the others.

    `also` and `init` are only for a fit: the caches of other recordings to train on, and the run to start from.
    """

    main: str | Path
    audio: str | Path | None = None
    visual: str | Path | None = None
    added: Sequence[str | Path] = ()
    also: Sequence[str | Path] = ()
    init: str | Path | None = None

    @classmethod
    def given(
        cls,
        main: str | Path,
        audio: str | Path | None,
        visual: str | Path | None,
        added: str | Path | Iterable[str | Path],
        also: str | Path | Iterable[str | Path] = (),
        init: str | Path | None = None,
    ) -> "CachePaths":
        return cls(main, audio, visual, _one_or_more(added), _one_or_more(also), init)

    def holding(self, array: str) -> str | Path:
        _, suffix = split_added(array)
        if suffix:
            return self.added[int(suffix.removeprefix("_")) - FIRST_ADDED]
        if array in ("global", "signals"):
            return self.main
        if array == "audio":
            return self.audio or self.main
        return self.visual or self.main


def _one_or_more(paths: str | Path | Iterable[str | Path]) -> tuple[str | Path, ...]:
    return (paths,) if isinstance(paths, str | Path) else tuple(paths)


def is_url(path: object) -> bool:
    return bool(re.match(r"\w\w+:/", str(path)))


def stored_stream(array: str) -> str:
    """The name of an array's stream in its own cache: "pooled_2" gives "people"."""
    stored, _ = split_added(array)
    return STREAM_OF[stored]


def added_arrays(paths: CachePaths) -> tuple[str, ...]:
    return tuple(_open_added(paths))


def open_caches(paths: CachePaths, arrays: Sequence[str], settings: Settings) -> tuple[Cache, dict[str, Cache]]:
    """The main cache, and the cache of each array. Each is finished, and holds the stream that is asked of it."""
    main = open_local(paths.main)
    added = _open_added(paths)
    if tuple(added) != settings.row.added:
        then = ", ".join(settings.row.added) or "nothing"
        now = ", ".join(added) or "nothing"
        raise EgocacheError(f"--with added {then} to this run, and now adds {now}; give such caches in the same order")

    caches = dict.fromkeys(arrays, main) | added
    others = [("audio", paths.audio, {"audio"}), ("visual", paths.visual, set(VISION_ARRAYS))]
    for sense, path, offered in others:
        if path is None:
            continue
        taken = offered & set(arrays)
        if not taken:
            raise EgocacheError(f"--{sense}-from: the fusion {settings.fusion} reads no {sense} stream")
        caches |= dict.fromkeys(taken, open_local(path))

    for array, cache in caches.items():
        stream = stored_stream(array)
        if stream not in cache.streams:
            present = ", ".join(cache.streams) or "labels"
            raise EgocacheError(f"{cache.path}: has no {stream} stream, only {present}; `egocache extract` can add it")
        _require_finished(cache, [stream], main)
    _require_finished(main, [], main)
    return main, caches


def _open_added(paths: CachePaths) -> dict[str, Cache]:
    """One array for each local stream of each `--with` cache, with the cache that holds it."""
    if len(paths.added) > MAX_ADDED:
        raise EgocacheError(f"--with: give at most {MAX_ADDED} caches")
    caches: dict[str, Cache] = {}
    for number, path in enumerate(paths.added, FIRST_ADDED):
        cache = open_local(path)
        arrays = [f"{array}_{number}" for array in BRANCHES if STREAM_OF[array] in cache.streams]
        if not arrays:
            raise EgocacheError(f"--with {cache.path}: has no audio, visual, people or signals stream to add")
        caches |= dict.fromkeys(arrays, cache)
    return caches


def open_local(path: str | Path) -> Cache:
    if is_url(path):
        raise EgocacheError(f"{path}: heads read a cache many times, so `egocache copy` it to a folder first")
    return open_cache(path)


def _require_finished(cache: Cache, streams: Sequence[str], main: Cache) -> None:
    unfinished = [name for name in cache.unfinished(streams) if name in main.expected]
    if unfinished:
        raise EgocacheError(
            f"{cache.path}: is unfinished or out of date in {counted(len(unfinished), 'recording')}, "
            f"such as {unfinished[0]}. Fix or remove any that can't be read, "
            "and run the same `egocache extract` again"
        )

"""Decides which cache holds each arm's streams. A cache is named for its settings, so arms and studies share it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import egocache
from egocache import Code, EgocacheError, Inputs, Stream, load_code, names_code
from egocache.constants import SIGNALS, STREAM_OF, STREAM_SETTINGS
from heads.batches.inputs import hears
from heads.batches.paths import CachePaths
from heads.notices import log
from heads.studies.arms import DEFAULT_BACKBONE, Arm
from heads.studies.caches import StudyCache, is_begun

LEAVE_OUT = "With --features, leave such keys out of the recipe"


class CachePlanner:
    def __init__(self, folder: Path, inputs: Inputs, weights: Mapping[str, str | Path], arms: Iterable[Arm]) -> None:
        self.name = inputs.name
        self.caches: dict[Path, StudyCache] = {}
        self._folder = folder
        self._inputs = inputs
        self._weights = weights
        self._first_reader = next((arm for arm in arms if arm.settings.sources), None)

    def provide(self, arm: Arm) -> CachePaths:
        """Add the arm's streams to `caches`, and give the paths that it will read."""
        if self._first_reader is None:
            settings = egocache.Settings(labels_only=True)
            path = self._folder / egocache.cache_name(self.name, settings)
            self.caches.setdefault(path, StudyCache(path, settings))
            return CachePaths(path)
        arrays = arm.arrays
        if not arrays:  # it must score the same recordings as the arms that read features, and needs no model
            return CachePaths(self.provide(self._first_reader).main)
        streams = [STREAM_OF[array] for array in arrays if array != SIGNALS]
        if not streams:
            settings = egocache.Settings(streams=[SIGNALS])
            path = self._folder / egocache.cache_name(self.name, settings)
            self.caches.setdefault(path, StudyCache(path, settings, {SIGNALS}))
            return CachePaths(path)
        boxes = arm.features.get("boxes", self._inputs.boxes)
        replace(self._inputs, boxes=boxes)  # refuses a kind that doesn't exist
        has_other_boxes = "people" in streams and boxes != self._inputs.boxes

        paths = {}
        for stream in streams:
            # Only `people` depends on the boxes, but a head reads `visual` from the same cache.
            is_apart = has_other_boxes and stream in ("visual", "people")
            paths[stream] = self._add_stream(stream, arm, boxes if is_apart else None)
        main = paths[streams[0]]
        if SIGNALS in arrays:
            self.caches[main].streams.add(SIGNALS)
        others = {stream: path for stream, path in paths.items() if path != main}
        seen = "visual" if "visual" in paths else "people"
        return CachePaths(main, others.get("audio"), others.get(seen))

    def _add_stream(self, stream: str, arm: Arm, boxes: str | None) -> Path:
        """Give the cache that holds this stream, and enter it in `caches`."""
        layers = max(egocache.Settings.layers, *(settings.layers or 0 for settings in arm.possible_settings))
        keys: dict[str, Any] = {**arm.features, "layers": layers}
        sense = _sense_of(stream)
        encoder = keys.get(f"{sense}_encoder")
        model = encoder or keys.get(f"{sense}_backbone") or keys.get("backbone", DEFAULT_BACKBONE)
        # Only the settings that decide this stream go into its cache, and so into the cache's name.
        deciding = {key: keys[key] for key in STREAM_SETTINGS[stream] if key in keys}
        deciding[f"{sense}_encoder" if encoder else "backbone"] = model
        settings = egocache.Settings(weights=self._weights.get(model), **deciding)

        channel = keys.get("channel") if hears(stream) else None
        path = self._folder / egocache.cache_name(self.name, settings, boxes=boxes, channel=channel, hashed=True)
        if names_code(encoder):
            path = _folder_for(load_code(encoder), path)
        if not encoder:
            settings = replace(settings, dtype=keys.get("dtype") or _dtype_of(path))
        self.caches.setdefault(path, StudyCache(path, settings, boxes=boxes, channel=channel)).streams.add(stream)
        return path


class GivenCache:
    """Stands in for the planner where every arm reads one cache that exists."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cache = egocache.open_cache(path)
        self.name = path.resolve().name
        self.caches = {path: StudyCache(path, None, set(self._cache.streams))}

    def provide(self, arm: Arm) -> CachePaths:
        """An arm that says how its features are made must agree with the cache, or its name would mislead."""
        read = {STREAM_OF[array] for array in arm.settings.sources}
        for name in (read - {SIGNALS}) & self._cache.streams.keys():
            self._require_match(self._cache.streams[name], arm.features)
        return CachePaths(self._path)

    def _require_match(self, stream: Stream, features: Mapping[str, Any]) -> None:
        deciding = set(STREAM_SETTINGS[stream.name])
        if stream.name == "people":
            deciding.add("boxes")
        asked = {key: value for key, value in features.items() if key in deciding}
        sense = _sense_of(stream.name)
        model = features.get(f"{sense}_encoder") or features.get(f"{sense}_backbone") or features.get("backbone")
        if names_code(model):
            self._require_made_by(stream, load_code(model))
        elif model:
            asked["backbone"] = model  # a stream names its encoder there too
        mismatches = egocache.mismatches(stream, asked)
        if mismatches:
            key, stored, wanted = mismatches[0]
            noun = "model" if key == "backbone" else key
            raise EgocacheError(
                f"asks for the {noun} {wanted!r}, and the {stream.name} stream of {self._cache.path} has {stored!r}. "
                f"{LEAVE_OUT}"
            )

    def _require_made_by(self, stream: Stream, code: Code) -> None:
        if not egocache.made_by(stream, code):
            raise EgocacheError(
                f"asks for the code {code.name}, and the {stream.name} stream of {self._cache.path} was not made by "
                f"that function as it is now. {LEAVE_OUT}"
            )
        if stream.behaviour is None:
            log.warning(f"{self._cache.path}: keeps no record of its function, which is taken to be {code.name}")


def _sense_of(stream: str) -> str:
    """The first word of the keys that choose this stream's model, as in `visual_encoder`."""
    return "visual" if stream == "people" else stream


def _folder_for(code: Code, first: Path) -> Path:
    """A function that keeps its source but behaves differently, as after retraining, gets the next free number."""
    path = first
    number = 1
    while is_begun(path):
        if all(egocache.made_by(stream, code) for stream in egocache.open_cache(path).streams.values()):
            break
        number += 1
        path = first.with_name(f"{first.name}-{number}")
    return path


def _dtype_of(path: Path) -> str | None:
    """The dtype of an existing cache. One that was begun on a GPU goes on in bfloat16 on a CPU."""
    if not is_begun(path):
        return None
    streams = egocache.open_cache(path).streams.values()
    return next((stream.settings["dtype"] for stream in streams), None)

"""Decides which cache holds each arm's streams. A cache is named for its settings, so arms and studies share it."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import egocache
from egocache import EgocacheError, Inputs, Speech, load_code, names_code
from egocache.constants import STREAM_OF, STREAM_SETTINGS
from heads.batches.corpus import CachePaths
from heads.batches.counterfactuals import arrays_for
from heads.labels.castings import castings
from heads.notices import log
from heads.studies.recipe import DEFAULT_BACKBONE, Arm

DETECT = "detect"


class Labels(NamedTuple):
    """What a fit takes from one recording besides its features."""

    split: str
    group: str
    cutoffs: int
    wearer: int | None
    speech: tuple[Speech, ...]


@dataclass
class StudyCache:
    """One cache that a study needs, with the streams that its arms read from it."""

    path: Path
    settings: Any  # the `egocache.Settings` that make it, or None for a cache that is taken as it is
    streams: set[str] = field(default_factory=set)
    boxes: str | None = None  # the kind that an arm asks for, in place of the inputs' own

    @property
    def model(self) -> str | None:
        return self.settings and (self.settings.backbone or self.settings.audio_encoder or self.settings.visual_encoder)

    @property
    def is_custom(self) -> bool:
        """Whether its model is a function or an `hf:` model."""
        return bool(self.model) and _label(self.model) != self.model

    def missing(self) -> list[str]:
        """The streams that are absent or unfinished."""
        if self.settings is None:
            return []
        if not (self.path / "cache.json").exists():
            return sorted(self.streams)
        cache = egocache.open_cache(self.path)
        for name in self.streams & cache.streams.keys():
            stored = {**cache.streams[name].settings, "backbone": cache.streams[name].backbone}
            asked = {**vars(self.settings), "backbone": self.model, "boxes": self.boxes}
            named = ["backbone"] * (not self.is_custom)  # another model's hash is in the cache's name
            named += ["boxes"] * bool(self.boxes and name == "people")
            for key in (*named, *["dtype"] * bool(self.settings.backbone), *STREAM_SETTINGS[name]):
                if (found := stored.get(key)) != (wanted := asked[key]):
                    raise EgocacheError(f"{self.path}: has {key} {found!r}, not {wanted!r}; choose other --caches")
        return sorted(name for name in self.streams if name not in cache.streams or cache.unfinished([name]))

    def lacks_recordings(self, summary: egocache.Summary) -> bool:
        """Whether the inputs have gained recordings since this finished cache was made, or have outdated some."""
        held = egocache.open_cache(self.path).expected
        return bool(summary.outdated) or summary.recordings > len(held) or not summary.labels.keys() <= set(held)

    def lacks_labels(self, summary: egocache.Summary | None) -> bool:
        """Whether its labels are absent or unfinished, or differ from those of the planned extraction."""
        if self.settings is None:
            return False
        if not (self.path / "cache.json").exists() or egocache.open_cache(self.path).unfinished([]):
            return True
        return summary is not None and _planned_labels(summary) != self._stored_labels()

    def cutoffs_by_split(self, summaries: Mapping[Path, egocache.Summary], wearer: str) -> Counter[str]:
        """The rows of a fit. The cache is either finished, or has a summary of its planned extraction."""
        counts, summary = Counter[str](), summaries.get(self.path)
        if summary and wearer != "each":
            return Counter(summary.cutoffs_by_split)
        for each in (_planned_labels(summary) if summary else self._stored_labels()).values():
            times = len(castings("", each.speech, each.cutoffs, each.wearer, wearer)) if wearer == "each" else 1
            counts[each.split] += times * each.cutoffs
        return counts

    def _stored_labels(self) -> dict[str, Labels]:
        recordings = egocache.open_cache(self.path).recordings.items()
        return {
            name: Labels(each.split, each.group, each.cutoffs, each.wearer, tuple(each.speech()))
            for name, each in recordings
            if each.labelled and each.is_finished()
        }


def _planned_labels(summary: egocache.Summary) -> dict[str, Labels]:
    labels = summary.labels.items()
    return {
        name: Labels(each.split, each.group, each.cutoffs, each.wearer, tuple(each.speech)) for name, each in labels
    }


def extract_together(
    inputs: Inputs, wanted: Sequence[tuple[StudyCache, Iterable[str]]], execution: egocache.Execution, dry_run: bool
) -> dict[Path, egocache.Summary]:
    """Extract these streams of these caches. Those with the same boxes share their decoding and their models."""
    summaries: dict[Path, egocache.Summary] = {}
    kinds = [each.boxes or inputs.boxes for each, _ in wanted]
    # Detection goes first, since it may need a download that fails.
    for kind in sorted(dict.fromkeys(kinds), key=lambda kind: kind != DETECT):
        own = replace(inputs, boxes=kind, face_model=inputs.face_model if kind == DETECT else None)
        alike = [pair for pair, its in zip(wanted, kinds, strict=True) if its == kind]
        summaries |= _extract_alike(own, alike, execution, dry_run)
    return summaries


def _extract_alike(
    inputs: Inputs, wanted: Sequence[tuple[StudyCache, Iterable[str]]], execution: egocache.Execution, dry_run: bool
) -> dict[Path, egocache.Summary]:
    settings, paths = [replace(each.settings, streams=sorted(own)) for each, own in wanted], [c.path for c, _ in wanted]
    summaries = egocache.extract(inputs, settings, paths, execution=execution, dry_run=dry_run)
    if summaries[0].faults:
        causes = (f"  {name}: {cause}" for name, cause in summaries[0].faults.items())
        raise EgocacheError("\n".join(["a study needs every recording; fix or remove these:", *causes]))
    return dict(zip(paths, summaries, strict=True))


class CachePlanner:
    def __init__(self, folder: Path, inputs: Inputs, weights: Mapping[str, str | Path], arms: Iterable[Arm]) -> None:
        self._folder, self._inputs, self._weights, self.name = folder, inputs, weights, inputs.name
        self._labels_only = not any(arm.settings.arrays for arm in arms)
        self.caches: dict[Path, StudyCache] = {}

    def provide(self, arm: Arm) -> CachePaths:
        """Add the arm's streams to `caches`, and give the paths that it will read."""
        if self._labels_only:
            path = self._folder / f"{self.name}-labels"
            self.caches.setdefault(path, StudyCache(path, egocache.Settings(labels_only=True)))
            return CachePaths(path)
        # Beside arms that read features, a rule must score the same recordings, so it takes the cheapest stream.
        arrays = (*arm.settings.arrays, *arrays_for(arm.counterfactual)) or ("audio",)
        streams, boxes = [STREAM_OF[array] for array in arrays], arm.features.get("boxes", self._inputs.boxes)
        replace(self._inputs, boxes=boxes)  # refuses a kind that doesn't exist
        # Only `people` depends on the boxes, but a head reads `visual` from the same cache.
        apart = {"visual", "people"} if "people" in streams and boxes != self._inputs.boxes else ()
        paths = {stream: self._enter(stream, arm, boxes if stream in apart else None) for stream in streams}
        main = next(iter(paths.values()))
        audio, visual = paths.get("audio"), paths.get("visual") or paths.get("people")
        return CachePaths(main, None if audio == main else audio, None if visual == main else visual)

    def _enter(self, stream: str, arm: Arm, boxes: str | None) -> Path:
        keys: dict[str, Any] = {**arm.features, "layers": max(arm.settings.layers or 0, egocache.Settings.layers)}
        sense = "visual" if stream == "people" else stream
        backbone = keys.get(f"{sense}_backbone") or keys.get("backbone", DEFAULT_BACKBONE)
        encoder = keys.get(f"{sense}_encoder")
        # Only the settings that decide this stream go into its cache, and so into the cache's name.
        own = {key: keys[key] for key in STREAM_SETTINGS[stream] if key in keys}
        model: dict[str, Any] = {"backbone": backbone, "weights": self._weights.get(backbone)}
        if encoder:
            model = {f"{sense}_encoder": encoder, "weights": self._weights.get(encoder)}
        settings = egocache.Settings(**model, **own)
        suffix = egocache.cache_suffix(settings) + f"-boxes-{boxes}" * bool(boxes)
        path = self._folder / f"{self.name}-{_label(encoder or backbone)}{suffix}"
        if names_code(encoder):
            path = _folder_for(load_code(encoder), path)
        settings = replace(settings, dtype=None if encoder else keys.get("dtype") or _dtype_of(path))
        self.caches.setdefault(path, StudyCache(path, settings, boxes=boxes)).streams.add(stream)
        return path


class GivenCache:
    """Stands in for the planner where every arm reads one cache that exists."""

    def __init__(self, path: Path) -> None:
        self._cache, self.name = egocache.open_cache(path), path.resolve().name
        self.caches = {path: StudyCache(path, None, set(self._cache.streams))}

    def provide(self, arm: Arm) -> CachePaths:
        """An arm that says how its features are made must agree with the cache, or its name would mislead."""
        for name in {STREAM_OF[array] for array in arm.settings.arrays} & self._cache.streams.keys():
            stream, sense = self._cache.streams[name], "visual" if name == "people" else name
            deciding = (*STREAM_SETTINGS[name], *["boxes"] * (name == "people"))
            asked = {key: value for key, value in arm.features.items() if key in deciding}
            models = (arm.features.get(key) for key in (f"{sense}_encoder", f"{sense}_backbone", "backbone"))
            model = next(filter(None, models), None)
            if names_code(model):
                self._require_made_by(stream, load_code(model))
            elif model:
                asked["model"] = model
            for key, wanted in asked.items():
                if (found := {**stream.settings, "model": stream.backbone}.get(key)) != wanted:
                    raise EgocacheError(
                        f"asks for the {key} {wanted!r}, and the {name} stream of {self._cache.path} has {found!r}. "
                        "With --features, leave such keys out of the recipe"
                    )
        return CachePaths(next(iter(self.caches)))

    def _require_made_by(self, stream: egocache.Stream, code: egocache.Code) -> None:
        if not egocache.made_by(stream, code):
            raise EgocacheError(
                f"asks for the code {code.name}, and the {stream.name} stream of {self._cache.path} was not made by "
                "that function as it is now. With --features, leave such keys out of the recipe"
            )
        if stream.behaviour is None:
            log.warning(f"{self._cache.path}: keeps no record of its function, which is taken to be {code.name}")


def _folder_for(code: egocache.Code, first: Path) -> Path:
    """A function that keeps its source but behaves differently, as after retraining, gets the next free number."""
    path = first
    number = 1
    while (path / "cache.json").exists():
        if all(egocache.made_by(stream, code) for stream in egocache.open_cache(path).streams.values()):
            break
        number += 1
        path = first.with_name(f"{first.name}-{number}")
    return path


def _label(model: Any) -> str:
    """A model's part of a folder's name. Edited source gets another folder, so its old features are never read."""
    if names_code(model):
        return f"{(code := load_code(model)).name.rpartition(':')[2]}-{code.sha256[:8]}"
    return "-".join([*re.findall(r"\w+", model)[-4:], short_hash(model)]) if ":" in model else model


def _dtype_of(path: Path) -> str | None:
    """The dtype of an existing cache. One that was begun on a GPU goes on in bfloat16 on a CPU."""
    streams = egocache.open_cache(path).streams.values() if (path / "cache.json").exists() else ()
    return next((stream.settings["dtype"] for stream in streams), None)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]

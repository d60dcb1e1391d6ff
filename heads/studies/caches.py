"""Which cache holds each arm's streams. A cache is named for what decides them, so arms and studies share it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import egocache
from egocache import EgocacheError, Inputs
from heads.corpus import STREAM_OF, Features
from heads.settings import FUSIONS
from heads.studies.recipe import Arm

DEFAULT_BACKBONE = "qwen3b"
DECIDED_BY = {
    "global": ("refresh", "context", "layers", "frame_tokens", "query"),
    "audio": (),
    "visual": ("frame_tokens",),
    "people": ("frame_tokens",),
}


@dataclass
class Extraction:
    path: Path
    settings: egocache.Settings
    streams: set[str] = field(default_factory=set)

    def missing(self) -> list[str]:
        """The streams that are absent or unfinished."""
        if not (self.path / "cache.json").exists():
            return sorted(self.streams)
        cache = egocache.open_cache(self.path)
        for name in self.streams & cache.streams.keys():
            stored = {**cache.streams[name].settings, "backbone": cache.streams[name].backbone}
            for key in ("backbone", "dtype", *DECIDED_BY[name]):
                if (found := stored.get(key)) != (wanted := getattr(self.settings, key)):
                    raise EgocacheError(f"{self.path}: has {key} {found!r}, not {wanted!r}; choose other --caches")
        return sorted(name for name in self.streams if name not in cache.streams or cache.unfinished([name]))

    def run(
        self, inputs: Inputs, streams: Iterable[str], execution: egocache.Execution, dry_run: bool
    ) -> egocache.Summary:
        settings = replace(self.settings, streams=sorted(streams))
        try:
            summary = egocache.extract(inputs, settings, self.path, execution=execution, dry_run=dry_run)
        except EgocacheError as error:
            raise EgocacheError(str(error).replace("another --out", "other --caches")) from None
        if summary.faults:
            causes = (f"  {name}: {cause}" for name, cause in summary.faults.items())
            raise EgocacheError("\n".join(["a study needs every recording; mend or take out these:", *causes]))
        return summary


class Caches:
    def __init__(self, folder: Path, inputs: Inputs, weights: Mapping[str, str | Path]) -> None:
        self._folder, self._weights, self._prefix = folder, weights, name_of(inputs)
        self.extractions: dict[Path, Extraction] = {}

    def provide(self, arm: Arm) -> Features:
        """Enter the arm's streams among the extractions."""
        paths = {stream: self._enter(stream, arm) for stream in map(STREAM_OF.__getitem__, arrays_of(arm))}
        main = next(iter(paths.values()))
        lent = paths.get("audio"), paths.get("visual") or paths.get("people")
        return Features(main, *(None if path == main else path for path in lent))

    def _enter(self, stream: str, arm: Arm) -> Path:
        keys: dict[str, Any] = {**arm.features, "layers": max(arm.settings.layers or 0, egocache.Settings.layers)}
        backbone = (stream == "audio" and keys.get("audio_backbone")) or keys.get("backbone", DEFAULT_BACKBONE)
        own = {key: keys[key] for key in DECIDED_BY[stream] if key in keys}
        own = {key: value for key, value in own.items() if value != getattr(egocache.Settings, key)}
        settings = egocache.Settings(backbone=backbone, weights=self._weights.get(backbone), **own)
        marks = (f"{key}-{short_hash(value) if key == 'query' else value}" for key, value in own.items())
        path = self._folder / "-".join([self._prefix, backbone, *marks]).replace("frame_tokens", "tokens")
        settings = replace(settings, dtype=keys.get("dtype") or _dtype_of(path))
        self.extractions.setdefault(path, Extraction(path, settings)).streams.add(stream)
        return path


def _dtype_of(path: Path) -> str | None:
    """A cache from a GPU goes on in bfloat16 on a CPU."""
    streams = egocache.open_cache(path).streams.values() if (path / "cache.json").exists() else ()
    return next((stream.settings["dtype"] for stream in streams), None)


def arrays_of(arm: Arm) -> tuple[str, ...]:
    return FUSIONS[arm.settings.fusion].arrays


def name_of(inputs: Inputs) -> str:
    """As `egocache extract` names its caches."""
    path = Path(str(inputs.manifest)).resolve()
    return inputs.dataset or (path.parent.name if path.stem.casefold() == "manifest" else path.stem)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]

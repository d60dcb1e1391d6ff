"""Groups the work for several caches into passes. A pass decodes the media once, and runs each of its models once."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from egocache.backbones import FUNCTION, HUB
from egocache.errors import EgocacheError
from egocache.features.placement import BATCH_SIZES
from egocache.own_code.loading import Code
from egocache.settings import Settings, by_model, release_of
from egocache.store.format import STREAMS

if TYPE_CHECKING:
    from egocache.backbones.interface import Weights

SHARED = ("context", "refresh", "layers", "streams")  # settings that differ only in these can share a loaded model
# With several `global` streams, the windows that straddle two batches are partly computed twice. So a batch is made
# this many times as long, up to a shard. The towers have the memory for that, and the language model takes it in parts.
LONGER_BATCH = 2.5


@dataclass(frozen=True)
class Output:
    """What one model adds to one cache."""

    root: Path
    settings: Settings  # of that model alone
    all_streams: Sequence[str]  # that the command makes in this cache, with any model


@dataclass(frozen=True)
class ModelWork:
    """One model, and everything that it is run for."""

    settings: Settings  # which cover those of every output
    checkpoint: "Weights"
    outputs: Sequence[Output]

    @property
    def split(self) -> float:
        return LONGER_BATCH if sum("global" in each.settings.streams for each in self.outputs) > 1 else 1

    def batch(self, alone: int) -> int:
        """The blocks in a batch, given the number that would suit one output alone."""
        return next(size for size in BATCH_SIZES if size <= alone * self.split)


Planned = TypeVar("Planned", Output, ModelWork)  # before any weights are opened, an output stands for its model


def outputs_of(caches: Mapping[Path, Settings]) -> list[Output]:
    return [Output(root, part, own.streams) for root, own in caches.items() for part in by_model(own)]


def group_by_model(outputs: Iterable[Output]) -> list[list[Output]]:
    groups: dict[object, list[Output]] = {}
    for each in outputs:
        key = tuple(getattr(each.settings, field.name) for field in fields(Settings) if field.name not in SHARED)
        groups.setdefault(key, []).append(each)
    return list(groups.values())


def covering(outputs: Sequence[Output]) -> Settings:
    """The settings to load, place and audit their model with: every stream, the longest context, the most layers."""
    own = [each.settings for each in outputs]
    streams = [name for name in STREAMS if any(name in each.streams for each in own)]
    longest = max(own, key=lambda each: ("global" in each.streams, each.context))
    return replace(longest, streams=streams, layers=max(each.layers for each in own))


def plan_passes(models: Iterable[Planned]) -> list[list[Planned]]:
    """The local encoders join the first backbone. Two backbones might not fit on the device together."""
    passes, riding = [], []
    for each in models:
        # A custom visual encoder gets frames at full size, so it can't take a backbone's batches.
        is_large = each.settings.visual_encoder and release_of(each.settings).architecture.name in (FUNCTION, HUB)
        if each.settings.backbone or is_large:
            passes.append([each])
        else:
            riding.append(each)
    if host := next((own for own in passes if own[0].settings.backbone), None):
        host += riding
    elif riding:
        passes.insert(0, riding)
    return passes


def number_passes(caches: Mapping[Path, Settings]) -> dict[Path, dict[str, int]]:
    """For each cache, which pass makes each of its streams. The first pass is 0."""
    groups = group_by_model(outputs_of(caches))
    numbers: dict[Path, dict[str, int]] = {root: {} for root in caches}
    for number, models in enumerate(plan_passes(group[0] for group in groups)):
        for each in (each for group in groups if group[0] in models for each in group):
            numbers[each.root] |= dict.fromkeys(each.settings.streams, number)
    return numbers


def require_sendable(settings: Settings) -> None:
    """A worker is a new process, and can only run a function that it can import."""
    for code in (each for each in (settings.audio_encoder, settings.visual_encoder) if isinstance(each, Code)):
        if not callable(function := code.origin):  # it was named by text
            continue
        module = sys.modules.get(function.__module__)
        if not hasattr(module, "__file__") or getattr(module, function.__name__, None) is not function:
            raise EgocacheError(
                f"{code.name}: can't be sent to several devices, since it is a lambda, or is defined in a notebook or "
                "inside another function. Define it at the top level of a file, or use one device"
            )

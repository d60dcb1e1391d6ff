"""Groups the work for several caches into passes. A pass decodes the media once, and runs each of its models once."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from egocache.backbones.choice import release_of
from egocache.backbones.interface import Weights
from egocache.errors import EgocacheError
from egocache.features.placement import BATCH_SIZES
from egocache.own_code.loading import Code
from egocache.settings import Settings, by_model
from egocache.store.format import STREAMS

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
class PlannedModel:
    """One model, and everything that it is run for."""

    settings: Settings  # to load, place and audit it with. They cover those of every output.
    outputs: Sequence[Output]

    @property
    def refreshes(self) -> list[str]:
        """The policies to audit it with."""
        run = {output.settings.refresh for output in self.outputs if "global" in output.settings.streams}
        return sorted({self.settings.refresh, *run})


@dataclass(frozen=True)
class ModelWork(PlannedModel):
    """A planned model whose weights have been opened."""

    checkpoint: Weights

    @property
    def split(self) -> float:
        global_streams = sum("global" in output.settings.streams for output in self.outputs)
        return LONGER_BATCH if global_streams > 1 else 1

    def batch(self, alone: int) -> int:
        """The blocks in a batch, given the number that would suit one output alone."""
        return next(size for size in BATCH_SIZES if size <= alone * self.split)


Pass = list[PlannedModel]  # the first model sets the batch


def plan_passes(caches: Mapping[Path, Settings]) -> list[Pass]:
    """The small encoders join the first backbone. Two backbones might not fit on the device together."""
    passes: list[Pass] = []
    riders: Pass = []
    for model in _group_by_model(caches):
        if _leads_a_pass(model.settings):
            passes.append([model])
        else:
            riders.append(model)
    with_backbone = [models for models in passes if models[0].settings.backbone]
    if with_backbone:
        with_backbone[0].extend(riders)
    elif riders:
        passes.insert(0, riders)
    return passes


def _leads_a_pass(settings: Settings) -> bool:
    architecture = release_of(settings).architecture
    # A custom visual encoder gets frames at full size, so it can't take a backbone's batches.
    is_large = settings.visual_encoder and architecture.is_measured
    # An encoder with state resumes from a recording's start, where no other model or picture should have to follow it.
    return bool(settings.backbone or is_large or architecture.has_state)


def _group_by_model(caches: Mapping[Path, Settings]) -> list[PlannedModel]:
    deciding = [field.name for field in fields(Settings) if field.name not in SHARED]
    groups: dict[object, list[Output]] = {}
    for root, settings in caches.items():
        for part in by_model(settings):
            key = tuple(getattr(part, name) for name in deciding)
            groups.setdefault(key, []).append(Output(root, part, settings.streams))
    return [PlannedModel(_covering(outputs), outputs) for outputs in groups.values()]


def _covering(outputs: Sequence[Output]) -> Settings:
    """Settings with every stream, the longest context and the most layers of these outputs."""
    parts = [output.settings for output in outputs]
    streams = [name for name in STREAMS if any(name in part.streams for part in parts)]
    longest = max(parts, key=lambda part: ("global" in part.streams, part.context))
    return replace(longest, streams=streams, layers=max(part.layers for part in parts))


def pass_numbers(passes: Sequence[Pass], root: Path) -> dict[str, int]:
    """Which pass makes each stream of one cache. The first pass is 0."""
    numbers: dict[str, int] = {}
    for number, models in enumerate(passes):
        for model in models:
            for output in model.outputs:
                if output.root == root:
                    numbers |= dict.fromkeys(output.settings.streams, number)
    return numbers


def require_sendable(settings: Settings) -> None:
    """A worker is a new process, and can only run a function that it can import."""
    for code in (settings.audio_encoder, settings.visual_encoder):
        if not isinstance(code, Code) or not callable(code.origin):  # a worker can load what was named by text
            continue
        function = code.origin
        module = sys.modules.get(function.__module__)
        if not hasattr(module, "__file__") or getattr(module, function.__name__, None) is not function:
            raise EgocacheError(
                f"{code.name}: can't be sent to several devices, since it is a lambda, or is defined in a notebook or "
                "inside another function. Define it at the top level of a file, or use one device"
            )

"""Which caches an extraction writes: each one's folder, and its settings with nothing left open."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from egocache.channels import count_channels, no_mean_for_sides
from egocache.datasets import Inputs
from egocache.errors import EgocacheError
from egocache.extraction.names import cache_name
from egocache.recordings import Dataset
from egocache.settings import (
    NAMED,
    Settings,
    by_model,
    cache_suffix,
    hears_sides,
    with_code_loaded,
    with_models_pinned,
)
from egocache.store.destination import begun_streams, streams_at
from egocache.terminal.wording import counted

MAX_CACHES = 256
Out = str | Path | None
Caches = dict[Path, Settings]  # by folder


def check_folders(settings: Sequence[Settings], out: Out | Sequence[Out]) -> None:
    """The checks that need neither the inputs nor a model."""
    if not 1 <= len(settings) <= MAX_CACHES:
        raise EgocacheError(f"give 1 to {MAX_CACHES} settings to extract, and not {len(settings)}")
    if out is None or isinstance(out, str | Path):
        out = [out]
    elif len(out) != len(settings):
        given = counted(len(settings), "setting")
        raise EgocacheError(f"there are {given}, so give as many folders, and not {len(out)}")
    for folder in out:
        if re.match(r"\w\w+:/", str(folder)):
            raise EgocacheError(f"{folder}: is a URL. Extract to a folder, and then `egocache copy` the folder there")


def check_local_weights(settings: Sequence[Settings]) -> None:
    """A wrong --weights is reported before the inputs are read, unless checking it would load transformers."""
    for given in settings:
        if given.weights is not None and not given.has_custom_encoder and not given.query:
            from egocache.backbones.weights.headers import width_and_depth  # it imports PyTorch

            for part in by_model(given):
                width_and_depth(part)


def name_caches(inputs: Inputs, settings: Sequence[Settings], out: Out | Sequence[Out]) -> Caches:
    """Each cache's folder and settings, with every function imported and every `hf:` model pinned to a commit."""
    if out is None or isinstance(out, str | Path):
        out = _folders_that_start_with(out, inputs, settings)
    named = []
    for given, folder in zip(settings, out, strict=True):
        loaded = with_code_loaded(given)
        root = _folder(inputs, loaded, folder)
        named.append((root, with_models_pinned(loaded, streams_at(root))))
    for root, count in Counter(root.resolve() for root, _ in named).items():
        if count > 1:
            raise EgocacheError(f"{root}: two of the settings would go into this one cache; give each its own folder")
    return dict(named)


def with_dtype(caches: Caches, default: str | None) -> Caches:
    """Unless a dtype was asked for, a cache goes on in the one that it was begun in."""
    settled = dict(caches)
    for root, settings in caches.items():
        if settings.backbone and not settings.dtype:
            begun = begun_streams(root, settings.backbone, settings.streams)
            stored = begun[0].settings.get("dtype") if begun else None
            settled[root] = replace(settings, dtype=stored or default)
    return settled


def with_channel_count(caches: Caches, dataset: Dataset) -> Caches:
    return {root: replace(settings, channels=_channels_for(settings, dataset)) for root, settings in caches.items()}


def _channels_for(settings: Settings, dataset: Dataset) -> int:
    if not hears_sides(settings):
        return dataset.channel_count
    for recording in dataset.recordings:
        for source in recording.audio:
            if recording.channel is None and source.channels > 1:
                raise no_mean_for_sides(source.path, source.channels)
    return dataset.channel_count if settings.backbone else dataset.sides


def _folder(inputs: Inputs, settings: Settings, out: Out) -> Path:
    """Several channels make an encoder's stream another one, so it gets a folder beside that of one channel."""
    is_wider = settings.audio_encoder and count_channels(inputs.channel) > 1 and not hears_sides(settings)
    name = cache_name(inputs.name, settings, fields=(), channel=inputs.channel if is_wider else None)
    return Path(out or Path("caches", name))


def _folders_that_start_with(start: Out, inputs: Inputs, settings: Sequence[Settings]) -> list[str]:
    """Each name ends in the settings that tell its cache from the others."""
    varying = [name for name in NAMED if len({getattr(given, name) for given in settings}) > 1]
    return [f"{_folder(inputs, given, start)}{cache_suffix(given, varying)}" for given in settings]

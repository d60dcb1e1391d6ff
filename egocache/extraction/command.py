"""The `egocache extract` command that a cache keeps.

It is spelled out from the inputs and settings, so a Python call, a study and every shard of a job give the same one.
"""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from egocache.backbones.choice import name_of
from egocache.channels import as_typed
from egocache.datasets import Inputs
from egocache.extraction.caches import Caches
from egocache.recordings import Dataset
from egocache.settings import ENCODER_FIELDS, NAMED, Settings
from egocache.terminal.private_paths import without_private_folders
from egocache.terminal.text import printable
from egocache.terminal.wording import flag


def with_commands(dataset: Dataset, inputs: Inputs, caches: Caches) -> Dataset:
    return replace(dataset, commands={root: command_for(inputs, settings) for root, settings in caches.items()})


def command_for(inputs: Inputs, settings: Settings) -> str:
    words = ["egocache", "extract"]
    for name, value in (*_of_inputs(inputs), *_of_settings(settings)):
        if value:
            words += [flag(name), printable(str(value))]
    if settings.labels_only:
        words.append("--labels-only")
    return shlex.join(words)


def _of_inputs(inputs: Inputs) -> Iterator[tuple[str, object]]:
    yield "dataset", inputs.dataset
    for name in ("root", "manifest", "face_model"):
        yield name, _path(getattr(inputs, name))
    if inputs.recordings is not None:
        yield "manifest", "(rows that were given in Python)"
    yield "boxes", inputs.boxes
    yield "channel", as_typed(inputs.channel)


def _of_settings(settings: Settings) -> Iterator[tuple[str, object]]:
    yield "backbone", settings.backbone
    for name in ENCODER_FIELDS:
        encoder = getattr(settings, name)
        if encoder is not None:
            yield name, name_of(encoder)
    for name in ("weights", "adapter"):
        yield name, _path(getattr(settings, name))
    yield "streams", ",".join(settings.streams)
    for name in (*NAMED, "dtype"):
        if getattr(settings, name) != getattr(Settings, name):
            yield name, getattr(settings, name)


def _path(path: object) -> str | None:
    return None if path is None else without_private_folders(str(path))

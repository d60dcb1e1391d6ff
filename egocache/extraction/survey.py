"""Checks each cache's settings against the recordings, the weights and what its folder holds. It writes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from egocache.backbones.choice import model_of
from egocache.backbones.function import Function
from egocache.backbones.interface import Weights, open_weights
from egocache.backbones.weights.headers import width_and_depth
from egocache.errors import EgocacheError, log
from egocache.extraction.same_function import require_same_function
from egocache.extraction.signals import signal_streams
from egocache.extraction.summary import CacheSurvey, free_space
from egocache.features.identity import layouts, stream_settings
from egocache.recordings import Dataset, Recording
from egocache.settings import Settings, by_model, stream_width
from egocache.store.destination import check_destination, outdated_recordings
from egocache.store.format import CACHE_FILE, ArrayLayout

ASSUMED_TRACKS = 16  # for the size of a recording whose faces are still to be detected


@dataclass(frozen=True)
class SurveyedModel:
    settings: Settings  # of this model alone
    width: int
    streams: Mapping[str, Mapping[str, Any]]  # the settings that each of its streams will store
    encoder: Weights | None  # only a model whose width no table gives is opened


def survey_caches(dataset: Dataset, caches: Mapping[Path, Settings]) -> list[CacheSurvey]:
    return [_survey(dataset, settings, root) for root, settings in caches.items()]


def warn_of_a_full_disk(surveys: Sequence[CacheSurvey]) -> None:
    needed = sum(survey.size for survey in surveys if not (survey.root / CACHE_FILE).exists())
    first = surveys[0].root
    free = free_space(first)
    if needed > free:
        log.warning(f"{first}: the new features need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def _survey(dataset: Dataset, settings: Settings, root: Path) -> CacheSurvey:
    parts = by_model(settings)
    widths = [_listed_width(part) for part in parts]  # all of these, before any model is opened
    models = [_survey_model(dataset, part, width) for part, width in zip(parts, widths, strict=True)]
    check_destination(root, dataset, {name: stored for model in models for name, stored in model.streams.items()})
    outdated = outdated_recordings(root, dataset)
    for model in models:
        if model.encoder and model.encoder.behaviour:
            require_same_function(root, dataset, model.settings, cast(Function, model.encoder), outdated)
    # The width of the stream that comes from tables, if it is asked for.
    tabled = {name: stream.width for name, stream in signal_streams(dataset, settings.streams).items()}
    return CacheSurvey(
        root,
        outdated,
        size=sum(_size_of(recording, models, tabled) for recording in dataset.recordings),
        widths={name: model.width for model in models for name in model.settings.streams} | tabled,
    )


def _listed_width(settings: Settings) -> int:
    """The width in the table or in the weights' headers. It is 0 for a model that has to be tried."""
    width, depth = width_and_depth(settings)
    if settings.backbone and not 1 <= settings.layers <= depth:
        raise EgocacheError(f"--layers {settings.layers}: give a number from 1 to the model's {depth}")
    return width


def _survey_model(dataset: Dataset, settings: Settings, listed_width: int) -> SurveyedModel:
    if listed_width or not dataset.recordings:
        return SurveyedModel(
            settings, stream_width(settings, listed_width), stream_settings(settings, dataset, None), None
        )
    encoder = open_weights(settings, [recording.picture for recording in dataset.recordings])
    width = stream_width(settings, encoder.width)
    return SurveyedModel(settings, width, stream_settings(settings, dataset, encoder.recipe), encoder)


def _size_of(recording: Recording, models: Sequence[SurveyedModel], tabled: Mapping[str, int]) -> int:
    """The bytes of one recording's arrays. Those that several streams share count once."""
    if recording.annotations.awaits_tracks:
        recording = replace(recording, annotations=replace(recording.annotations, tracks=ASSUMED_TRACKS))
    arrays: dict[str, ArrayLayout] = {}
    for model in models:
        grid = model.encoder.grid(recording.picture) if model.encoder and recording.picture else None
        for name, stored in model.streams.items():
            arrays |= layouts(name, model_of(model.settings), stored, model.width, recording, grid)
    for name, width in tabled.items():
        arrays |= layouts(name, "", {}, width, recording)
    return sum(layout.bytes for layout in arrays.values())

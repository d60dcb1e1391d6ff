"""Plans and runs the extractions that give a run's streams for one file."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import egocache
from egocache import CachedRecording, EgocacheError, Inputs, LiveSource, Settings, settings_for
from egocache.constants import SIGNALS
from heads.batches.joining import JoinedRecording
from heads.labels.targets import CLASSES, HORIZONS
from heads.live.agent import Agent, StreamSet
from heads.live.hearing import Hearing
from heads.live.seeing import Seeing
from heads.runs.weights import require_same_streams
from heads.settings import Execution, for_the_backbone


class Media(NamedTuple):
    """The files to forecast on."""

    main: Path  # a video, or sound alone
    audio: Path | None  # in place of the video's own sound
    boxes: Path | None
    rotate: int | None = None
    signals: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.main, self.audio, self.boxes, self.signals) if path]

    @property
    def id(self) -> str:
        """The recording's id, which is also the film's heading. Not every file's name could be an id."""
        return re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFKC", self.main.stem))[:50]


class Pass(NamedTuple):
    """One cache, for those streams of one set that hear the same channel."""

    suffix: str  # of the set
    inputs: Inputs
    parts: list[Settings]  # one for each model


def open_media(media: Media, hearing: Hearing, rotate: Callable[[], int | None]) -> tuple[LiveSource, LiveSource]:
    """The source of its picture, if it has one, and that of its sound."""
    source = LiveSource(media.main, choose=_first_track if media.audio else hearing.choose, rotate=rotate)
    if source.picture is None and (media.audio or media.boxes):
        raise EgocacheError(f"{media.main}: has no video for --audio or --boxes to go with")
    sound = LiveSource(media.audio, choose=hearing.choose) if media.audio else source
    return source, sound


def _first_track(tracks: Sequence[int]) -> tuple[int | None, None]:
    """For a video whose own sound is not used, so that it draws no notice."""
    track = 1 if tracks else None
    return track, None


def plan_passes(
    sets: Mapping[str, StreamSet], media: Media, sound: LiveSource, hearing: Hearing, seeing: Seeing
) -> list[Pass]:
    row = _manifest_row(media, sound, seeing)
    channel_of = hearing.channels_among(sound.channels)
    passes = []
    for suffix, stream_set in sets.items():
        settings = settings_for(stream_set.streams, **stream_set.options)
        for number, names in enumerate(stream_set.by_channel(suffix, hearing)):
            boxes = seeing.boxes_of(suffix) if number == 0 else "none"  # the first group has the streams that see
            box_cells = {"boxes_by": seeing.tracker_of(suffix)} if boxes == "given" else {"boxes": None}
            signals = stream_set.streams[SIGNALS] if SIGNALS in names else None
            inputs = Inputs(
                recordings=[{**row, **box_cells, "signals": signals and media.signals}],
                signal_columns=signals.columns if signals else None,
                channel=channel_of.get(names[0] + suffix),
                boxes="detect" if boxes == "detected" else None,
                face_model=seeing.face_model if boxes == "detected" else None,
            )
            passes.append(Pass(suffix, inputs, _only(names, settings)))
    return passes


def _manifest_row(media: Media, sound: LiveSource, seeing: Seeing) -> dict[str, Any]:
    row: dict[str, Any] = {"id": media.id}
    if seeing.picture:
        row |= {"video": media.main, "audio": media.audio, "boxes": media.boxes, "rotate": media.rotate}
    else:
        row["audio"] = media.main
    row["track"] = sound.track
    row["banner"] = "easycom" if seeing.cut_banner else None
    return row


def _only(streams: Sequence[str], parts: Sequence[Settings]) -> list[Settings]:
    """Each model's settings, cut down to these streams."""
    kept = []
    for part in parts:
        names = [name for name in part.streams if name in streams]
        if names:
            kept.append(replace(part, streams=names, adapter=part.adapter if "global" in names else None))
    return kept


def cache_of_pass(scratch: Path, number: int) -> Path:
    return scratch / str(number)


def extract_passes(
    agent: Agent, passes: Sequence[Pass], name: str, scratch: Path, execution: Execution
) -> JoinedRecording:
    """The recording `name` with all the arrays that the head reads, and no labels."""
    # These weights were already audited when the run's features were extracted.
    extracting = for_the_backbone(replace(execution, audit=False))
    sources: dict[str, CachedRecording] = {}
    for number, (suffix, inputs, parts) in enumerate(passes):
        folder = cache_of_pass(scratch, number)
        for part in parts:
            faults = egocache.extract(inputs, part, folder, execution=extracting).faults
            if faults:
                raise EgocacheError(faults[name])
        cache = egocache.open_cache(folder)
        streams = {key + suffix: stream for key, stream in cache.streams.items()}
        weights = next((part.weights for part in parts if part.weights), "the model")
        if not agent.reads_only_voices:  # whose stream was checked when it was chosen
            require_same_streams(agent.run, streams, weights, quietly=True)
        recording = cache.recordings[name]
        for array in recording.arrays:
            if array + suffix in agent.settings.sources:
                sources[array + suffix] = recording
    no_targets = np.zeros((recording.cutoffs, HORIZONS, len(CLASSES)), bool)
    return JoinedRecording(name, recording, no_targets, sources)

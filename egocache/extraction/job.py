"""An extraction from start to end: check everything, and then run it.

The checks import torch only where they must try a GPU or a model, so a dry run or a mistake is answered quickly.
"""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, overload

from egocache import plan
from egocache.backbones.names import PINNED, HubName, names_hub_model
from egocache.backbones.weights.headers import width_and_depth
from egocache.backbones.weights.hub import resolve_revision
from egocache.backbones.weights.lora import Adapter
from egocache.datasets import Inputs, read_dataset
from egocache.datasets.overview import overview
from egocache.errors import EgocacheError, log
from egocache.extraction.passes import covering, group_by_model, number_passes, outputs_of, require_sendable
from egocache.features.detected import check_detector, detect_tracks, with_known_tracks
from egocache.features.identity import layouts, stream_settings
from egocache.features.placement import place
from egocache.hardware import default_dtype, device_names
from egocache.own_code.loading import load_code, names_code
from egocache.recordings import Dataset, Speech
from egocache.settings import ENCODER_FIELDS, NAMED, Execution, Settings, by_model, cache_suffix, model_of, release_of
from egocache.store.destination import begun_streams, check_destination, outdated_recordings, streams_at
from egocache.store.format import CACHE_FILE, ArrayLayout
from egocache.terminal.wording import counted

if TYPE_CHECKING:
    from egocache.backbones.function import Function
    from egocache.backbones.interface import Weights

MAX_CACHES = 256
ASSUMED_TRACKS = 16  # for the size of a recording whose faces are still to be detected


@dataclass(frozen=True)
class RecordingLabels:
    """The labels that a cache will hold for one recording. They are known before any feature is extracted."""

    split: str
    group: str
    cutoffs: int
    wearer: int | None  # None where nobody wore the device
    speech: Sequence[Speech]
    has_boxes: bool  # or they are still to be detected
    boxes_by: str | None = None  # what detects its tracks, which are then not tied to speakers
    files: Sequence[Path] = ()  # its sound and video files


@dataclass(frozen=True)
class Summary:
    """What an extraction covers, and how it went."""

    cache: Path
    recordings: int
    cutoffs: int
    cutoffs_by_split: Mapping[str, int]
    whole_blocks: int
    size: int  # of the streams' arrays, in bytes
    free_space: int  # on the disk where the cache goes, in bytes
    extracted: int  # cutoffs that went through the model this time
    faults: Mapping[str, str]  # why each failed recording did, by id
    widths: Mapping[str, int] = field(default_factory=dict)  # of each stream's vectors
    setups: Sequence[str] = ()  # a sentence for each model and device: its dtype, kernels and memory
    overview: str = ""  # a table of each recording's speakers, minutes of speech and box coverage
    synthetic: bool = False  # the recordings come from `egocache sample`
    labels: Mapping[str, RecordingLabels] = field(default_factory=dict, repr=False)  # of each labelled recording
    passes: Mapping[str, int] = field(default_factory=dict)  # which pass over the media makes each stream, from 0
    outdated: Mapping[str, str] = field(default_factory=dict)  # why a recording's stored features had to go, by id

    @property
    def hours(self) -> float:
        return self.cutoffs / plan.STEPS_PER_SECOND / 3600


Folder = str | Path | None


@overload
def extract(
    inputs: Inputs, settings: Settings, out: Folder = None, *, execution: Execution | None = None, dry_run: bool = False
) -> Summary: ...


@overload
def extract(
    inputs: Inputs,
    settings: Sequence[Settings],
    out: Folder | Sequence[Folder] = None,
    *,
    execution: Execution | None = None,
    dry_run: bool = False,
) -> list[Summary]: ...


def extract(
    inputs: Inputs, settings: Any, out: Any = None, *, execution: Execution | None = None, dry_run: bool = False
) -> Summary | list[Summary]:
    """Write the cache, or go on with it. A dry run checks the inputs and writes nothing.

    A list of settings gives a cache and a summary for each, and shares the work between them. `out` is then a list of
    folders, or the start of their names.

    A dry run loads and downloads no model either, except a function or an `hf:` model, which it tries on noise.
    A recording whose media is bad doesn't stop the others: look at `Summary.faults`.
    """
    if isinstance(settings, Settings):
        return extract(inputs, [settings], [out], execution=execution, dry_run=dry_run)[0]
    execution = execution or Execution()
    read = reading_once(inputs, settings)
    named = name_caches(inputs, settings, out)
    if any(own.labels_only for own in named.values()):
        return _extract_labels(inputs, named, execution, dry_run)
    devices = device_names(execution.devices)
    caches = {root: with_dtype(own, root, default_dtype(devices)) for root, own in named.items()}
    for own in caches.values() if len(devices) > 1 else ():
        require_sendable(own)
    dataset, summaries = survey_all(inputs, caches, read)
    summaries = {root: replace(summaries[root], passes=own) for root, own in number_passes(caches).items()}
    for outputs in group_by_model(outputs_of(caches)):
        setups = [str(place(covering(outputs), each, execution)) for each in devices]
        for root in dict.fromkeys(each.root for each in outputs):
            summaries[root] = replace(summaries[root], setups=[*summaries[root].setups, *setups])
    if dry_run or not dataset.recordings:
        return list(summaries.values())
    if dataset.tracker:
        dataset = detect_tracks(dataset, inputs, execution)
        summaries = {root: _with_tracks(each, dataset, caches[root]) for root, each in summaries.items()}
        if not dataset.recordings:
            return list(summaries.values())
    for setup in dict.fromkeys(setup for each in summaries.values() for setup in each.setups):
        log.info(setup)
    from egocache.extraction.running import fill_caches

    extracted, faults = fill_caches(dataset, caches, devices, execution)
    return [replace(each, extracted=extracted[root], faults=faults) for root, each in summaries.items()]


def _with_tracks(summary: Summary, dataset: Dataset, settings: Settings) -> Summary:
    """The tracks change the size, and the speakers' numbers."""
    return replace(_survey(lambda: dataset, settings, summary.cache), setups=summary.setups, passes=summary.passes)


def _extract_labels(
    inputs: Inputs, named: Mapping[Path, Settings], execution: Execution, dry_run: bool
) -> list[Summary]:
    (root, settings), *others = named.items()
    if others:
        raise EgocacheError("a cache of features holds the labels too, so extract labels_only in a call of its own")
    if execution.shard != (0, 1):
        raise EgocacheError("--labels-only runs no model and writes every recording, so leave out --shard")
    # A cache that has features gets its labels updated, and goes on with the recordings that have media.
    dataset = _with_known_tracks(read_dataset(inputs, labels_only=not streams_at(root)), inputs, [root])
    summary = _survey(lambda: dataset, settings, root)
    if dataset.tracker and not dry_run:
        dataset = detect_tracks(dataset, inputs, execution)
        summary = _with_tracks(summary, dataset, settings)
    if dry_run or not dataset.recordings:
        return [summary]
    from egocache.extraction.labels_only import write_labels

    return [replace(summary, faults=write_labels(dataset, root, execution.progress))]


def name_caches(inputs: Inputs, settings: Sequence[Settings], out: Folder | Sequence[Folder]) -> dict[Path, Settings]:
    """Each cache's folder, with its settings as `with_encoders` gives them."""
    if not 1 <= len(settings) <= MAX_CACHES:
        raise EgocacheError(f"give 1 to {MAX_CACHES} settings to extract, and not {len(settings)}")
    if out is None or isinstance(out, str | Path):
        varying = [name for name in NAMED if len({getattr(each, name) for each in settings}) > 1]
        starts = (cache_path(inputs, each, out) for each in settings)
        out = [f"{start}{cache_suffix(each, varying)}" for start, each in zip(starts, settings, strict=True)]
    if len(out) != len(settings):
        raise EgocacheError(
            f"there are {counted(len(settings), 'setting')}, so give as many folders, and not {len(out)}"
        )
    named = [with_encoders(inputs, each, folder) for each, folder in zip(settings, out, strict=True)]
    if twice := [root for root, count in Counter(root.resolve() for _, root in named).items() if count > 1]:
        raise EgocacheError(f"{twice[0]}: two of the settings would go into this one cache; give each its own folder")
    return {root: own for own, root in named}


def with_encoders(inputs: Inputs, settings: Settings, out: str | Path | None) -> tuple[Settings, Path]:
    """The settings with each function imported and each `hf:` model pinned to a commit, and the cache's folder."""
    given = {name: getattr(settings, name) for name in ENCODER_FIELDS}
    chosen: dict[str, Any] = {name: load_code(each) if names_code(each) else each for name, each in given.items()}
    root = cache_path(inputs, settings := replace(settings, **chosen), out)
    for part in by_model(settings):
        chosen |= {name: _pinned(part, text, root) for name in chosen if names_hub_model(text := getattr(part, name))}
    return replace(settings, **chosen), root


def _pinned(settings: Settings, text: str, root: Path) -> str:
    """A cache goes on at the commit that it was begun at, even if the model's branch has moved since."""
    if isinstance((named := HubName.parse(text)).place, Path) or settings.weights is not None:
        return str(named)
    sources = (stream.source for stream in begun_streams(root, named.label, settings.streams))
    begun = [each.partition("@")[2] for each in sources if PINNED.fullmatch(each) and not named.revision]
    return str(named._replace(revision=begun[0] if begun else resolve_revision(release_of(settings))))


def cache_path(inputs: Inputs, settings: Settings, out: str | Path | None) -> Path:
    if re.match(r"\w\w+:/", str(out)):
        raise EgocacheError(f"{out}: is a URL. Extract to a folder, and then `egocache copy` the folder there")
    # Of "mine.py:loudness" or "hf:facebook/dinov2-small", the last part is enough.
    models = (re.split("[:/]", model_of(part).replace(":layer=", "-layer"))[-1] for part in by_model(settings))
    name = "-".join([inputs.name, *models, *["labels"] * settings.labels_only])
    if settings.adapter is not None:
        name += f"-{Adapter(Path(settings.adapter)).name}"
    return Path(out or Path("caches", name))


def with_dtype(settings: Settings, root: Path, default: str | None) -> Settings:
    """Unless a dtype was asked for, a cache goes on in the one that it was begun in."""
    if not settings.backbone or settings.dtype:
        return settings
    begun = (stream.settings.get("dtype") for stream in begun_streams(root, settings.backbone, settings.streams))
    return replace(settings, dtype=next(begun, None) or default)


def reading_once(inputs: Inputs, settings: Sequence[Settings]) -> Callable[[], Dataset]:
    """Reading the inputs waits for the quick checks of the settings, but comes before any that is slow."""
    read = cache(partial(read_dataset, inputs))
    encoders = (getattr(each, name) for each in settings for name in ENCODER_FIELDS)
    if any(names_code(each) or names_hub_model(each) for each in encoders) or any(each.query for each in settings):
        read()
    return read


def _with_known_tracks(dataset: Dataset, inputs: Inputs, roots: Sequence[Path]) -> Dataset:
    dataset = with_known_tracks(dataset, inputs, roots)
    check_detector(dataset, inputs)
    return dataset


def survey_all(
    inputs: Inputs, caches: Mapping[Path, Settings], read_inputs: Callable[[], Dataset]
) -> tuple[Dataset, dict[Path, Summary]]:
    read = cache(lambda: _with_known_tracks(read_inputs(), inputs, list(caches)))
    summaries = {root: _survey(read, settings, root) for root, settings in caches.items()}
    needed, first = (
        sum(each.size for root, each in summaries.items() if not (root / CACHE_FILE).exists()),
        next(iter(summaries)),
    )
    if needed > (free := summaries[first].free_space):
        log.warning(f"{first}: the new features need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
    return read(), summaries


def _survey(read: Callable[[], Dataset], settings: Settings, root: Path) -> Summary:
    """Check the recordings, local weights and the destination, without reading a weight of a model in the table."""
    parts, widths = by_model(settings), dict[str, int]()
    for part in parts:
        width, depth = width_and_depth(part)
        if part.backbone and not 1 <= part.layers <= depth:
            raise EgocacheError(f"--layers {part.layers}: give a number from 1 to the model's {depth}")
        widths |= dict.fromkeys(part.streams, width)
    dataset = read()
    pictures = [recording.picture for recording in dataset.recordings]
    custom: dict[str, Weights] = {}
    for part in (part for part in parts if dataset.recordings and not widths[part.streams[0]]):
        custom |= dict.fromkeys(part.streams, _open(part, pictures))
    widths |= {name: encoder.width for name, encoder in custom.items()}
    streams: dict[str, dict[str, Any]] = {}
    for part in parts:
        encoder = custom.get(part.streams[0])
        streams |= stream_settings(part, dataset, encoder.recipe if encoder else None)
    models = {name: model_of(part) for part in parts for name in part.streams}
    check_destination(root, dataset, streams)
    outdated = outdated_recordings(root, dataset)
    for part in parts:
        if (encoder := custom.get(part.streams[0])) and encoder.behaviour:
            from egocache.extraction.same_function import require_same_function

            require_same_function(root, dataset, part, cast("Function", encoder), outdated)

    size, by_split = 0, dict[str, int]()
    for recording in dataset.recordings:
        arrays: dict[str, ArrayLayout] = {}
        if recording.annotations.awaits_tracks:
            recording = replace(recording, annotations=replace(recording.annotations, tracks=ASSUMED_TRACKS))
        for name, own in streams.items():
            grid = custom[name].grid(recording.picture) if name in custom and recording.picture else None
            arrays |= layouts(name, models[name], own, widths[name], recording, grid)
        size += sum(layout.bytes for layout in arrays.values())
        by_split[recording.split] = by_split.get(recording.split, 0) + recording.cutoffs
    free = shutil.disk_usage(next(path for path in (root, *root.absolute().parents) if path.exists())).free
    blocks = sum(recording.cutoffs // plan.BLOCK_STEPS for recording in dataset.recordings)
    cutoffs = sum(by_split.values())
    counts = len(dataset.recordings), cutoffs, by_split, blocks
    table = overview(dataset.recordings)
    labels = {
        each.id: RecordingLabels(
            each.split,
            each.group,
            each.cutoffs,
            marks.wearer,
            marks.speech,
            marks.tracks > 0 or marks.awaits_tracks,
            marks.boxes_by,
            tuple(dict.fromkeys(source.path for source in (*each.audio, *each.video))),
        )
        for each in dataset.recordings
        if (marks := each.annotations).speech is not None
    }
    return Summary(
        root, *counts, size, free, 0, dataset.faults, widths, (), table, dataset.synthetic, labels, {}, outdated
    )


def _open(settings: Settings, pictures: Sequence[tuple[int, int] | None]) -> "Weights":
    from egocache.backbones.interface import open_weights

    return open_weights(settings, pictures)

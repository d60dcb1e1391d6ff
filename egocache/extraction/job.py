"""An extraction from start to end: check everything, fix the streams' ids, then run the workers."""

import re
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from egocache import plan
from egocache.backbones.interface import Weights, open_weights
from egocache.backbones.names import PINNED, HubName, names_hub_model
from egocache.backbones.weights.lora import Adapter
from egocache.backbones.weights.pretrained import resolve_revision
from egocache.datasets import Inputs, read_dataset
from egocache.datasets.overview import overview
from egocache.devices import choose_devices, default_dtype
from egocache.errors import EgocacheError, log
from egocache.extraction.parallel import require_sendable, run_workers, share_out
from egocache.extraction.worker import Assignment
from egocache.features.identity import identify_streams, layouts, stream_settings
from egocache.features.loading import place
from egocache.media.decoders import usable_cores
from egocache.progress import progress_bar
from egocache.recordings import Dataset, Speech
from egocache.settings import ENCODER_FIELDS, Execution, Settings, by_model, model_of, release_of
from egocache.store.destination import begun_streams, check_destination, update_index
from egocache.store.format import ArrayLayout, Stream
from egocache.user_code import load_code, names_code

SECONDS_A_LINE = 60  # a redirected log has no progress bar, and gets a line this often


@dataclass(frozen=True)
class RecordingLabels:
    """The labels that a cache will hold for one recording. They are known before any feature is extracted."""

    split: str
    group: str
    cutoffs: int
    wearer: int
    speech: Sequence[Speech]
    has_boxes: bool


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

    @property
    def hours(self) -> float:
        return self.cutoffs / plan.STEPS_PER_SECOND / 3600


def extract(
    inputs: Inputs,
    settings: Settings,
    out: str | Path | None = None,
    *,
    execution: Execution | None = None,
    dry_run: bool = False,
) -> Summary:
    """Write the cache, or go on with it. A dry run checks the inputs and writes nothing.

    A dry run loads and downloads no model either, except a function or an `hf:` model, which it tries on noise.
    A recording whose media is bad doesn't stop the others: look at `Summary.faults`.
    """
    execution = execution or Execution()
    devices = choose_devices(execution.devices)
    settings, root = with_encoders(inputs, settings, out)
    settings = with_dtype(settings, root, default_dtype(devices))
    if len(devices) > 1:
        require_sendable(settings)
    dataset, summary = survey(inputs, settings, root)
    placements = {model_of(part): [place(part, each, execution) for each in devices] for part in by_model(settings)}
    summary = replace(summary, setups=[str(each) for own in placements.values() for each in own])
    if dry_run or not dataset.recordings:
        return summary
    for setup in summary.setups:
        log.info(setup)
    index, count = execution.shard
    mine = share_out(dataset.recordings, count)[index]
    for part, checkpoint in begin_cache(dataset, settings, summary.cache):
        own = placements[model_of(part)]
        cores = max(1, usable_cores() // len(own))
        assignments = [
            Assignment(root, share, part, execution, checkpoint, each.device, each.batch, cores, settings.streams)
            for each, share in zip(own, share_out(mine, len(own)), strict=True)
            if share
        ]
        title = "extracting" if part.backbone else f"extracting {model_of(part)}"
        extracted, faults = _run_with_progress(assignments, title, execution.progress)
        summary = replace(summary, extracted=max(summary.extracted, extracted), faults={**summary.faults, **faults})
        mine = [recording for recording in mine if recording.id not in faults]
    return summary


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
    name = "-".join([inputs.name, *models])
    if settings.adapter is not None:
        name += f"-{Adapter(Path(settings.adapter)).name}"
    return Path(out or Path("caches", name))


def with_dtype(settings: Settings, root: Path, default: str | None) -> Settings:
    """Unless a dtype was asked for, a cache goes on in the one that it was begun in."""
    if not settings.backbone or settings.dtype:
        return settings
    begun = (stream.settings.get("dtype") for stream in begun_streams(root, settings.backbone, settings.streams))
    return replace(settings, dtype=next(begun, None) or default)


def _run_with_progress(assignments: Sequence[Assignment], title: str, shown: bool) -> tuple[int, dict[str, str]]:
    """Returns how many cutoffs went through the model, and why each failed recording did."""
    left = sum(recording.cutoffs for each in assignments for recording in each.recordings)
    extracted, last_line = 0, time.monotonic()
    with progress_bar(title, "cutoffs", total=left, shown=shown) as bar:

        def report(done: int, skipped: int) -> None:
            nonlocal extracted, left, last_line
            extracted, left = extracted + done, left - done - skipped
            bar.total = extracted + left
            bar.update(done)
            if shown and bar.disable and time.monotonic() - last_line > SECONDS_A_LINE:
                last_line = time.monotonic()
                log.info(f"{title}: {extracted:,} cutoffs are done, and {left:,} are left")

        faults = run_workers(assignments, report)
    return extracted, faults


def survey(inputs: Inputs, settings: Settings, root: Path) -> tuple[Dataset, Summary]:
    """Check the recordings, local weights and the destination, without reading a weight of a model in the table."""
    parts, widths = by_model(settings), dict[str, int]()
    for part in parts:
        width, depth = release_of(part).sizes.width, release_of(part).sizes.depth
        if width and part.weights is not None:
            checkpoint = open_weights(part)
            width, depth = checkpoint.width, checkpoint.depth
        if part.backbone and not 1 <= part.layers <= depth:
            raise EgocacheError(f"--layers {part.layers}: give a number from 1 to the model's {depth}")
        widths |= dict.fromkeys(part.streams, width)
    dataset = read_dataset(inputs)
    pictures = [recording.picture for recording in dataset.recordings]
    custom: dict[str, Weights] = {}
    for part in (part for part in parts if not widths[part.streams[0]]):
        custom |= dict.fromkeys(part.streams, open_weights(part, pictures))
    widths |= {name: encoder.width for name, encoder in custom.items()}
    streams = {name: own for part in parts for name, own in stream_settings(part, dataset).items()}
    models = {name: model_of(part) for part in parts for name in part.streams}
    existing = check_destination(root, dataset, streams)

    size, by_split = 0, dict[str, int]()
    for recording in dataset.recordings:
        arrays: dict[str, ArrayLayout] = {}
        for name, own in streams.items():
            grid = custom[name].grid(recording.picture) if name in custom and recording.picture else None
            arrays |= layouts(name, models[name], own, widths[name], recording, grid)
        size += sum(layout.bytes for layout in arrays.values())
        by_split[recording.split] = by_split.get(recording.split, 0) + recording.cutoffs
    free = shutil.disk_usage(next(path for path in (root, *root.absolute().parents) if path.exists())).free
    if existing is None and size > free:
        log.warning(f"{root}: the cache needs {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
    blocks = sum(recording.cutoffs // plan.BLOCK_STEPS for recording in dataset.recordings)
    cutoffs = sum(by_split.values())
    counts = len(dataset.recordings), cutoffs, by_split, blocks
    table = overview(dataset.recordings)
    labels = {
        each.id: RecordingLabels(each.split, each.group, each.cutoffs, marks.wearer, marks.speech, marks.tracks > 0)
        for each in dataset.recordings
        if (marks := each.annotations).wearer is not None and marks.speech is not None
    }
    return dataset, Summary(root, *counts, size, free, 0, dataset.faults, widths, (), table, dataset.synthetic, labels)


def begin_cache(dataset: Dataset, settings: Settings, root: Path) -> list[tuple[Settings, Weights]]:
    """Fetch and hash each model's weights, and enter the streams and recordings in cache.json."""
    for name, cause in dataset.faults.items():
        log.warning(f"{name} is left out: {cause}")
    pictures = [recording.picture for recording in dataset.recordings]
    models, streams = [(part, open_weights(part, pictures)) for part in by_model(settings)], dict[str, Stream]()
    for part, checkpoint in models:
        streams |= identify_streams(part, dataset, checkpoint)
    if any(checkpoint.random for _, checkpoint in models):
        log.warning("the weights are random: the cache will show that the pipeline works, and nothing about accuracy")
    update_index(root, dataset, streams)
    return models

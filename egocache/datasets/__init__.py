"""Every way of naming recordings. A new dataset is a reader, a line in `DATASETS`, and its name in `settings`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from egocache.channels import Channel, as_channel
from egocache.datasets.ami import read_ami
from egocache.datasets.easycom.inventory import BOXES
from egocache.datasets.easycom.reader import read_easycom
from egocache.datasets.ego4d.reader import read_ego4d
from egocache.datasets.manifest.described import as_descriptions, described_rows
from egocache.datasets.manifest.reader import dataset_from_rows, read_manifest
from egocache.errors import EgocacheError, log
from egocache.recordings import Dataset
from egocache.settings import BOX_NAMES, DETECT
from egocache.terminal.wording import some_of

DATASETS = {"easycom": read_easycom, "ego4d": read_ego4d, "ami": read_ami}
WITHOUT_MEDIA = {"ami": partial(read_ami, sound=False)}  # where the labels give the lengths themselves
BOX_KINDS: dict[str | None, list[str | None]] = {"easycom": list(BOXES)}  # where a dataset has several


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Which recordings to read: a known dataset, a manifest of your own, or a manifest's rows as dicts."""

    dataset: str | None = None
    root: str | Path | None = None  # default: $EASYCOM_ROOT, then data/easycom, and likewise for the others
    manifest: str | Path | None = None
    recordings: Sequence[Mapping[str, Any]] | None = field(default=None, hash=False, repr=False)
    boxes: str | None = None  # EasyCom's "face" (default) or "head"; or "detect", to find the faces in any video
    channel: Channel = None  # from 1, or several such as (1, 2); default: EasyCom's 2, a manifest's column or the mean
    face_model: str | Path | None = None  # for boxes="detect": a copy of YuNet's file, in place of a download
    signal_columns: Sequence[str] | None = field(default=None, hash=False)  # default: all that hold numbers
    _tracks_in: str | Path | None = field(default=None, repr=False)  # a cache whose detected tracks are taken
    _only: str | None = field(default=None, repr=False)  # the one id that is wanted, so that other rows can be skipped

    def __post_init__(self) -> None:
        if self.boxes not in (None, *BOX_NAMES):
            raise EgocacheError(f"--boxes {self.boxes}: choose from {', '.join(BOX_NAMES)}")
        given_boxes = None if self.boxes == DETECT else self.boxes
        if self.recordings is not None:
            others = (self.dataset, self.manifest, self.root, given_boxes)
            if any(other is not None for other in others):
                raise EgocacheError("`recordings` name their own files, so leave out dataset, manifest, root and boxes")
            object.__setattr__(self, "recordings", as_descriptions(self.recordings))
        elif (self.dataset is None) == (self.manifest is None):
            raise EgocacheError("give either --dataset or --manifest")
        if self.dataset is not None and self.dataset not in DATASETS:
            raise EgocacheError(f"--dataset {self.dataset}: choose from {', '.join(DATASETS)}")
        if self.manifest is not None and (self.root is not None or given_boxes is not None):
            raise EgocacheError(
                "--root and --boxes go with --dataset; a manifest names its own files, or takes --boxes detect"
            )
        object.__setattr__(self, "channel", as_channel(self.channel))
        if self.signal_columns is not None:
            names = [self.signal_columns] if isinstance(self.signal_columns, str) else self.signal_columns
            object.__setattr__(self, "signal_columns", tuple(dict.fromkeys(str(name).casefold() for name in names)))

    @property
    def name(self) -> str:
        """What a cache of these recordings is called by default. A `manifest.csv` takes the name of its folder."""
        if self.dataset:
            return self.dataset
        path = Path(self.manifest or "recordings").resolve()
        return path.parent.name if path.stem.casefold() == "manifest" else path.stem


def read_dataset(inputs: Inputs, labels_only: bool = False) -> Dataset:
    """Unless only the labels are wanted, recordings that have no media are left out. No boxes are detected yet."""
    dataset = _read(inputs, labels_only)
    bare = [recording.id for recording in dataset.recordings if not recording.has_media]
    if labels_only or not bare:
        return dataset
    lacks = f"no sound at {dataset.sound_at}" if dataset.sound_at else "no video or audio file"
    if len(bare) == len(dataset.recordings) and not dataset.faults:
        raise EgocacheError(
            f"{inputs.manifest or inputs.name}: its recordings have {lacks}, so there are no features to extract. "
            "Add the media. For the labels alone, run `egocache extract --labels-only` into a folder without features"
        )
    log.warning(
        f"leaving out {len(bare)} of {len(dataset.recordings) + len(dataset.faults)} recordings, which have {lacks}: "
        f"{some_of(bare)}. A cache of labels alone can hold them all"
    )
    with_media = [recording for recording in dataset.recordings if recording.has_media]
    return replace(dataset, recordings=with_media)


def _read(inputs: Inputs, labels_only: bool) -> Dataset:
    if inputs.recordings is not None:
        rows = described_rows(inputs.recordings)
        return dataset_from_rows("recordings", rows, Path(), inputs.channel, labels_only, inputs.boxes, inputs._only)
    if inputs.dataset is None:
        assert inputs.manifest is not None
        return read_manifest(Path(inputs.manifest), inputs.channel, labels_only, inputs.boxes, inputs._only)
    root = inputs.root or os.environ.get(f"{inputs.dataset.upper()}_ROOT") or Path("data", inputs.dataset)
    readers = DATASETS | WITHOUT_MEDIA if labels_only else DATASETS
    return readers[inputs.dataset](Path(root).expanduser(), inputs.channel, inputs.boxes)

"""Every way of naming recordings. A new dataset is a reader, a line in `DATASETS`, and its name in `settings`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from egocache.datasets.easycom.inventory import BOXES
from egocache.datasets.easycom.reader import read_easycom
from egocache.datasets.ego4d.reader import read_ego4d
from egocache.datasets.manifest.described import as_descriptions, described_rows
from egocache.datasets.manifest.reader import read_manifest, read_rows
from egocache.errors import EgocacheError
from egocache.recordings import Dataset

DATASETS = {"easycom": read_easycom, "ego4d": read_ego4d}
BOX_KINDS: dict[str | None, list[str | None]] = {"easycom": list(BOXES)}  # where a dataset has several


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Which recordings to read: a known dataset, a manifest of your own, or a manifest's rows as dicts."""

    dataset: str | None = None
    root: str | Path | None = None  # default: $EASYCOM_ROOT, then data/easycom; $EGO4D_ROOT, then data/ego4d
    manifest: str | Path | None = None
    recordings: Sequence[Mapping[str, Any]] | None = field(default=None, hash=False, repr=False)
    boxes: str | None = None  # EasyCom's "face" (default) or "head"
    channel: int | None = None  # from 1; default: EasyCom's 2, a manifest's column or the mean

    def __post_init__(self) -> None:
        if self.recordings is not None:
            if (self.dataset, self.manifest, self.root, self.boxes) != (None,) * 4:
                raise EgocacheError("`recordings` name their own files, so leave out dataset, manifest, root and boxes")
            object.__setattr__(self, "recordings", as_descriptions(self.recordings))
        elif (self.dataset is None) == (self.manifest is None):
            raise EgocacheError("give either --dataset or --manifest")
        if self.dataset is not None and self.dataset not in DATASETS:
            raise EgocacheError(f"--dataset {self.dataset}: choose from {', '.join(DATASETS)}")
        if self.manifest is not None and (self.root is not None or self.boxes is not None):
            raise EgocacheError("--root and --boxes go with --dataset; a manifest names its own files")
        if self.channel is not None and self.channel < 1:
            raise EgocacheError(f"--channel {self.channel}: channels count from 1")

    @property
    def name(self) -> str:
        """What a cache of these recordings is called by default. A `manifest.csv` takes the name of its folder."""
        path = Path(self.manifest or "recordings").resolve()
        return self.dataset or (path.parent.name if path.stem.casefold() == "manifest" else path.stem)


def read_dataset(inputs: Inputs) -> Dataset:
    if inputs.recordings is not None:
        return read_rows("recordings", described_rows(inputs.recordings), Path(), inputs.channel)
    if inputs.dataset is None:
        assert inputs.manifest is not None
        return read_manifest(Path(inputs.manifest), inputs.channel)
    root = inputs.root or os.environ.get(f"{inputs.dataset.upper()}_ROOT") or Path("data", inputs.dataset)
    return DATASETS[inputs.dataset](Path(root).expanduser(), inputs.channel, inputs.boxes)

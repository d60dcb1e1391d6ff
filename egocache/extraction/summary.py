"""What an extraction covers, and how it went."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from egocache import plan
from egocache.channels import Channel
from egocache.datasets.overview import overview
from egocache.recordings import Dataset, Recording, Speech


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
    channel: Channel = None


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


@dataclass(frozen=True)
class CacheSurvey:
    """What the checks found about one cache."""

    root: Path
    outdated: Mapping[str, str]
    size: int = 0
    widths: Mapping[str, int] = field(default_factory=dict)


def summarise(dataset: Dataset, surveys: Sequence[CacheSurvey]) -> list[Summary]:
    """A summary for each cache, as it stands before anything is extracted."""
    by_split: dict[str, int] = {}
    for recording in dataset.recordings:
        by_split[recording.split] = by_split.get(recording.split, 0) + recording.cutoffs
    whole_blocks = sum(recording.cutoffs // plan.BLOCK_STEPS for recording in dataset.recordings)
    table = overview(dataset.recordings)
    labelled = [recording for recording in dataset.recordings if recording.annotations.speech is not None]
    labels = {recording.id: _labels_of(recording) for recording in labelled}
    return [
        Summary(
            cache=survey.root,
            recordings=len(dataset.recordings),
            cutoffs=sum(by_split.values()),
            cutoffs_by_split=by_split,
            whole_blocks=whole_blocks,
            size=survey.size,
            free_space=free_space(survey.root),
            extracted=0,
            faults=dataset.faults,
            widths=survey.widths,
            overview=table,
            synthetic=dataset.synthetic,
            labels=labels,
            outdated=survey.outdated,
        )
        for survey in surveys
    ]


def free_space(root: Path) -> int:
    """In bytes, on the disk where this folder is or would be."""
    nearest = next(path for path in (root, *root.absolute().parents) if path.exists())
    return shutil.disk_usage(nearest).free


def _labels_of(recording: Recording) -> RecordingLabels:
    annotations = recording.annotations
    assert annotations.speech is not None
    files = dict.fromkeys(source.path for source in (*recording.audio, *recording.video))
    return RecordingLabels(
        split=recording.split,
        group=recording.group,
        cutoffs=recording.cutoffs,
        wearer=annotations.wearer,
        speech=annotations.speech,
        has_boxes=annotations.tracks > 0 or annotations.awaits_tracks,
        boxes_by=annotations.boxes_by,
        files=tuple(files),
        channel=recording.channel,
    )

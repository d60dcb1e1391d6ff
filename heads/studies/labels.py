"""What an arm needs of the recordings' labels. It can be checked before any feature is extracted."""

from collections.abc import Sequence
from typing import NamedTuple

from egocache import Cache, CachedRecording, EgocacheError, Speech
from heads.batches.counterfactuals import arrays_for
from heads.labels.events import find_events
from heads.labels.timelines import Timeline
from heads.settings import arrays_of, splits_of
from heads.studies.recipe import Arm


class Labels(NamedTuple):
    """Of one recording that has speech labels."""

    split: str
    group: str
    cutoffs: int
    wearer: int
    speech: Sequence[Speech]
    has_boxes: bool


def labels_in(cache: Cache) -> list[Labels]:
    return [
        Labels(each.split, each.group, each.cutoffs, each.wearer, each.speech(), _has_boxes(each))
        for each in cache.recordings.values()
        if each.wearer is not None
    ]


def _has_boxes(recording: CachedRecording) -> bool:
    return (boxes := recording.boxes()) is not None and len(boxes["person"]) > 0


def check_labels(arm: Arm, labelled: Sequence[Labels]) -> None:
    settings, splits = arm.settings, splits_of(arm.settings)
    for names in filter(None, splits):
        if not any(each.split in names and each.cutoffs > 1 for each in labelled):
            raise EgocacheError(f"it needs {' or '.join(names)} recordings with speech labels, and there are none")
    groups = {each.group for each in labelled if each.split in splits.training}
    if settings.folds and len(groups) < settings.folds:
        raise EgocacheError(
            f"folds = {settings.folds}: give at most {len(groups)}, the number of groups in train and dev"
        )
    dev = (Timeline("", each.group, each.cutoffs, each.wearer, each.speech) for each in labelled if each.split == "dev")
    if settings.calibrate and not any(find_events(timeline).onsets for timeline in dev):
        raise EgocacheError("calibrate needs a wearer onset in dev, and there is none; put more recordings in dev")
    read = splits.scored if arm.counterfactual else (*splits.training, *splits.calibration, *splits.scored)
    needs_boxes = {"person", "person_valid"} & {*arrays_of(settings), *arrays_for(arm.counterfactual)}
    if needs_boxes and not any(each.has_boxes for each in labelled if each.split in read):
        raise EgocacheError("it needs boxes, and none of its recordings has any; add a boxes column")

"""What a run needs of its recordings: speech labels and a wearer in each split, and boxes if its head reads people.

The checks take only a few facts about each recording, so a study can make them before it extracts anything.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from egocache import CachedRecording, EgocacheError, RecordingLabels
from heads.batches.voices import require_sides
from heads.fusions import BOX_ARRAYS
from heads.labels.castings import castings
from heads.settings import Settings, Splits


class Boxes(NamedTuple):
    """What a cache knows about one recording's boxes."""

    has_boxes: bool
    boxes_by: str | None  # the detector that made them, if one did


def require_splits(labelled: Mapping[str, RecordingLabels], settings: Settings, where: object) -> None:
    """Check the splits from the labels alone. `where` names their source in a message."""
    for names in filter(None, settings.splits):
        members = {name: labels for name, labels in labelled.items() if labels.split in names}
        require_labelled(members.values(), names, where)
        wearers: dict[str, int] = {}
        for name, labels in members.items():
            if settings.row.hears_voices and isinstance(labels.channel, tuple):
                require_sides(name, labels.speech, labels.wearer, settings.wearer)
            wearers |= castings(name, labels.speech, labels.cutoffs, labels.wearer, settings.wearer)
        require_wearers(wearers, names, where)


def require_labelled(
    labelled: Iterable[CachedRecording | RecordingLabels], splits: Iterable[str], where: object
) -> None:
    """`labelled` holds the recordings of these splits that have speech labels."""
    if not any(recording.cutoffs > 1 for recording in labelled):
        names = " or ".join(splits)
        raise EgocacheError(
            f"{where}: no {names} recording has speech labels and lasts at least 0.4 s. "
            f"Add {names} recordings with speech labels"
        )


def require_wearers(cast: Collection[object], splits: Iterable[str], where: object) -> None:
    """`cast` has one entry for each wearer of each recording of these splits."""
    if not cast:
        names = " or ".join(splits)
        raise EgocacheError(f"{where}: no {names} recording has a named speaker to be the wearer")


def require_castable(settings: Settings) -> None:
    """Refuse `--wearer each` for a head that ties the people in view to their speech."""
    ties_boxes_to_speech = settings.asd_weight or settings.row.is_probe
    if settings.wearer == "each" and BOX_ARRAYS & set(settings.arrays) and ties_boxes_to_speech:
        raise EgocacheError(
            f"--wearer each can't go with {_what_ties_boxes(settings)}, which takes the people in view "
            "for the others. A speaker who is cast as the wearer may be in view too"
        )


def require_boxes(
    recordings: Mapping[str, Boxes | RecordingLabels],
    arrays: Iterable[str],
    settings: Settings,
    splits: Splits,
    where: object,
) -> None:
    """Check the boxes of the recordings that a run reads, if any of its `arrays` needs them."""
    if BOX_ARRAYS.isdisjoint(arrays):
        return
    detected = [name for name, recording in recordings.items() if recording.boxes_by]
    if detected and needs_speakers_boxes(settings, splits):
        raise EgocacheError(
            f"{where}: the boxes of {detected[0]} are detected tracks, which are not tied to speakers, "
            f"and {_what_ties_boxes(settings)} must know which person in view is speaking. "
            "Leave that out, or give boxes that carry the speakers' names"
        )
    # A detector that finds nobody is a result, and no mistake.
    if not detected and not any(recording.has_boxes for recording in recordings.values()):
        raise EgocacheError(f"{where}: no recording has boxes, and this needs them; add a boxes column")


def needs_speakers_boxes(settings: Settings, splits: Splits) -> bool:
    """The active-speaker loss is used only in training, so such a head can be scored on any tracks."""
    return settings.row.reads_who_speaks or bool(settings.asd_weight and splits.training)


def _what_ties_boxes(settings: Settings) -> str:
    return "--asd-weight" if settings.asd_weight else settings.fusion

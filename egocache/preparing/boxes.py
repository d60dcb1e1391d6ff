"""The box file that `prepare --faces` makes for one recording, and the `rotate` that sets its faces upright."""

from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from egocache.datasets.manifest.rotation import found_at, with_rotate
from egocache.errors import log
from egocache.faces.offline import MADE_BY, search_faces, write_boxes
from egocache.faces.upright import better_rotate, explain_rotate
from egocache.recordings import Recording

FEW_FRAMES = 0.5  # a share below which the user should look at the boxes


def choose_rotate(where: str, media: Recording, face_model: str | Path | None, is_open: bool) -> int | None:
    """What to put in the row's `rotate` cell, if anything. Unless the cell `is_open`, the user's choice stands."""
    better = better_rotate(media, face_model)
    if better is None:
        return None
    found = f"{where}: {explain_rotate(media, better)}"
    if not is_open:
        log.warning(f"{found}. The manifest's `rotate` is left as it is, so check it with `egocache view`")
        return None
    log.warning(f"{found}, so its `rotate` is set to that. Check it with `egocache view`, and put 0 there to undo it")
    return better


def boxes_maker(media: Recording) -> str:
    """The `boxes_by` cell of the boxes that are made for this recording."""
    return with_rotate(MADE_BY, media.rotate)


def is_turned_as_when_made(media: Recording, boxes_by: str) -> bool:
    return found_at(boxes_by) == media.rotate


def make_boxes(
    where: str, media: Recording, face_model: str | Path | None, open_bar: Callable[[], tqdm], path: Path
) -> None:
    with open_bar() as bar:
        boxes, looks = search_faces(media, face_model, bar)
    _report_share(where, len({box.time_us for box in boxes}), looks)
    write_boxes(path, media, boxes)


def _report_share(where: str, with_faces: int, looks: int) -> None:
    if not with_faces:
        log.warning(f"{where}: no face was found in the {looks:,} frames looked at, so nobody will be in view")
        return
    share = with_faces / looks
    found = f"{where}: a face was found in {share:.0%} of the frames looked at ({with_faces:,} of {looks:,})"
    if share < FEW_FRAMES:
        log.warning(f"{found}. Masked, dim or small faces are often missed, so check it with `egocache view`")
    else:
        log.info(found)

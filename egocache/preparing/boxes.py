"""The box file that `prepare --faces` makes for one recording."""

from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from egocache.errors import log
from egocache.faces.offline import find_boxes, write_boxes
from egocache.recordings import Recording


def make_boxes(
    where: str, media: Recording, face_model: str | Path | None, open_bar: Callable[[], tqdm], path: Path
) -> None:
    with open_bar() as bar:
        boxes = find_boxes(media, face_model, bar)
    if not boxes:
        log.warning(f"{where}: no face was found, so nobody will be in view")
    write_boxes(path, media, boxes)

"""The manifest's `rotate`, which turns the picture of a camera that is mounted sideways or upside down."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from egocache.datasets.text import Row, parse_number
from egocache.errors import EgocacheError
from egocache.media.display import checked_rotate, turn_corners, turn_source
from egocache.recordings import Box, Recording

# `prepare` ends `boxes_by` with the `rotate` under which it looked for the faces.
FOUND_AT = re.compile(r" \(rotate (\d{1,3})\)$")
OUR_TRACKER = "egocache's face tracker"


def stated_rotate(row: Row) -> int | None:
    if not row.get("rotate"):
        return None
    degrees = parse_number(row.get("rotate"), "rotate", row.where)
    return checked_rotate(degrees, f"{row.where}: rotate is")


def turn(media: Recording, boxes: Iterable[Box] | None, degrees: int) -> tuple[Recording, Iterable[Box] | None]:
    """A box file counts the pixels of the picture before it is turned, so its boxes turn with it."""
    picture = media.picture
    if boxes is not None and picture is not None:
        boxes = (Box(box.time_us, box.person, *turn_corners(box[2:], picture, degrees)) for box in boxes)
    return replace(media, video=tuple(turn_source(source, degrees) for source in media.video)), boxes


def with_rotate(boxes_by: str, degrees: int) -> str:
    return f"{boxes_by} (rotate {degrees})" if degrees else boxes_by


def without_rotate(boxes_by: str) -> str:
    return FOUND_AT.sub("", boxes_by)


def found_at(boxes_by: str) -> int:
    """The `rotate` under which these boxes were found."""
    noted = FOUND_AT.search(boxes_by)
    return int(noted[1]) if noted else 0


def refusing_stale_boxes(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        boxes_by = row.get("boxes_by")
        degrees = stated_rotate(row) or 0
        if row.get("boxes") and OUR_TRACKER in boxes_by and found_at(boxes_by) != degrees:
            raise EgocacheError(
                f"{row.where}: rotate is {degrees}, but its faces were found with rotate {found_at(boxes_by)}. Run "
                f"`egocache prepare --faces` again, or to keep them, end its boxes_by with (rotate {degrees})"
            )
        yield row

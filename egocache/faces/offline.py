"""A whole recording's faces, found exactly as they would be live, and written as a manifest's box file."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from fractions import Fraction
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

from egocache import plan
from egocache.faces.tracker import Boxes, FaceTracker
from egocache.media.display import Display
from egocache.media.packets import Decoder, TimedFrame, read_packets
from egocache.media.prefetch import Background
from egocache.recordings import Recording, VideoSource
from egocache.store.files import write_atomically

MADE_BY = "YuNet 2023mar with egocache's face tracker 1"  # raise the number if the boxes or ids change
FRAMES_AHEAD = 8


def track_faces(recording: Recording, model: str | Path | None = None) -> Generator[tuple[Fraction, Boxes], None, None]:
    """Yield the time and the boxes of each frame that is looked at, even if it shows nobody.

    Corners are in a box file's pixels: upright, without any banner, and as stored if the pixels are not square.
    """
    tracker = FaceTracker(model)
    if recording.picture is None:
        return
    shown = np.array(recording.picture[::-1])
    to_stored = np.tile((shown / recording.video[0].stretch).round() / shown, 2)
    for source in recording.video:
        display = Display(source.look, source.path)
        with closing(Background(_every_frame(source), FRAMES_AHEAD)) as frames:
            for time, frame in frames:
                if (boxes := tracker.add_frame(partial(_picture, display, frame, source.banner), time)) is not None:
                    yield time, {id: tuple((to_stored * box).tolist()) for id, box in boxes.items()}


def _every_frame(source: VideoSource) -> Generator[TimedFrame, None, None]:
    """Extraction skips frames that no slot shows, but the tracker chooses by the times of all."""
    with closing(read_packets(source, 0)) as packets:
        wanted = (packet._replace(superseded=False) for packet in packets)
        yield from Decoder(source, 0, None, midway=False).decode(wanted, source.offset + source.start)


def _picture(display: Display, frame: av.VideoFrame, banner: int) -> np.ndarray:
    return display(frame)[:, banner:]


def write_boxes(path: str | Path, tracks: Iterable[tuple[float | Fraction, Boxes]]) -> None:
    """Write a row for each box, so none for a frame that shows nobody. The file appears whole or not at all."""
    lines = ["time,person,x1,y1,x2,y2\n"]
    for time, boxes in tracks:
        # Rounded up, so that a box never reaches a slot before its frame does.
        stamp = math.ceil(round(time * plan.MICROSECONDS, 3)) / plan.MICROSECONDS
        lines += [f"{stamp:.6f},{id},{','.join(f'{edge:.12g}' for edge in box)}\n" for id, box in boxes.items()]
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        write_atomically(path, "".join(lines).encode(), Path(scratch))

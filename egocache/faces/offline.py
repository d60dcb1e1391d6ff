"""A whole recording's faces, found exactly as they would be live, and written as a manifest's box file."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from tqdm import tqdm

from egocache import plan
from egocache.faces.tracker import Boxes, FaceTracker
from egocache.media.display import Display, turn_corners
from egocache.media.packets import Decoder, TimedFrame, read_packets
from egocache.media.prefetch import Background
from egocache.recordings import Box, Recording, VideoSource

MADE_BY = "YuNet 2023mar with egocache's face tracker 3"  # raise the number if the boxes or ids change
FRAMES_AHEAD = 8


def track_faces(recording: Recording, model: str | Path | None = None) -> Generator[tuple[Fraction, Boxes], None, None]:
    """Yield the time and the boxes of each frame that is looked at, even if it shows nobody.

    Corners are in pixels of the picture as the model is shown it: upright, square and without any banner.
    """
    tracker = FaceTracker(model)
    for source in recording.video:
        display = Display(source.look, source.path)
        with closing(Background(_every_frame(source), FRAMES_AHEAD)) as frames:
            for time, frame in frames:
                boxes = tracker.add_frame(partial(_picture, display, frame, source.banner), time)
                if boxes is not None:
                    yield time, boxes


def _every_frame(source: VideoSource) -> Generator[TimedFrame, None, None]:
    """Extraction skips frames that no slot shows, but the tracker chooses by the times of all."""
    with closing(read_packets(source, 0)) as packets:
        wanted = (packet._replace(superseded=False) for packet in packets)
        yield from Decoder(source, 0, None, midway=False).decode(wanted, source.offset + source.start)


def _picture(display: Display, frame: av.VideoFrame, banner: int) -> np.ndarray:
    return display(frame)[:, banner:]


class Search(NamedTuple):
    boxes: list[Box]  # one for each face in each frame that was looked at
    looks: int  # how many frames those were


def find_boxes(recording: Recording, model: str | Path | None, bar: tqdm | None = None) -> list[Box]:
    return search_faces(recording, model, bar).boxes


def search_faces(recording: Recording, model: str | Path | None, bar: tqdm | None = None) -> Search:
    """`bar` moves on by the seconds of video."""
    found: list[Box] = []
    count = 0
    start = 0 if bar is None else bar.n
    with closing(track_faces(recording, model)) as looks:
        for time, boxes in looks:
            count += 1
            time_us = math.ceil(time * plan.MICROSECONDS)  # so that a box never reaches a slot before its frame does
            found += [Box(time_us, str(id), *box) for id, box in boxes.items()]
            if bar is not None:
                bar.update(start + int(time) - bar.n)
    return Search(found, count)


def write_boxes(path: str | Path, recording: Recording, boxes: Iterable[Box]) -> None:
    """A box file counts pixels as they are stored, with any banner, and before the turn of `rotate`."""
    source = recording.video[0]
    lines = ["time,person,x1,y1,x2,y2\n"]
    assert recording.picture is not None
    banner = np.array([source.banner, 0])
    whole = recording.picture[::-1] + banner
    stored_size = (whole / source.stretch).round()
    for time_us, person, *corners in boxes:
        stored = (np.reshape(corners, (2, 2)) + banner) * stored_size / whole
        unturned = turn_corners(stored.ravel().tolist(), (stored_size[1], stored_size[0]), -recording.rotate)
        cells = ",".join(f"{value:.12g}" for value in unturned)
        lines.append(f"{time_us / plan.MICROSECONDS:.6f},{person},{cells}\n")
    Path(path).write_bytes("".join(lines).encode())

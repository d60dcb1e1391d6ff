"""A decoded frame as a player shows it. Extraction and live use both see frames through here."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from egocache.errors import EgocacheError, log
from egocache.recordings import Look, MediaError, VideoSource

HDR_TRANSFERS = (16, 18)  # PQ and HLG
MAX_STRETCH = 4
MIN_STRETCH_CHANGE = 0.01
CONVERTS_HDR = av.library_versions["libswscale"] >= (9,)  # true in FFmpeg 8 and later


def look_of(stream: av.VideoStream, frame: av.VideoFrame, where: object) -> Look:
    """PyAV shows a header's display matrix only on a decoded frame."""
    hdr = frame.color_trc in HDR_TRANSFERS
    if hdr and not CONVERTS_HDR:
        log.warning(f"{where}: is HDR, which this FFmpeg can't convert, so the model sees pale colours; use FFmpeg 8")
    stretch = stream.sample_aspect_ratio or Fraction(1)
    if not 1 / MAX_STRETCH <= stretch <= MAX_STRETCH:
        raise MediaError(
            f"{where}: its sample aspect ratio is {stretch}; the limits are 1/{MAX_STRETCH} and {MAX_STRETCH}"
        )
    if abs(stretch - 1) <= MIN_STRETCH_CHANGE:
        stretch = Fraction(1)
    turns, mirrored = _orientation(frame)
    return Look(hdr and CONVERTS_HDR, stretch, turns, mirrored)


def _orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """The quarter turns that a player gives the frame, and whether it mirrors it."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0, False
    # It sends (x, y) to (ax + cy, bx + dy), with y pointing down.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    mirrored = a * d < b * c
    angle = np.arctan2(-b, -a if mirrored else a)
    return round(angle / (np.pi / 2)) % 4, mirrored


def shown_size(frame: av.VideoFrame, look: Look) -> tuple[int, int]:
    """The height and width at which a player shows the frame."""
    size = frame.height, _stretched_width(frame, look)
    return size[::-1] if look.turns % 2 else size


def checked_rotate(degrees: float | Decimal, subject: str) -> int:
    """A user's turn as 0, 90, 180 or 270 degrees clockwise."""
    if degrees not in range(-270, 361, 90):
        raise EgocacheError(f"{subject} {degrees}; give 0, 90, 180 or 270, in degrees clockwise")
    return int(degrees) % 360


def turn_look(look: Look, degrees: int) -> Look:
    """The look, and after it a turn clockwise. A look mirrors last, and a mirror reverses a turn."""
    quarters = degrees // 90
    turns = look.turns + quarters if look.mirrored else look.turns - quarters
    return replace(look, turns=turns % 4)


def turn_source(source: VideoSource, degrees: int) -> VideoSource:
    turned = replace(source, look=turn_look(source.look, degrees), rotate=degrees)
    return replace(turned, height=source.width, width=source.height) if degrees % 180 else turned


def turn_corners(corners: Sequence[float], picture: tuple[int, int], degrees: int) -> Sequence[float]:
    """Where x1, y1, x2 and y2 lie once a picture of this height and width is turned clockwise."""
    for _ in range(degrees % 360 // 90):
        x1, y1, x2, y2 = corners
        height = picture[0]
        corners = height - y2, x1, height - y1, x2
        picture = picture[::-1]
    return corners


def easycom_banner(height: int, width: int) -> int:
    """EasyCom's picture is 16:9. The columns to its left are a banner of the participants' photos and ids."""
    return max(0, width - height * 16 // 9)


def _stretched_width(frame: av.VideoFrame, look: Look) -> int:
    return max(1, round(frame.width * look.stretch))


class Display:
    """Frames to [height, width, 3] in RGB. One thread uses it at a time."""

    def __init__(self, look: Look, where: object) -> None:
        self._look = look
        self._where = where
        self._to_rgb = VideoReformatter()

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        look = self._look
        width = _stretched_width(frame, self._look)
        try:
            if look.hdr:
                frame = _standard_range(frame.width, frame.height, frame.format.name, frame.color_trc)(frame)
            rgb = self._to_rgb.reformat(frame, width, format="rgb24", threads=1).to_ndarray()
        except av.FFmpegError as error:
            raise MediaError(
                f"{self._where}: FFmpeg can't convert its colours ({frame.format.name}, matrix {frame.colorspace}) to "
                f"RGB: {error.strerror}; re-encode it with the BT.709 matrix"
            ) from None
        upright = np.rot90(rgb, look.turns)
        return upright[:, ::-1] if look.mirrored else upright


@lru_cache(maxsize=4)  # all decoders share one, since its colour table takes seconds to build
def _standard_range(width: int, height: int, format: str, _transfer: int) -> Callable[[av.VideoFrame], av.VideoFrame]:
    """HDR's reference white becomes white, and what is brighter is clipped."""
    graph = av.filter.Graph()
    turn = threading.Lock()
    graph.link_nodes(
        graph.add_buffer(width=width, height=height, format=av.VideoFormat(format), time_base=Fraction(1)),
        graph.add("scale", "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()

    def convert(frame: av.VideoFrame) -> av.VideoFrame:
        with turn:
            graph.vpush(frame)
            return graph.vpull()

    return convert

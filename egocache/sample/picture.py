"""Drawn faces round a table, beside a banner of their portraits."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from egocache.datasets.easycom.inventory import FRAME_RATE
from egocache.sample.conversation import GUESTS, Turn

FULL_HEIGHT = 1080
# Y, U and V: drawing in the codec's own colours spares a conversion of every frame.
SKIN = {3: (190, 105, 150), 4: (140, 100, 160), 6: (100, 110, 150)}
WALL = (170, 135, 120)
TABLE = (80, 110, 145)
BANNER = (235, 128, 128)
DARK = (25, 128, 128)
BRIGHT = (235, 128, 128)
Colour = tuple[int, int, int]


class Scene:
    """Mouths open with speech, and eyes widen in the second before it. The view sways, so faces come and go."""

    def __init__(self, session: int, height: int, turns: list[Turn]) -> None:
        self._turns = turns
        self._height = height
        self._picture = height * 16 // 9
        self._banner = 2 * round((102 + 3 * session) * height / FULL_HEIGHT)
        self._room = np.empty((height * 3 // 2, self._banner + self._picture), np.uint8)
        for plane, wall, table, banner in zip(self._planes(self._room), WALL, TABLE, BANNER, strict=True):
            plane[:] = wall
            plane[len(plane) * 3 // 4 :] = table
            plane[:, : self._banner * len(plane) // height] = banner
        for place, guest in enumerate(GUESTS, 1):
            radius = self._banner * 0.35
            self._ellipse(self._room, self._banner / 2, place * height / 4, radius, radius, SKIN[guest], left=0)

    def boxes(self, frame: int, margin: float = 1.0) -> dict[int, tuple[int, int, int, int]]:
        """The boxes of the faces in view, in pixels that count the banner."""
        sway = 0.55 * math.sin(frame / FRAME_RATE * 1.3)
        half_width = 0.11 * self._height * margin
        half_height = 0.14 * self._height * margin
        y = 0.45 * self._height
        centres = {
            guest: self._banner + (0.15 + 0.35 * seat + sway) * self._picture for seat, guest in enumerate(GUESTS)
        }
        return {
            guest: (round(x - half_width), round(y - half_height), round(x + half_width), round(y + half_height))
            for guest, x in centres.items()
            if self._banner < x < self._banner + self._picture
        }

    def draw(self, frame: int) -> np.ndarray:
        """The frame in yuv420p."""
        image = self._room.copy()
        for guest, (x1, y1, x2, y2) in self.boxes(frame).items():
            x = (x1 + x2) / 2
            y = (y1 + y2) / 2
            a = (x2 - x1) / 2
            b = (y2 - y1) / 2
            turns = [turn for turn in self._turns if turn.speaker == guest]
            speaking = any(turn.start <= frame < turn.stop for turn in turns)
            eager = any(0 < turn.start - frame <= FRAME_RATE for turn in turns)
            self._ellipse(image, x, y, a, b, SKIN[guest], self._banner)
            for side in (-0.4, 0.4):
                eye = a * (0.3 if eager else 0.12)
                self._ellipse(image, x + side * a, y - 0.3 * b, eye, eye, BRIGHT if eager else DARK, self._banner)
            self._ellipse(image, x, y + 0.45 * b, 0.45 * a, b * (0.3 if speaking else 0.05), DARK, self._banner)
        return image

    def _planes(self, image: np.ndarray) -> list[np.ndarray]:
        return [image[: self._height], *image[self._height :].reshape(2, self._height // 2, -1)]

    def _ellipse(self, image: np.ndarray, x: float, y: float, a: float, b: float, colour: Colour, left: int) -> None:
        """Fill an ellipse round (x, y) with half-width `a` and half-height `b`, from the column `left` on."""
        for plane, value, step in zip(self._planes(image), colour, (1, 2, 2), strict=True):
            top = max(0, int((y - b) / step))
            bottom = min(len(plane), int((y + b) / step) + 1)
            first = max(left // step, int((x - a) / step))
            last = min(plane.shape[1], int((x + a) / step) + 1)
            reach = np.sqrt(np.maximum(0, 1 - ((np.arange(top, bottom) * step - y) / b) ** 2))
            inside = np.abs(np.arange(first, last) * step - x) < a * reach[:, None]
            np.copyto(plane[top:bottom, first : max(first, last)], value, where=inside)


Film = Callable[[Path, Scene, int], None]  # writes so many frames of a scene


class Encoding(NamedTuple):
    codec: str
    options: dict[str, str]
    pixels: str = "yuv420p"
    rate: int = FRAME_RATE
    width: int | None = None  # default: that of the frames


def film_quickly(path: Path, scene: Scene, frames: int) -> None:
    quickly = Encoding("libx264", {"preset": "ultrafast", "bf": "2", "g": "100"})
    write_video(path, map(scene.draw, range(frames)), quickly)


def write_video(path: Path, frames: Iterable[np.ndarray], encoding: Encoding) -> None:
    """The frames are given in yuv420p."""
    with av.open(str(path.absolute()), "w") as file:
        stream = file.add_stream(encoding.codec, encoding.rate, encoding.options)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.pix_fmt = encoding.pixels
        for number, image in enumerate(frames):
            drawn = av.VideoFrame.from_numpy_buffer(image, "yuv420p")
            frame = drawn.reformat(encoding.width, format=encoding.pixels, interpolation="POINT")
            if number == 0:
                stream.codec_context.width = frame.width
                stream.codec_context.height = frame.height
            file.mux(stream.encode(frame))
        file.mux(stream.encode())

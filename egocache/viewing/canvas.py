"""The colours and the few shapes that the picture is made of."""

from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from egocache.terminal.text import printable

Colour = tuple[int, int, int]
Rectangle = tuple[float, float, float, float]  # left, top, right and bottom; the last two lie just outside it

WIDTH = 960
MARGIN = 16
PAPER = (17, 20, 26)
PANEL = (28, 33, 42)
RULE = (52, 59, 72)
INK = (234, 237, 242)
FAINT = (146, 155, 170)
BLACK = (0, 0, 0)
WINDOW = (104, 148, 232)
RECENT = (168, 200, 255)
AHEAD = (188, 160, 240)
INVALID = (232, 84, 84)
CAUTION = (255, 214, 140)
WEARER = (245, 166, 35)
OTHERS = (86, 180, 233)
TRACK = (255, 255, 255)
SPEAKERS = ((46, 196, 146), (226, 135, 186), (232, 222, 88), (160, 140, 250), (240, 128, 96), (150, 200, 96), OTHERS)
FINER = 3  # text is drawn this much larger and then shrunk, which spaces its letters evenly
MAX_TEXT = 300  # characters; more never fit on a line


def mix(colour: Colour, other: Colour, share: float) -> Colour:
    """`share` of the first colour, and the rest of the other."""
    red, green, blue = (round(a * share + b * (1 - share)) for a, b in zip(colour, other, strict=True))
    return red, green, blue


@cache
def font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Matplotlib brings this font with it, so the picture is the same on every machine."""
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", name), size)


@lru_cache(maxsize=1024)  # most words come again at the next cutoff
def _lettering(text: str, size: int, bold: bool, room: float) -> Image.Image:
    """A mask of one line of text, cut short with an ellipsis where it is wider than the room."""
    face = font(size * FINER, bold)
    line = printable(text[:MAX_TEXT])
    length = face.getlength(line) / FINER
    while length > room and len(line) > 1:
        kept = min(len(line) - 2, int(len(line) * room / length))
        line = line[:kept] + "…"
        length = face.getlength(line) / FINER
    mask = Image.new("L", ((round(length) + 1) * FINER, 2 * size * FINER))
    ImageDraw.Draw(mask).text((0, size * FINER), line, 255, face, "lm")
    return mask.reduce(FINER)


def width_of(text: str, size: int = 12, bold: bool = False) -> int:
    return _lettering(text, size, bold, WIDTH).width


class Canvas:
    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self.draw = ImageDraw.Draw(image, "RGBA")

    def fill(self, area: Rectangle, colour: Colour, opacity: float = 1, radius: int = 0) -> None:
        left, top, right, bottom = map(round, area)
        if left < right and top < bottom:
            corners = (left, top, right - 1, bottom - 1)
            ink = (*colour, round(255 * opacity))
            self.draw.rounded_rectangle(corners, radius if right - left > 2 * radius + 2 else 0, ink)

    def hatch(self, area: Rectangle) -> None:
        """Mark an area as invalid. The stripes of neighbouring areas join up."""
        left, top, right, bottom = map(round, area)
        if left < right:
            patch = Image.new("RGB", (right - left, bottom - top), mix(INVALID, PAPER, 0.2))
            height = bottom - top
            for x in range(-(left % 8), patch.width + height, 8):
                ImageDraw.Draw(patch).line((x, 0, x - height, height), mix(INVALID, PAPER, 0.65))
            self.image.paste(patch, (left, top))

    def text(
        self,
        x: float,
        y: float,
        text: str,
        colour: Colour = INK,
        size: int = 12,
        *,
        bold: bool = False,
        room: float = WIDTH,
        align: float = 0,
    ) -> float:
        """Write a line at height y, and return its right edge. `align` is 0.5 to centre it on x, or 1 to end there."""
        mask = _lettering(text, size, bold, room)
        left = round(x - align * mask.width)
        self.image.paste(colour, (left, round(y) - size), mask)
        return left + mask.width

    def tag(self, x: float, y: float, text: str, colour: Colour, size: int = 12, room: float = WIDTH) -> float:
        """Dark text on a coloured label. Returns its right edge."""
        right = x + _lettering(text, size, True, room).width + 10
        self.fill((x, y - 0.75 * size, right, y + 0.75 * size), colour, radius=3)
        self.text(x + 5, y, text, PAPER, size, bold=True, room=room)
        return right

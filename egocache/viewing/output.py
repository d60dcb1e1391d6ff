"""Pictures and sound to a file. Each file ends with its own hash, which is how we know that we may replace it."""

import hashlib
import io
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from egocache import plan
from egocache.errors import EgocacheError
from egocache.files.writing import write_atomically

FRAMES_A_STEP = 4  # only the playhead moves between them
FRAME_RATE = FRAMES_A_STEP * plan.STEPS_PER_SECOND
X264 = {"preset": "superfast", "crf": "20", "g": str(5 * FRAME_RATE), "bf": "0"}
BT709, VIDEO_WHITE = 1, 235
SIGNATURE = b"egocache view\0"
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class Sheet(NamedTuple):
    """One step of a film."""

    image: Image.Image
    sound: np.ndarray | None  # of the step that follows the cutoff; None for silence
    sweep: tuple[int, int, int, int]  # the rectangle that the playhead crosses meanwhile


def is_still(path: Path) -> bool:
    return path.suffix.lower() == ".png"


def encode_still(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def encode_film(sheets: Iterable[Sheet], size: tuple[int, int], with_sound: bool) -> bytes:
    """H.264 and AAC, which every player takes. It is made in memory, so that even a kill leaves nothing behind."""
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        video, to_planes = file.add_stream("libx264", FRAME_RATE, X264), VideoReformatter()
        assert isinstance(video, av.VideoStream)
        codec = video.codec_context
        (codec.width, codec.height), codec.pix_fmt, codec.color_range = size, "yuv420p", ColorRange.MPEG
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        audio = file.add_stream("aac", plan.SAMPLE_RATE, layout="mono", bit_rate=64_000) if with_sound else None
        for step, (image, sound, (left, top, right, bottom)) in enumerate(sheets):
            rgb = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            colours = {"dst_colorspace": Colorspace.ITU709, "dst_color_range": ColorRange.MPEG}
            planes = to_planes.reformat(rgb, format="yuv420p", threads=1, **colours).to_ndarray()
            for part in range(FRAMES_A_STEP):
                marked = planes.copy()
                marked[top:bottom, left + (right - left) * part // FRAMES_A_STEP] = VIDEO_WHITE
                frame = av.VideoFrame.from_numpy_buffer(marked, "yuv420p")
                frame.pts, frame.time_base = step * FRAMES_A_STEP + part, Fraction(1, FRAME_RATE)
                file.mux(video.encode(frame))
            if audio:
                samples = np.zeros(plan.STEP_SAMPLES, np.float32) if sound is None else sound.clip(-1, 1)
                piece = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
                piece.sample_rate, piece.time_base = plan.SAMPLE_RATE, Fraction(1, plan.SAMPLE_RATE)
                piece.pts = step * plan.STEP_SAMPLES
                file.mux(audio.encode(piece))
        file.mux([*video.encode(), *(audio.encode() if audio else ())])
    return buffer.getvalue()


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".mp4", ".png"):
        raise EgocacheError(f"--out {path}: give a name that ends in .mp4 for a film, or in .png for a still")
    if os.path.lexists(path) and not _is_ours(path):
        raise EgocacheError(f"{path}: exists, and is not as `egocache view` wrote it. Move it, or give another --out")
    folder = next(each for each in path.absolute().parents if os.path.lexists(each))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise EgocacheError(f"--out {path}: {folder} is not a folder that you can write in")


def write(path: Path, data: bytes) -> None:
    check_destination(path)  # again, since drawing takes a while
    path.parent.mkdir(parents=True, exist_ok=True)
    body = data.removesuffix(PNG_END) if is_still(path) else data
    with tempfile.TemporaryDirectory(prefix=".view-", dir=path.parent) as scratch:
        write_atomically(path, body + _ending(path, body), Path(scratch))


def _ending(path: Path, body: bytes) -> bytes:
    """A PNG's text chunk or an MP4's free box, which viewers skip. A plain tag would live on in an edited copy."""
    text = SIGNATURE + hashlib.sha256(body).hexdigest().encode()
    if is_still(path):
        return struct.pack(">I", len(text)) + b"tEXt" + text + struct.pack(">I", zlib.crc32(b"tEXt" + text)) + PNG_END
    return struct.pack(">I", 8 + len(text)) + b"free" + text


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        length = file.seek(max(0, path.stat().st_size - len(_ending(path, b""))))
        if SIGNATURE not in (ending := file.read()):
            return False  # without reading it all, since it may be a long recording
        file.seek(0)
        return ending == _ending(path, file.read(length))

"""Pictures and sound to a file."""

import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from egocache import plan
from egocache.errors import EgocacheError
from egocache.files.outputs import check_single_file

FRAMES_A_STEP = 4  # only the playhead moves between them
FRAME_RATE = FRAMES_A_STEP * plan.STEPS_PER_SECOND
X264 = {"preset": "superfast", "crf": "20", "g": str(5 * FRAME_RATE), "bf": "0"}
BT709 = 1
VIDEO_WHITE = 235


class Sheet(NamedTuple):
    """One step of a film."""

    image: Image.Image
    sound: np.ndarray | None  # [samples, channels] of the step that follows the cutoff; None for silence
    sweep: tuple[int, int, int, int]  # the rectangle that the playhead crosses meanwhile


def is_still(path: Path) -> bool:
    return path.suffix.lower() == ".png"


def encode_still(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()


def encode_film(sheets: Iterable[Sheet], size: tuple[int, int], with_sound: bool) -> bytes:
    """H.264 and AAC, which every player takes. It is made in memory, so that even a kill leaves nothing behind."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as file:
        video = file.add_stream("libx264", FRAME_RATE, X264)
        assert isinstance(video, av.VideoStream)
        codec = video.codec_context
        codec.width, codec.height = size
        codec.pix_fmt = "yuv420p"
        codec.color_range = ColorRange.MPEG
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        audio = file.add_stream("aac", plan.SAMPLE_RATE, layout="mono", bit_rate=64_000) if with_sound else None
        to_planes = VideoReformatter()
        for step, sheet in enumerate(sheets):
            for frame in _video_frames(step, sheet, to_planes):
                file.mux(video.encode(frame))
            if audio:
                file.mux(audio.encode(_audio_frame(step, sheet.sound)))
        file.mux(video.encode())
        if audio:
            file.mux(audio.encode())
    return buffer.getvalue()


def _video_frames(step: int, sheet: Sheet, to_planes: VideoReformatter) -> Iterator[av.VideoFrame]:
    """The sheet's picture several times over, with the playhead a little further on in each."""
    left, top, right, bottom = sheet.sweep
    rgb = av.VideoFrame.from_ndarray(np.asarray(sheet.image), "rgb24")
    planes = to_planes.reformat(
        rgb, format="yuv420p", threads=1, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
    ).to_ndarray()
    for part in range(FRAMES_A_STEP):
        marked = planes.copy()
        playhead = left + (right - left) * part // FRAMES_A_STEP
        marked[top:bottom, playhead] = VIDEO_WHITE
        frame = av.VideoFrame.from_numpy_buffer(marked, "yuv420p")
        frame.pts = step * FRAMES_A_STEP + part
        frame.time_base = Fraction(1, FRAME_RATE)
        yield frame


def _audio_frame(step: int, sound: np.ndarray | None) -> av.AudioFrame:
    samples = np.zeros(plan.STEP_SAMPLES, np.float32) if sound is None else sound.mean(axis=1).clip(-1, 1)
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate = plan.SAMPLE_RATE
    frame.time_base = Fraction(1, plan.SAMPLE_RATE)
    frame.pts = step * plan.STEP_SAMPLES
    return frame


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".mp4", ".png"):
        raise EgocacheError(f"--out {path}: give a name that ends in .mp4 for a film, or in .png for a still")
    check_single_file(path)

"""Files that cost as much to decode as EasyCom's: 1080p with a banner, 20 fps, 16 Mbit/s, CABAC and B-frames."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import numpy as np

from egocache.datasets.easycom import inventory
from egocache.datasets.easycom.inventory import AUDIO, BOXES, FRAME_RATE, SPEECH, SYNTHETIC_MARK, VIDEO
from egocache.sample import write_minute
from egocache.sample.picture import FULL_HEIGHT, Encoding, Scene, write_video

LOOP_FRAMES = 10 * FRAME_RATE
X264 = {"preset": "medium", "b": "17M", "maxrate": "17M", "bufsize": "17M"}
H264 = Encoding("libx264", X264)
H264_444 = H264._replace(pixels="yuv444p")  # which the GPU's video engines can't decode


def write_easycom_like(root: Path, minutes: float, height: int = FULL_HEIGHT, encoding: Encoding = H264) -> None:
    """One minute, linked under the first names of the real inventory, so that it breaks into the same recordings."""
    files = inventory.all_files()
    first, *others = files[: max(1, round(minutes))]
    frames = round(min(minutes, 1) * 60 * FRAME_RATE)
    write_minute(root, *first, frames, height, partial(_film_with_grain, encoding))
    (root / SYNTHETIC_MARK).touch()
    for kind, file in itertools.product((AUDIO, VIDEO, SPEECH, BOXES["face"]), others):
        link = inventory.file_path(root, kind, *file)
        link.parent.mkdir(exist_ok=True)
        link.hardlink_to(inventory.file_path(root, kind, *first))


def _grainy(scene: Scene) -> Callable[[int], np.ndarray]:
    """Sensor noise takes most of the bits. As in camera footage, the frames that can be skipped hold some of them."""
    random = np.random.default_rng(0)
    rows, columns = scene.draw(0).shape
    height = rows * 2 // 3
    texture = random.integers(0, 16, (height // 16 + 1, columns // 8 + 1), np.uint8).repeat(16, 0).repeat(16, 1)
    noise = random.normal(10, 2.5, (2 * height, 2 * columns)).clip(0, 20).astype(np.uint8)

    def draw(frame: int) -> np.ndarray:
        image = scene.draw(frame)
        pan = 3 * frame % columns
        top = random.integers(height)
        left = random.integers(columns)
        grain = texture[:height, pan : pan + columns] + noise[top : top + height, left : left + columns]
        image[:height] = image[:height] // 8 * 7 + grain
        return image

    return draw


def write_grainy(path: Path, scene: Scene, frames: int, encoding: Encoding) -> None:
    write_video(path, map(_grainy(scene), range(frames)), encoding)


def _film_with_grain(encoding: Encoding, path: Path, scene: Scene, frames: int) -> None:
    loop = path.with_name("loop.mp4")
    write_grainy(loop, scene, min(frames, LOOP_FRAMES), encoding)
    repeat_video(loop, path, -(-frames // LOOP_FRAMES))
    loop.unlink()


def repeat_video(source: Path, target: Path, times: int) -> None:
    """The same packets again and again. That decodes as slowly as new ones would, and needs no encoding."""
    with av.open(str(source.absolute())) as original, av.open(str(target.absolute()), "w") as file:
        copy = file.add_stream_from_template(original.streams.video[0])
        for turn in range(times):
            shift = turn * (original.streams.video[0].duration or 0)
            with av.open(str(source.absolute())) as again:
                for packet in again.demux(video=0):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts += shift
                        packet.dts += shift
                        packet.stream = copy
                        file.mux(packet)
